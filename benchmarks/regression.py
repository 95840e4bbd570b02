"""Audits regressors through the SDK and a real server, with 4,000 members and 1,000 controls."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import regressors
from benchmarks.cache import cached, get_client, open_temporary_client
from benchmarks.public_data import LOADERS
from benchmarks.replay import Replay
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.welch import count_welch_queries
from benchmarks.zoo import SEEDS, count_queries_to_verdict, geometric_mean, run_audit
from benchmarks.zoo_splits import load_split

MEMBERS, CONTROLS = 4_000, 1_000
POOL = MEMBERS + CONTROLS
DATA = {"california": "California housing", "diamonds": "Diamonds"}
FORMS: dict[str, Callable[[Any], Any]] = {
    "plain": lambda values: values,
    "as a logarithm": lambda values: np.log(values.clip(1)),
    "in thousands, to two digits": lambda values: np.array(
        [float(f"{v / 1e3:.2g}") for v in values]
    ),
}
_TIMINGS = 3


@cached
def predict_pool(data: str, seed: int, name: str, guilty: bool) -> Any:
    """For every member and control. An innocent twin trains on as many other rows."""
    records, start = load_split(data, seed), 0 if guilty else POOL
    predict = regressors.train(name, records.take(slice(start, start + MEMBERS)), seed)
    return predict(records.take(slice(POOL)).x)


@cached
def get_fingerprint_id(data: str, seed: int) -> str:
    records, owner = load_split(data, seed), get_client(f"{data}-{seed}")
    members, controls = (records.take(slice(*ends)).pair for ends in ((MEMBERS,), (MEMBERS, POOL)))
    return owner.fingerprint(owner.register(members, controls=controls, random_split=True)).id


@cached
def audit_regressors(
    data: str, seed: int, guilty: bool, form: str
) -> list[tuple[float, bool, str]]:
    """For each regressor: queries to a conviction, whether probes stopped it, and the verdict."""
    replay, outcomes = Replay(load_split(data, seed).x[:POOL]), []
    for name in regressors.REGRESSORS:
        suspect = replay.create_suspect(FORMS[form](predict_pool(data, seed, name, guilty)))
        result, stopped = run_audit(
            get_client(f"{data}-{seed}"), get_fingerprint_id(data, seed), suspect
        )
        outcomes.append((count_queries_to_verdict(result), stopped, str(result.verdict)))
    return outcomes


def run_welch_tests(data: str, seed: int) -> list[float]:
    y, rng = load_split(data, seed).y[:POOL], np.random.default_rng(seed)
    errors = (np.abs(predict_pool(data, seed, name, True) - y) for name in regressors.REGRESSORS)
    return [count_welch_queries(-each, np.arange(POOL) >= MEMBERS, rng) for each in errors]


@cached
def time_fingerprints(data: str) -> list[float]:
    """The median time of a regression fingerprint, and of a two-class one of the same table."""
    records, times = LOADERS[data]().shuffle(0).take(slice(POOL)), []
    frame = records.x.assign(y=records.y, high=records.y > np.median(records.y))
    with open_temporary_client() as owner:
        dataset = owner.seal(frame, withhold=CONTROLS, exclude=["y", "high"])
        for label in ["y", "high"] * (1 + _TIMINGS):
            start = time.perf_counter()
            owner.fingerprint(dataset, label=label)
            times.append(time.perf_counter() - start)
    return list(np.median(np.reshape(times, (-1, 2))[1:], axis=0))


def _build_column(data: str) -> dict[str, str]:
    def get_query_counts(form: str) -> Any:
        return np.array(
            [[each[0] for each in audit_regressors(data, seed, True, form)] for seed in SEEDS]
        )

    mefa_queries = get_query_counts("plain")
    welch_counts = np.array([run_welch_tests(data, seed) for seed in SEEDS])
    pairs = zip(
        regressors.REGRESSORS, *np.median([mefa_queries, welch_counts], axis=1), strict=True
    )
    cells = {
        name: f"{format_count(mefa_median)} ({format_count(welch_median)})"
        for name, mefa_median, welch_median in pairs
    }
    convicted = np.isfinite(mefa_queries[:, : len(regressors.CORE)]).sum(axis=1)
    cells["**Convicted of the first 10, by split**"] = ", ".join(map(str, convicted))
    both = np.isfinite(mefa_queries) & np.isfinite(welch_counts)
    cells["**Fewer queries than Welch**"] = (
        f"{geometric_mean(welch_counts[both] / mefa_queries[both]):.1f}×"
    )
    for form in list(FORMS)[1:]:
        other = get_query_counts(form)
        both = np.isfinite(mefa_queries + other)
        (plain, changed) = np.median([mefa_queries, other], axis=1)
        worst = (changed[np.isfinite(plain)] / plain[np.isfinite(plain)]).max()
        ratio = geometric_mean(other[both] / mefa_queries[both])
        cells[f"**Queries {form}**"] = f"{ratio:.2f}×, at most {worst:.1f}×"
    innocent = [each for seed in SEEDS for each in audit_regressors(data, seed, False, "plain")]
    accused = sum("NO_EVIDENCE" not in verdict for _, _, verdict in innocent)
    cells["**Innocent twins accused or suspected**"] = f"{accused} of {len(innocent)}"
    runs = [
        e for s in SEEDS for form in FORMS for e in audit_regressors(data, s, True, form)
    ] + innocent
    cells["**Audits stopped by the probes**"] = f"{sum(e[1] for e in runs)} of {len(runs)}"
    cells["**Seconds to fingerprint (two classes)**"] = "{:.1f} ({:.1f})".format(
        *time_fingerprints(data)
    )
    return cells


def main() -> None:
    columns = [_build_column(data) for data in DATA]
    rows = [[row, *(cells[row] for cells in columns)] for row in columns[0]]
    publish_results("regression", format_table(["Suspect", *DATA.values()], rows))


if __name__ == "__main__":
    main()
