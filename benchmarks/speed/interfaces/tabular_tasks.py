"""Times every feature through each interface, on small and large inputs."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mefa
from benchmarks import public_data
from benchmarks.cache import cached
from benchmarks.speed.interfaces import guesser, memoriser
from benchmarks.speed.interfaces.by_cli import CliInterface
from benchmarks.speed.interfaces.by_grpc import GrpcInterface
from benchmarks.speed.interfaces.by_sdk import SdkInterface
from benchmarks.speed.timing import Stopwatch
from benchmarks.tables import format_table
from tests.support.servers import Server, run_cli

CORNER_HEADER = "Seconds: SDK / CLI / gRPC"
_INPUTS = [(data, rows) for data in ("bank", "letter") for rows in (2_000, 20_000)]


def _write_inputs(directory: Path, data: str, rows: int) -> None:
    directory.mkdir()
    records = public_data.LOADERS[data]().shuffle(0).take(slice(rows))
    # Unseeded, because a valid split is occasionally refused and a rerun needs another.
    frame, member_count = records.x.assign(y=records.y).sample(frac=1), rows * 3 // 4
    for name, part in {
        "all": frame,
        "members": frame[:member_count],
        "controls": frame[member_count:],
    }.items():
        part.to_csv(directory / f"{name}.csv", index=False)
    frame[: rows * 9 // 10].to_csv(directory / "most.csv", index=False)
    guesses = getattr(guesser, data)(range(rows // 2))
    answers = pd.DataFrame(guesses, columns=np.unique(records.y))
    answers.to_csv(directory / "answers.csv", index_label="query_id")


def _time_steps(
    interface: Any, owner: mefa.Client, directory: Path, budget: int
) -> dict[str, float]:
    step = Stopwatch()
    os.environ[memoriser.RELEASE_VARIABLE] = str(directory / "release.csv")
    split = directory / "members.csv", directory / "controls.csv"
    step("Evaluate a given model", interface.evaluate_model, *split)
    step("Register, with controls", interface.register, *split)
    [registered] = owner.list_datasets()
    owner.delete(registered)  # or its records would keep their roles, and none would be drawn
    dataset = step("Seal", interface.seal, directory / "all.csv")
    step("Release to a recipient", interface.release, dataset, directory / "release.csv")
    step("Release as Excel", interface.release, dataset, directory / "release.xlsx")
    fingerprint = step("Fingerprint", interface.fingerprint, dataset)
    step("Fingerprint, paper's method", interface.fingerprint_paper, dataset)
    step("Fingerprint, own model", interface.fingerprint_ownership, dataset)
    audit = step("Audit", interface.audit, fingerprint, budget, False)
    step("Trace", interface.audit, fingerprint, budget, True)
    offline = step(
        "Offline queries", interface.write_queries, fingerprint, budget, directory / "asked.csv"
    )
    step("Offline answers", interface.read_answers, offline, directory / "answers.csv")
    step("Report", interface.save_report, audit, directory / "report.html")
    step("Evidence", interface.save_evidence, audit, directory / "evidence.zip")
    if isinstance(interface, CliInterface):
        step("Verify (CLI only)", run_cli, "verify", directory / "evidence.zip")
    step("Evaluate two ε", interface.evaluate, dataset)
    step("List audits", interface.list_audits)
    next_version = step("Seal the next version", interface.seal, directory / "most.csv")
    step("Delete the dataset", interface.delete, dataset)
    owner.delete(next_version)
    return step.seconds


@cached
def time_interfaces(data: str, rows: int) -> list[dict[str, float]]:
    """By the SDK, the CLI and gRPC, after an untimed tour that loads the server's libraries."""
    results: list[dict[str, float]] = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "store")) as server,
        server.create_client() as owner,
    ):
        for kind, size in (
            (SdkInterface, 2_000),
            (SdkInterface, rows),
            (CliInterface, rows),
            (GrpcInterface, rows),
        ):
            _write_inputs(files := Path(directory, str(len(results))), data, size)
            results.append(_time_steps(kind(server, data), owner, files, size // 2))
    return results[1:]


def build_table() -> str:
    columns = [time_interfaces(*each) for each in _INPUTS]
    return format_table(
        [CORNER_HEADER, *(f"{data}, {rows:,} rows" for data, rows in _INPUTS)],
        [
            [feature, *(format_cell(feature, column) for column in columns)]
            for feature in columns[0][1]
        ],
    )


def format_cell(feature: str, by_interface: list[dict[str, float]]) -> str:
    seconds = [tour[feature] for tour in by_interface if feature in tour]
    return " / ".join(f"{each:.{2 if each < 1 else 1}f}" for each in seconds)
