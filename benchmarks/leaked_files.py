"""Traces altered excerpts of one of twenty copies, and measures time and memory on large files."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import mefa
from benchmarks.cache import open_temporary_client
from benchmarks.public_data import LOADERS
from benchmarks.tables import format_table, publish_results

RECIPIENTS = [f"licensee-{number:02}" for number in range(1, 21)]
_TABLES = ["adult", "bank", "letter", "california", "diamonds"]
_EXCERPT_ROWS = 600
_FOREIGN_ROWS = 2_400
_SEED = 1

type Alteration = Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


def rename_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Shuffle the columns, and give them meaningless names."""
    shuffled = frame.sample(frac=1, axis=1, random_state=_SEED)
    return shuffled.set_axis([f"field_{n}" for n in range(frame.shape[1])], axis=1)


def drop_columns(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sample(frac=2 / 3, axis=1, random_state=_SEED)


def add_columns(frame: pd.DataFrame) -> pd.DataFrame:
    rng, count = np.random.default_rng(_SEED), len(frame)
    return frame.assign(row=range(count), flag=rng.integers(2, size=count), score=rng.random(count))


def round_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep three significant digits of each number."""
    numbers = frame.select_dtypes("number")
    return frame.assign(**numbers.map(lambda value: float(f"{value:.3g}")))


def add_rows(frame: pd.DataFrame, foreign: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([frame, foreign]).sample(frac=1, random_state=_SEED)


ALTERATIONS: dict[str, Alteration] = {
    "None": lambda frame, _: frame,
    "Columns renamed and shuffled": lambda frame, _: rename_columns(frame),
    "A third of the columns dropped": lambda frame, _: drop_columns(frame),
    "Three significant digits": lambda frame, _: round_numbers(frame),
    "80% foreign rows": add_rows,
    "Renamed, rounded, with three more columns": lambda frame, _: rename_columns(
        add_columns(round_numbers(frame))
    ),
    "All of these": lambda frame, foreign: rename_columns(
        add_columns(round_numbers(drop_columns(add_rows(frame, foreign))))
    ),
}


def release_copies(dataset: mefa.Dataset, path: Path) -> None:
    """Issue a copy to each recipient, and leave that of the first at `path`."""
    for recipient in reversed(RECIPIENTS):
        path.unlink(missing_ok=True)
        dataset.save_release(path, recipient=recipient)


def trace_alterations(name: str, path: Path) -> list[str]:
    records = LOADERS[name]().shuffle(_SEED)
    frame = pd.DataFrame(records.x).rename(columns=str).assign(label=records.y)
    foreign, cells = frame[:_FOREIGN_ROWS], []
    with open_temporary_client() as client:
        release_copies(dataset := client.seal(frame[_FOREIGN_ROWS:]), path)
        excerpt = pd.read_parquet(path).sample(_EXCERPT_ROWS, random_state=_SEED)
        for alter in ALTERATIONS.values():
            trace = client.trace_file(dataset, alter(excerpt, foreign).reset_index(drop=True))
            outcome = {(): ", nobody", (RECIPIENTS[0],): ""}.get(tuple(trace.recipients), ", wrong")
            cells.append(f"{trace.matched_rows:,}{outcome}")
    return cells


def measure_cost(row_count: int, path: Path) -> list[str]:
    """Return the time to trace a whole copy and an altered one, and the sandbox's peak memory."""
    rng = np.random.default_rng(_SEED)
    frame = pd.DataFrame(rng.normal(size=(row_count, 6)).round(4), columns=list("abcdef"))
    frame = frame.assign(
        visits=rng.poisson(20, row_count),
        region=rng.choice(["north", "south", "east"], row_count),
        active=rng.random(row_count) < 0.5,
        plan=rng.choice(["basic", "gold"], row_count),
    )
    cells = [f"{row_count:,}"]
    with tempfile.TemporaryDirectory() as store:
        with mefa.Client.local(store) as client:
            release_copies(dataset := client.seal(frame), path)
        copy = pd.read_parquet(path)
        for leaked in (copy, rename_columns(add_columns(copy.round(2)))):
            leaked.to_parquet(path)
            with mefa.Client.local(store) as client:  # A new server has a new memory peak.
                start = time.perf_counter()
                assert client.trace_file(dataset.id, path).recipients == RECIPIENTS[:1]
                seconds = time.perf_counter() - start
                peak = max(map(get_peak_megabytes, psutil.Process().children(recursive=True)))
                cells.append(f"{seconds:.1f} s, {peak:,} MB")
    return cells


def get_peak_megabytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) // 1_000 for line in lines if "VmHWM" in line), 0)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "copy.parquet"
        columns = [trace_alterations(name, path) for name in _TABLES]
        rows = zip(ALTERATIONS, *columns, strict=True)
        publish_results("leaked files", format_table(["Alteration", *_TABLES], rows))
        costs = [measure_cost(count, path) for count in (100_000, 1_000_000)]
        header = ["Rows", "Whole copy", "Renamed, rounded, with three more columns"]
        publish_results("leaked file costs", format_table(header, costs))


if __name__ == "__main__":
    main()
