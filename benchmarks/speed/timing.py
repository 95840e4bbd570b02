"""Wall-clock time of a step."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def time_call[T](step: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = step(*arguments)
    return time.perf_counter() - started, result


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def __call__[T](self, name: str, step: Callable[..., T], *arguments: Any) -> T:
        self.seconds[name], result = time_call(step, *arguments)
        return result


def measure_median_seconds(step: Callable[[], object], repeats: int = 9) -> float:
    return statistics.median(time_call(step)[0] for _ in range(repeats))
