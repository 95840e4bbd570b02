"""An owner's workload, which records every acknowledged result for later verification."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import mefa
from tests.support.data import make_customers, train_model
from tests.support.servers import Server, run_cli, wait_until

_FAMILIES = ["forest", "tree", "lr_l2", "brief_mlp"]
_AUDIT: Any = {"max_queries": 500, "batch_size": 25, "stop_early": False}
_MONTHS, _ROWS_PER_MONTH = 12, 400
_RECIPIENTS = ("", "acme", "globex")


class Workload:
    def __init__(self, servers: list[Server], directory: Path) -> None:
        self._servers, self._directory = servers, directory
        self._clients = [server.create_client(reconnect_timeout=300) for server in servers]
        self.stopping, self.counts = threading.Event(), Counter[str]()
        self.backup: subprocess.Popen[str] | None = None
        self._copies: dict[tuple[str, str], set[str]] = {}  # keys, by dataset and recipient
        self._audits: list[tuple[mefa.AuditResult, Any, int]] = []
        self._base = self._clients[0].seal(make_customers(2_000, 0), label="plan")
        self._fingerprint = self._clients[0].fingerprint(self._base, families=_FAMILIES)
        self._models = [train_model(self._base.release()), train_model(make_customers(2_000, 1))]
        self._seeds = iter(range(2, 10**6))

    @property
    def tasks(self) -> list[Callable[[], None]]:
        steps = (
            self._seal_monthly_versions,
            self._fingerprint_and_delete,
            self._audit,
            self._back_up,
        )
        return [partial(self._repeat, each) for each in steps]

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self.stopping.is_set():
            step()

    def _call[T](self, call: Callable[[mefa.Client], T]) -> T:
        """Run `call`, and retry if it failed because its processes were killed repeatedly."""
        while True:
            try:
                return call(random.choice(self._clients))
            except (mefa.LimitError, mefa.InvalidInputError) as error:
                if "kept dying" not in str(error) and "crashes" not in str(error):
                    raise
                self.counts["Calls or jobs refused after repeated kills, and made again"] += 1

    def _seal_monthly_versions(self) -> None:
        seed = next(self._seeds)
        table = make_customers(_MONTHS * _ROWS_PER_MONTH, seed)
        table["key"] = [f"{seed}-{row}" for row in table.index]
        last: dict[str, set[str]] = {}
        for month in range(1, _MONTHS + 1):
            rows, settings = table[: month * _ROWS_PER_MONTH], {"name": f"t{seed}", "key": "key"}
            dataset = self._call(partial(_seal, rows, settings))
            assert dataset.version == month, "a version was lost or doubled"
            earlier = set(rows["key"][:-_ROWS_PER_MONTH])
            for recipient in _RECIPIENTS:
                keys = self._call(partial(_get_released_keys, dataset.id, recipient))
                assert keys & earlier == last.get(recipient, set()), "a record changed its role"
                last[recipient] = self._copies[dataset.id, recipient] = keys
            self.counts["Versions, each released to three, with no role changed"] += 1
            if self.stopping.wait(1):
                return

    def _fingerprint_and_delete(self) -> None:
        dataset = self._call(partial(_seal, make_customers(2_000, next(self._seeds)), {}))
        fingerprint = self._call(lambda client: client.fingerprint(dataset, families=_FAMILIES))
        thief = train_model(self._call(lambda client: client.get_dataset(dataset).release()))
        verdict = self._clients[0].audit(fingerprint, thief).verdict
        assert verdict is mefa.Verdict.TRAINED, "a job gave a broken fingerprint"
        with suppress(mefa.NotFoundError):  # the first attempt's reply was lost
            self._clients[0].delete(dataset)
        self.counts["Jobs, each ending in a fingerprint that convicts, and then deleted"] += 1

    def _audit(self) -> None:
        model, batch_sizes = random.choice(self._models), list[int]()

        def suspect(rows: Any) -> Any:
            batch_sizes.append(len(rows))
            time.sleep(0.1)
            return model.predict_proba(rows)

        result = random.choice(self._clients).audit(self._fingerprint, suspect, **_AUDIT)
        self._audits.append((result, model, sum(batch_sizes)))

    def _back_up(self) -> None:
        server, copies, audits = self._servers[0], dict(self._copies), len(self._audits)
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        command = [
            sys.executable,
            "-m",
            "mefa",
            "backup",
            "--store",
            server.store,
            directory / "copy",
        ]
        self.backup = process = subprocess.Popen(
            command, env=os.environ | server.backends, stderr=subprocess.PIPE, text=True
        )
        stderr = process.communicate()[1]
        if not (directory / "copy").exists():
            assert process.returncode < 0 or "cannot reach" in stderr, stderr
            wait_until(lambda: not list(directory.iterdir()))
            self.counts["Backups cut short, each leaving nothing"] += 1
        else:
            run_cli("restore", directory / "copy", "--store", directory / "store")
            with mefa.Client.local(directory / "store") as restored:
                assert {each for each, _ in copies} <= {d.id for d in restored.list_datasets()}
                assert len(restored.list_audits()) >= audits, "a backup lacks an audit"
                for copy in random.sample(list(copies), min(len(copies), 5)):
                    assert _get_released_keys(*copy, restored) == copies[copy], (
                        "a backup changed a role"
                    )
            self.counts["Backups, each restored with all that was acknowledged before it"] += 1
        shutil.rmtree(directory)

    def verify(self) -> None:
        client, fingerprint = self._clients[0], self._fingerprint
        expected = {self._base.id, *(each for each, _ in self._copies)}
        assert {each.id for each in client.list_datasets()} == expected, "lost or doubled"
        for copy, keys in self._copies.items():
            assert _get_released_keys(*copy, client) == keys, "a release changed"
        undisturbed = {
            id(m): client.audit(fingerprint, m, **_AUDIT).message.result for m in self._models
        }
        for result, model, batch_sizes in self._audits:
            assert client.get_audit(result).message.result == undisturbed[id(model)], (
                "a result changed"
            )
            assert batch_sizes == result.message.answered, "an answer was paid for twice"
            self.counts["Audits, each equal to an undisturbed one, with no query repeated"] += 1


def _seal(rows: Any, settings: dict[str, Any], client: mefa.Client) -> mefa.Dataset:
    return client.seal(rows, label="plan", **settings)


def _get_released_keys(dataset_id: str, recipient: str, client: mefa.Client) -> set[str]:
    release: Any = client.get_dataset(dataset_id).release(recipient=recipient or None)
    return set(release["key"])
