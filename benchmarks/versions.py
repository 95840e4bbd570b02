"""Adult grows month by month, or loses rows. Is a thief still convicted and traced as soon?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import mefa
from benchmarks import suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.public_data import Records
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.thieves import BOOSTED, FOREST, MLP
from benchmarks.tracing import concatenate_releases
from benchmarks.zoo import NEVER, count_queries_to_verdict, geometric_mean
from benchmarks.zoo_splits import load_split

MODELS = {FOREST: "forest", BOOSTED: "XGBoost", MLP: "MLP"}
RECIPIENTS = [f"licensee-{number:02}" for number in range(1, 11)]
_ROWS, _BUDGET = 12_000, 10_000
_THREE_MONTHS = (10_000, 11_000, _ROWS)
_TWELVE_MONTHS = tuple(range(1_000, _ROWS + 1, 1_000))
_DRAWS, _FEWER_DRAWS = range(5), range(3)  # each picks the rows, the thief and its models' seed
_DELETED = (0.05, 0.15)

# For each model: queries to TRAINED, queries to the thief's name, and the number of wrong names.
Results = list[tuple[float, float, int]]


@dataclass(frozen=True)
class Vendor:
    client: mefa.Client
    draw: int

    @property
    def thief(self) -> str:
        return RECIPIENTS[self.draw]

    def seal(self, rows: int) -> mefa.Dataset:
        """The draw's first rows, in a new order."""
        records = load_split("adult", self.draw).take(slice(rows)).shuffle(rows)
        return self.client.seal(records.pair, name="adult")

    def deliver(self, dataset: mefa.Dataset) -> Any:
        """Gives every recipient a copy, and returns the thief's."""
        return {name: dataset.release(recipient=name) for name in RECIPIENTS}[self.thief]

    def audit_and_trace(
        self, fingerprint: mefa.Fingerprint, models: list[suspects.Predictor]
    ) -> Results:
        results = []
        for model in models:
            options: Any = {"max_queries": _BUDGET, "allow_power_loss": True}
            audit = self.client.audit(fingerprint, model, **options)
            trace = self.client.trace(fingerprint, model, **options)
            named = {each.name: float(each.queries) for each in trace.message.result.recipients}
            results.append(
                (count_queries_to_verdict(audit), named.pop(self.thief, NEVER), len(named))
            )
        return results


def _train_models(stolen: Records, draw: int) -> list[suspects.Predictor]:
    return [suspects.train(name, stolen, draw) for name in MODELS]


@cached
def audit_single_copy(draw: int, deleted: tuple[float, ...]) -> list[Results]:
    """For the version that was stolen, then for later ones that lack these shares of its rows."""
    with open_temporary_client() as client:
        vendor = Vendor(client, draw)
        first = vendor.seal(_ROWS)
        models = _train_models(concatenate_releases([vendor.deliver(first)]), draw)
        measurements = [vendor.audit_and_trace(client.fingerprint(first), models)]
        for share in deleted:
            later = vendor.seal(round((1 - share) * _ROWS))
            measurements.append(vendor.audit_and_trace(client.fingerprint(later), models))
        if deleted:  # the last version again, with its deletions declared independent
            measurements.append(
                vendor.audit_and_trace(client.fingerprint(later, independent_changes=True), models)
            )
    return measurements


@cached
def audit_monthly_copies(draw: int, sizes: tuple[int, ...]) -> list[Results]:
    """For a thief who merges every month's copy, then for one who keeps the repeats."""
    with open_temporary_client() as client:
        vendor, copies = Vendor(client, draw), []
        for rows in sizes:
            copies.append(vendor.deliver(latest := vendor.seal(rows)))
        assert latest.version == len(sizes)
        fingerprint = client.fingerprint(latest)
        return [
            vendor.audit_and_trace(fingerprint, _train_models(concatenate_releases(stolen), draw))
            for stolen in ([pd.concat(copies).drop_duplicates()], copies)
        ]


def _build_row(title: str, draws: list[Results], one_copy: list[Results]) -> list[object]:
    """Ratios are to the same draws of one copy. A miss enters them as the whole budget."""
    measurements, baseline = np.array(draws), np.array(one_copy[: len(draws)])
    cells: list[object] = [title, len(draws)]
    for step in range(2):
        mean_queries, baseline_mean = (
            geometric_mean(each[..., step].clip(max=_BUDGET)) for each in (measurements, baseline)
        )
        cells += [
            *map(format_count, np.median(measurements[..., step], axis=0)),
            f"**{mean_queries / baseline_mean:.2f}**",
        ]
    missed = np.isinf(measurements[..., :2]).sum(axis=(0, 1))
    return [*cells, f"{missed[0]} / {missed[1]}", format_count(measurements[..., 2].sum())]


def main() -> None:
    once = [audit_single_copy(draw, _DELETED if draw in _FEWER_DRAWS else ()) for draw in _DRAWS]
    cases = {"One copy": [each[0] for each in once]}
    for title, sizes, draws in (
        ("Three months", _THREE_MONTHS, _DRAWS),
        ("Twelve months", _TWELVE_MONTHS, _FEWER_DRAWS),
    ):
        for index, merge_mode in enumerate(("merged", "concatenated")):
            cases[f"{title}, {merge_mode}"] = [
                audit_monthly_copies(draw, sizes)[index] for draw in draws
            ]
    for index, share in enumerate(_DELETED, 1):
        cases[f"One copy, then {share:.0%} deleted"] = [once[draw][index] for draw in _FEWER_DRAWS]
    cases["The same, with `independent_changes`"] = [once[draw][-1] for draw in _FEWER_DRAWS]
    header = ["Thief's data", "Draws"]
    for step in ("TRAINED", "Named"):
        header += [*(f"{step}: {name}" for name in MODELS.values()), "Ratio"]
    rows = (_build_row(title, draws, cases["One copy"]) for title, draws in cases.items())
    publish_results(
        "versions", format_table([*header, "Never TRAINED / named", "Wrong names"], rows)
    )


if __name__ == "__main__":
    main()
