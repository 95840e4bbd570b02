"""The features through the CLI, each command in a new process."""

import json
from pathlib import Path
from typing import Any

from benchmarks.speed.interfaces import guesser, memoriser
from tests.support.servers import Server, run_cli


class CliInterface:
    def __init__(self, server: Server, data: str) -> None:
        self._remote = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
        self._suspect = f"{guesser.__name__}:{data}"

    def _run(self, *arguments: object) -> Any:
        return run_cli(*arguments, env=self._remote).stdout

    def _create_resource(self, *arguments: object) -> Any:
        return json.loads(self._run(*arguments, "--json"))["id"]

    def seal(self, data: Path) -> Any:
        return self._create_resource(
            "seal", data, *["--label=y"] * data.is_file(), "--withhold=0.25", "--new-records"
        )

    def register(self, members: Path, controls: Path) -> None:
        self._run("register", members, "--label=y", "--controls", controls, "--random-split")

    def release(self, dataset: str, file: Path) -> None:
        self._run("release", dataset, file, "--recipient=acme")

    def fingerprint(self, dataset: str) -> Any:
        return self._create_resource("fingerprint", dataset)

    def fingerprint_language(self, dataset: str) -> Any:
        return self._create_resource("fingerprint", dataset, "--task=language", "--columns=text")

    def fingerprint_paper(self, dataset: str) -> None:
        self._run("fingerprint", dataset, "--method=paper", "--settings-per-family=1")

    def fingerprint_ownership(self, dataset: str) -> None:
        self._run("fingerprint", dataset, "--model", f"{memoriser.__name__}:predict")

    def audit(self, fingerprint: str, budget: int, trace: bool) -> Any:
        settings = fingerprint, self._suspect, "--max-queries", budget, "--no-probes"
        return self._create_resource("trace" if trace else "audit", *settings)

    def write_queries(self, fingerprint: str, budget: int, file: Path) -> Any:
        return self._create_resource(
            "queries", fingerprint, file, "--max-queries", budget, "--no-probes"
        )

    def read_answers(self, audit: str, file: Path) -> None:
        self._run("answers", audit, file)

    def save_report(self, audit: str, file: Path) -> None:
        self._run("report", audit, file)

    def save_evidence(self, audit: str, file: Path) -> None:
        self._run("evidence", audit, file, "--disclose-controls")

    def evaluate(self, dataset: str) -> None:
        self._run("evaluate", dataset, "--epsilons=1,8", "--fingerprint=")

    def evaluate_model(self, members: Path, others: Path) -> None:
        self._run("evaluate-model", self._suspect, members, others, "--label=y", "--no-probes")

    def list_audits(self) -> None:
        self._run("list", "audits")

    def delete(self, dataset: str) -> None:
        self._run("delete", dataset, "--yes")
