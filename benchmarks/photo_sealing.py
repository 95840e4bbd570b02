"""The time and memory that sealing and releasing take, for the flowers and ten times as many."""

import io
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import psutil
from PIL import Image

from benchmarks import public_data
from benchmarks.cache import open_temporary_client
from benchmarks.tables import format_table, publish_results

_COPIES = (1, 10)
_SAMPLE_SECONDS = 0.02


def write_flowers(directory: Path, copies: int) -> None:
    """Copy n loses n columns of pixels, so that no two photos are one record."""
    flowers = public_data.load_flowers()
    for number, (contents, name) in enumerate(zip(flowers.x, flowers.y, strict=True)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        photo = Image.open(io.BytesIO(contents))
        for copy in range(copies):
            cropped = photo.crop((copy, 0, photo.width, photo.height))
            cropped.save(directory / name / f"{number}-{copy}.jpg", quality=90)


def _measure[T](work: Callable[[], T]) -> tuple[T, float, float]:
    """Return the result of `work`, its seconds, and the peak MiB of this process and its server."""
    done, peaks, client = threading.Event(), [0], psutil.Process()
    processes = [client, *client.children()]

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                peaks.append(sum(each.memory_info().rss for each in processes))

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    try:
        return work(), time.perf_counter() - started, max(peaks) / 2**20
    finally:
        done.set()


def seal_and_release(directory: Path) -> list[object]:
    size = sum(path.stat().st_size for path in directory.rglob("*.jpg")) / 2**20
    with open_temporary_client() as client:
        dataset, *sealing = _measure(lambda: client.seal(directory))
        _, *releasing = _measure(lambda: dataset.save_release(directory.with_name("release")))
    figures = [each for s, peak in (sealing, releasing) for each in (f"{s:.1f}", f"{peak:,.0f}")]
    return [f"{dataset.members + dataset.controls:,}", f"{size:,.0f}", *figures]


def _build_row(copies: int) -> list[object]:
    """Each step has a fresh process, so that none is charged with another's memory."""
    processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, processes:
        processes.submit(write_flowers, directory := Path(scratch, "flowers"), copies).result()
        return processes.submit(seal_and_release, directory).result()


if __name__ == "__main__":
    header = ["Photos", "MiB", "Sealing, s", "Peak MiB", "Release, s", "Peak MiB"]
    publish_results("photo-sealing", format_table(header, map(_build_row, _COPIES)))
