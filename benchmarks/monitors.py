"""Simulates a year of daily rounds, with a new model each month and a guilty one in the tenth."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mefa
from benchmarks import suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo_splits import load_split
from tests.support.monitors import add_noise

DATA = ("adult", "bank")
SEEDS = range(1)
MODELS = ("XGBoost, 60 × depth 5", "XGBoost, 60 × depth 3, rate 0.15", "Forest, 70 trees")
FORMS: dict[str, Callable[..., Any]] = {
    "Probabilities": lambda probabilities, rng: probabilities,
    "Noisy probabilities": add_noise,
    "Labels": lambda probabilities, rng: np.eye(2)[probabilities.argmax(axis=1)],
}
ALPHA = 0.001
_RECORD_COUNT = 10_000
_INNOCENT_MONTHS, _MONTH_DAYS = 9, 30


class Year(NamedTuple):
    innocent_audit_count: int
    is_falsely_convicted: bool
    is_audited_at_once: bool  # in the first round of the guilty model
    is_convicted_at_once: bool
    is_convicted_by_single_audit: bool  # at alpha / 50


def _simulate_year(
    client: mefa.Client, fingerprint: mefa.Fingerprint, models: list[Any], form: str, name: str
) -> Year:
    def predict(rows: Any) -> Any:
        return transform(models[month](rows))

    transform = partial(FORMS[form], rng=np.random.default_rng(0))
    results: list[mefa.AuditResult] = []
    watch = partial(client.watch, fingerprint, predict, every=0, alpha=ALPHA, name=name)
    for month in range(_INNOCENT_MONTHS):  # noqa: B007 (`predict` reads it)
        results += watch(rounds=_MONTH_DAYS)
    month, audit_ids = _INNOCENT_MONTHS, {each.id for each in results}
    first = next(watch())
    return Year(
        len(audit_ids),
        any(each.verdict == "TRAINED" for each in results),
        first.id not in audit_ids,
        first.verdict == "TRAINED",
        client.audit(fingerprint, predict, alpha=ALPHA / 50).verdict == "TRAINED",
    )


@cached
def simulate_split(data: str, seed: int) -> dict[tuple[str, str], Year]:
    """Return a year for each model and answer form. Innocent models train on other records."""
    records, rng, years = load_split(data, seed), np.random.default_rng(seed), {}
    owned = records.take(slice(_RECORD_COUNT))
    with open_temporary_client() as client:
        dataset = client.seal(owned.x.assign(label=owned.y), label="label")
        fingerprint, release = client.fingerprint(dataset), dataset.release()
        others = np.arange(_RECORD_COUNT, len(records))
        samples = [
            records.take(rng.choice(others, len(release), replace=False))
            for _ in range(_INNOCENT_MONTHS)
        ]
        samples.append(Records(release.drop(columns="label"), release["label"].to_numpy()))
        for name in MODELS:
            models = [suspects.train(name, sample, seed) for sample in samples]
            for form in FORMS:
                years[name, form] = _simulate_year(client, fingerprint, models, form, name + form)
    return years


def main() -> None:
    splits, rows = [simulate_split(*each) for each in itertools.product(DATA, SEEDS)], []
    for name, form in itertools.product(MODELS, FORMS):
        audit_counts, *flags = zip(*(each[name, form] for each in splits), strict=True)
        limits = sorted({min(audit_counts), max(audit_counts)})
        rows.append([name, form, " to ".join(map(str, limits)), *map(sum, flags)])
    header = [
        *("Model", "Answers", "Audits in nine months", "False convictions"),
        *("Audited at once", "Convicted at once", "Convicted by one audit at `alpha`/50"),
    ]
    publish_results("monitored-year", format_table(header, rows))


if __name__ == "__main__":
    main()
