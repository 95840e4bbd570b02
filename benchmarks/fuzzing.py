"""Fuzzes each reader and each answer decoder for ten minutes.

`python -m benchmarks.fuzzing [SECONDS [TARGET...]]`. It prints each failure with its seed.
"""

import logging
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.tables import format_table, publish_results
from tests.support.fuzzing.targets import TARGETS, open_fuzzer

_SECONDS = 600
_PROCESS_COUNT = 8  # each has a server of its own


def _fuzz(seconds: float, target: str) -> list[object]:
    logging.getLogger("mefa").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    outcomes, failures = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as directory, open_fuzzer(Path(directory)) as run:
        run(target, 0)  # which may build a fingerprint
        first_seed, deadline = time.time_ns(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            seed = first_seed + outcomes.total()
            try:
                outcomes[run(target, seed)] += 1
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                kind = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                kind += f" {error}"[:200] * isinstance(error, AssertionError)
                outcomes["failed"] += 1
                failures[kind] += 1
                if failures[kind] == 1:
                    print(f"{target}, seed {seed}: {kind}", flush=True)
    refused = outcomes.total() - outcomes["OK"] - outcomes["failed"]
    return [target, *(f"{n:,}" for n in (outcomes["OK"], refused, outcomes["failed"]))]


def main() -> None:
    seconds, targets = float(sys.argv[1]) if sys.argv[1:] else _SECONDS, sys.argv[2:] or TARGETS
    with ProcessPoolExecutor(_PROCESS_COUNT) as processes:
        rows = list(processes.map(partial(_fuzz, seconds), targets))
    publish_results("fuzzing", format_table(["Target", "Read", "Refused", "Failed"], rows))


if __name__ == "__main__":
    main()
