"""Times each interface on audits of a regressor, and of text, photo and language models."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import public_data
from benchmarks.cache import cached
from benchmarks.pretrained import to_upload
from benchmarks.speed.interfaces.by_cli import CliInterface
from benchmarks.speed.interfaces.by_grpc import GrpcInterface
from benchmarks.speed.interfaces.by_sdk import SdkInterface
from benchmarks.speed.interfaces.tabular_tasks import CORNER_HEADER, format_cell
from benchmarks.speed.timing import Stopwatch
from benchmarks.tables import format_table
from tests.support.servers import Server

# Each guesser's task, its data, and the small size; the large one is ten times that.
_TASKS = {
    "california": ("Regression", "california", 2_000),
    "ag_news": ("Text", "ag_news", 150),
    "flowers": ("Photos", "flowers", 150),
    "corpus": ("Language", "banking77", 100),
}


def _write_data(directory: Path, data: str, size: int) -> Path:
    records = public_data.LOADERS[data]().shuffle(0).take(slice(size))
    if isinstance(records.x, pd.DataFrame):
        owner_data = records.x.assign(label=records.y)
    elif isinstance(owner_data := to_upload(records, directory / "photos"), Path):
        return owner_data
    owner_data.rename(columns={"label": "y"}).to_csv(file := directory / "all.csv", index=False)
    return file


def _time_steps(interface: Any, suspect: str, data: Path, budget: int) -> dict[str, float]:
    step = Stopwatch()
    build = interface.fingerprint_language if suspect == "corpus" else interface.fingerprint
    dataset = step("Seal", interface.seal, data)
    audit = step("Audit", interface.audit, step("Fingerprint", build, dataset), budget, False)
    step("Evidence", interface.save_evidence, audit, data.with_name("evidence.zip"))
    interface.delete(dataset)
    return step.seconds


@cached
def time_interfaces(suspect: str) -> dict[int, list[dict[str, float]]]:
    """By size. An untimed tour first loads the server's libraries and models."""
    _, data, small = _TASKS[suspect]
    with tempfile.TemporaryDirectory() as root, Server(Path(root, "store")) as server:

        def time_interface(kind: Any, size: int) -> dict[str, float]:
            file = _write_data(Path(tempfile.mkdtemp(dir=root)), data, size)
            return _time_steps(kind(server, suspect), suspect, file, size // 2)

        time_interface(SdkInterface, min(small, 300))
        sizes = small, 10 * small
        return {
            size: [
                time_interface(kind, size) for kind in (SdkInterface, CliInterface, GrpcInterface)
            ]
            for size in sizes
        }


def build_table() -> str:
    steps = "Seal", "Fingerprint", "Audit", "Evidence"
    rows = [
        [f"{task}: {data}, {size:,}", *(format_cell(step, results) for step in steps)]
        for suspect, (task, data, _) in _TASKS.items()
        for size, results in time_interfaces(suspect).items()
    ]
    return format_table([CORNER_HEADER, *steps], rows)
