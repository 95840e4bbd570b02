"""The features through the SDK. The other interfaces have the same methods."""

from pathlib import Path
from typing import Any

from benchmarks.speed.interfaces import guesser, memoriser
from tests.support.servers import Server


class SdkInterface:
    def __init__(self, server: Server, data: str) -> None:
        self._client, self._suspect = server.create_client(), getattr(guesser, data)

    def seal(self, data: Path) -> Any:
        return self._client.seal(
            data, label="y" if data.is_file() else None, withhold=0.25, new_records=True
        ).id

    def register(self, members: Path, controls: Path) -> None:
        self._client.register(members, label="y", controls=controls, random_split=True)

    def release(self, dataset: str, file: Path) -> None:
        self._client.get_dataset(dataset).save_release(file, recipient="acme")

    def fingerprint(self, dataset: str) -> Any:
        return self._client.fingerprint(dataset).id

    def fingerprint_language(self, dataset: str) -> Any:
        return self._client.fingerprint(dataset, task="language", columns=["text"]).id

    def fingerprint_paper(self, dataset: str) -> None:
        self._client.fingerprint(dataset, method="paper", settings_per_family=1)

    def fingerprint_ownership(self, dataset: str) -> None:
        self._client.fingerprint(dataset, model=memoriser.predict)

    def audit(self, fingerprint: str, budget: int, trace: bool) -> Any:
        run = self._client.trace if trace else self._client.audit
        return run(fingerprint, self._suspect, max_queries=budget, probes=False).id

    def write_queries(self, fingerprint: str, budget: int, file: Path) -> Any:
        return self._client.write_queries(fingerprint, file, max_queries=budget, probes=False).id

    def read_answers(self, audit: str, file: Path) -> None:
        self._client.read_answers(audit, file)

    def save_report(self, audit: str, file: Path) -> None:
        self._client.get_audit(audit).save_report(file)

    def save_evidence(self, audit: str, file: Path) -> None:
        self._client.get_audit(audit).save_evidence(file, disclose_controls=True)

    def evaluate(self, dataset: str) -> None:
        self._client.evaluate_privacy(dataset, epsilons=[1, 8], fingerprint=False)

    def evaluate_model(self, members: Path, others: Path) -> None:
        self._client.evaluate_model(self._suspect, members, others, label="y", probes=False)

    def list_audits(self) -> None:
        self._client.list_audits()

    def delete(self, dataset: str) -> None:
        self._client.delete(dataset)
