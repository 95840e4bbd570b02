"""Interrupts sealing, auditing and exporting at random moments, and uses the client afterwards.

It needs its own main thread, and MEFA_TOKEN:

    python -m tests.support.interrupts ADDRESS DIRECTORY COUNT
"""

import faulthandler
import gc
import logging
import random
import signal
import sys
import time
from pathlib import Path

import mefa
from tests.support.data import make_customers, train_model

HANG_SECONDS = 120


class ConcurrentSuspect:
    queries_per_request, max_concurrent_requests = 10, 3

    def __init__(self, model):
        self.predict_proba = model.predict_proba


def run_interrupted(operation, delay, repeat_interval):
    """Return whether `operation` was interrupted. An interval of 0 gives a single interrupt."""
    frame = sys._getframe()

    def interrupt(_, current):
        if is_armed and current is not frame:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, delay, repeat_interval)
        operation()
        is_armed = False
    except BaseException as error:
        is_armed = False
        return is_interrupt(error)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return False


def is_interrupt(error):
    """A library that is interrupted while it cleans up can raise an error of its own."""
    cause = error
    while cause and not isinstance(cause, KeyboardInterrupt):
        cause = cause.__context__
    if cause is None:
        raise error
    return True


def main(address, directory, count):
    logging.disable()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that hits a destructor
    client, rng = mefa.Client(address), random.Random(0)
    table = make_customers(2_000, 0)
    dataset = client.seal(table, label="plan")
    fingerprint = client.fingerprint(dataset, families=["tree"])
    model = train_model(make_customers(300, 1))
    options = {"alpha": 1e-9, "max_queries": 200}

    def export(suffix):
        path = directory / f"{time.monotonic_ns()}{suffix}"
        dataset.export(path, disclose_controls=True)

    operations = [
        lambda: client.seal(table, label="plan"),
        lambda: client.audit(fingerprint, model, **options),
        lambda: client.audit(fingerprint, ConcurrentSuspect(model), **options),
        lambda: export(".xlsx"),
        lambda: export(".csv"),
    ]
    durations = []
    for operation in operations:
        operation()
        start = time.monotonic()
        operation()
        durations.append(time.monotonic() - start)
    while count:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        index = rng.randrange(len(operations))
        delay, interval = 1e-4 + rng.random() * durations[index], rng.choice([0, 0, 1e-4, 1e-3])
        count -= run_interrupted(operations[index], delay, interval)
    for operation in operations:
        operation()
    faulthandler.cancel_dump_traceback_later()
    gc.collect()
    print(flush=True)
    sys.stdin.read()  # the client stays open while the test inspects the server


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
