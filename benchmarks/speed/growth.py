"""Sealing a million rows, then their next version; and fingerprinting, as data grows tenfold."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import mefa
from benchmarks import public_data
from benchmarks.cache import cached, get_store_path
from benchmarks.speed.timing import time_call
from benchmarks.tables import format_table, publish_results
from tests.support.data import make_customers
from tests.support.servers import Server

_ROWS, _ROUNDS = 1_000_000, 3
_ADDED, _DELETED, _CORRECTED = 0.05, 0.01, 0.01
_UNRELATED, _UNRELATED_ROWS = 100, 10_000
_KEY = "id"

FIRST, REPEATED, NEXT = "First sealing", "The same data again", "Next version"
FIRST_KEYED, NEXT_KEYED = "First sealing, with `key`", "Next version, with `key` and corrections"
NEXT_CROWDED = "Next version, among 100 unrelated datasets"
SEAL_TENTH, BUILD_TENTH = "First sealing of 100,000 rows", "Fingerprint of 100,000 rows"
BUILD = "Fingerprint"
# Each step, and the baseline step that its time is compared with.
_STEPS = {
    SEAL_TENTH: "",
    FIRST: SEAL_TENTH,
    REPEATED: FIRST,
    NEXT: FIRST,
    NEXT_CROWDED: NEXT,
    FIRST_KEYED: FIRST,
    NEXT_KEYED: FIRST_KEYED,
    BUILD_TENTH: "",
    BUILD: BUILD_TENTH,
}

Cost = tuple[float, float, float]  # seconds; the server's peak growth; the table's size in pandas


@cache
def _sort_bank_by_class() -> tuple[pd.DataFrame, Any]:
    records = public_data.load_bank()
    frame = records.x.assign(y=records.y).sort_values("y")
    return frame, np.unique(records.y, return_counts=True)[1]


def _draw_bank_rows(rows: int, seed: int) -> pd.DataFrame:
    """Each cell is drawn by itself from the real rows of one class, so hardly any rows repeat."""
    (real, counts), rng = _sort_bank_by_class(), np.random.default_rng(seed)
    classes = rng.choice(len(counts), rows, p=counts / counts.sum())
    starts, ends = (counts.cumsum() - counts)[classes], counts.cumsum()[classes]
    return pd.DataFrame({name: real[name].array.take(rng.integers(starts, ends)) for name in real})


def _draw_float_rows(rows: int, seed: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 13))).add_prefix("x")


@dataclass(frozen=True)
class Kind:
    draw: Callable[[int, int], pd.DataFrame]
    suffix: str
    label: str | None
    corrected: str  # a column of numbers


KINDS = {
    "bank": Kind(_draw_bank_rows, ".csv", "y", "duration"),
    "floats": Kind(_draw_float_rows, ".parquet", None, "x0"),
}


@dataclass(frozen=True)
class File:
    path: Path
    label: str | None
    key: str | None
    size: float  # in pandas

    def seal(self, client: mefa.Client) -> mefa.Dataset:
        return client.seal(
            self.path, label=self.label, key=self.key, name="large", new_records=True
        )


def _write_file(frame: pd.DataFrame, kind: Kind, stem: Path) -> File:
    path = stem.with_suffix(kind.suffix)
    write: Any = frame.to_csv if kind.suffix == ".csv" else frame.to_parquet
    write(path, index=False)
    key = _KEY if _KEY in frame else None
    return File(path, kind.label, key, frame.memory_usage(index=False, deep=True).sum())


def _write_files(kind: Kind, rows: int, directory: Path) -> dict[str, File]:
    rng = np.random.default_rng(1)
    plain = kind.draw(round((1 + _ADDED) * rows), 0)
    keyed = plain.assign(**{_KEY: rng.choice(10**9, len(plain), replace=False)})
    later = rng.permutation(np.arange(round(_DELETED * rows), len(plain)))
    corrected = keyed.take(later)
    corrected[kind.corrected] += rng.random(len(later)) < _CORRECTED
    frames = {
        SEAL_TENTH: plain[: rows // 10],
        FIRST: plain[:rows],
        NEXT: plain.take(later),
        FIRST_KEYED: keyed[:rows],
        NEXT_KEYED: corrected,
    }
    return {
        step: _write_file(frame, kind, directory / str(index))
        for index, (step, frame) in enumerate(frames.items())
    }


@cached
def _build_crowded_store(data: str, datasets: int) -> Path:
    """Every other dataset has the columns of the large one."""
    with mefa.Client.local(path := get_store_path(f"crowded-{data}-{datasets}")) as client:
        for number in range(datasets):
            draw = make_customers if number % 2 else KINDS[data].draw
            client.seal(
                draw(_UNRELATED_ROWS, 100 + number), name=f"unrelated-{number}", new_records=True
            )
    return path


def _measure(store: Path, step: Callable[[mefa.Client], Any]) -> tuple[float, float, Any]:
    """On a new server, as memory that an earlier step freed would hide this one's growth."""
    with Server(store, backends={}) as server, server.create_client() as client:
        process, done = psutil.Process(server.process.pid), threading.Event()
        before, sizes = process.memory_info().rss, [0]

        def watch() -> None:
            while not done.wait(0.02):
                with suppress(psutil.Error):  # each runner starts as a copy of the server
                    each = (
                        p.memory_info().rss - before for p in (process, *server.list_sandboxes())
                    )
                    sizes.append(sum(max(growth, 0) for growth in each))

        (watcher := threading.Thread(target=watch)).start()
        try:
            seconds, result = time_call(step, client)
        finally:
            done.set()
            watcher.join()
    return seconds, max(sizes), result


def _run_round(files: dict[str, File], crowded: Path, directory: Path) -> dict[str, Cost]:
    costs: dict[str, Cost] = {}

    def seal(step: str, store: str, file: File, version: int) -> None:
        seconds, growth, dataset = _measure(directory / store, file.seal)
        assert dataset.version == version
        costs[step] = seconds, growth, file.size

    seal(SEAL_TENTH, "tenth", files[SEAL_TENTH], 1)
    seal(FIRST, "plain", files[FIRST], 1)
    seal(REPEATED, "plain", files[FIRST], 1)
    _measure(shutil.copytree(crowded, directory / "crowded"), files[FIRST].seal)
    seal(NEXT, "plain", files[NEXT], 2)
    seal(NEXT_CROWDED, "crowded", files[NEXT], 2)
    seal(FIRST_KEYED, "keyed", files[FIRST_KEYED], 1)
    seal(NEXT_KEYED, "keyed", files[NEXT_KEYED], 2)
    return costs


def _measure_fingerprint(file: File, store: Path) -> Cost:
    dataset = _measure(store, file.seal)[2]
    seconds, growth, _ = _measure(store, partial(mefa.Client.fingerprint, dataset=dataset.id))
    return seconds, growth, file.size


@cached
def measure_costs(data: str, rows: int, unrelated: int, rounds: int) -> dict[str, Any]:
    """Sealings are the medians of the rounds. A fingerprint is built once, if there is a label."""
    kind, crowded, results = KINDS[data], _build_crowded_store(data, unrelated), []
    with tempfile.TemporaryDirectory() as directory:
        files = _write_files(kind, rows, Path(directory))
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as stores:
                results.append(_run_round(files, crowded, Path(stores)))
        costs = {step: np.median([each[step] for each in results], axis=0) for step in results[0]}
        for step, sealing in ((BUILD_TENTH, SEAL_TENTH), (BUILD, FIRST)) if kind.label else ():
            costs[step] = np.array(_measure_fingerprint(files[sealing], Path(directory, step)))
    return costs


def _format_cells(costs: dict[str, Any], step: str) -> list[str]:
    if step not in costs:
        return ["", ""]
    seconds, growth, size = costs[step]
    ratio = f" ({seconds / costs[baseline][0]:.1f}×)" if (baseline := _STEPS[step]) else ""
    return [f"{seconds:.1f}{ratio}", f"{growth / 2**20:,.0f} ({growth / size:.1f}×)"]


def main() -> None:
    columns = [measure_costs(data, _ROWS, _UNRELATED, _ROUNDS) for data in KINDS]
    rows = [
        [step, baseline, *(cell for costs in columns for cell in _format_cells(costs, step))]
        for step, baseline in _STEPS.items()
    ]
    sizes = (cell for costs in columns for cell in ("", f"{costs[FIRST][2] / 2**20:,.0f}"))
    header = [f"{data}: {unit}" for data in KINDS for unit in ("seconds", "MiB")]
    rows.append(["The million rows in pandas", "", *sizes])
    publish_results("growth", format_table(["Step", "Time is set beside", *header], rows))


if __name__ == "__main__":
    main()
