"""Twenty recipients get a copy each. Whose copy was a suspect trained on?"""

from typing import Any

import numpy as np
import pandas as pd

import mefa
from benchmarks import suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.hiding import DATA
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from benchmarks.thieves import BOOSTED, FOREST, MLP
from benchmarks.zoo_splits import MEMBER_COUNT, load_split

RECIPIENTS = [f"licensee-{number:02}" for number in range(1, 21)]
_BUDGET = 10_000
# A suspect, and the copies that it is trained on, one after the other.
CASES = [
    (FOREST, RECIPIENTS[:1]),
    (BOOSTED, RECIPIENTS[1:2]),
    (MLP, RECIPIENTS[2:3]),
    (FOREST, RECIPIENTS[3:5]),
    (FOREST, []),
]


def concatenate_releases(releases: list[Any]) -> Records:
    if isinstance(releases[0], pd.DataFrame):
        frame = pd.concat(releases, ignore_index=True)
        return Records(frame.drop(columns="label"), np.array(frame["label"].tolist()))
    return Records(*map(np.concatenate, zip(*releases, strict=True)))


@cached
def trace_all(data: str) -> list[str]:
    with open_temporary_client() as client:
        return _trace_all(client, load_split(data, 0).take(slice(MEMBER_COUNT)))


def _trace_all(client: mefa.Client, records: Records) -> list[str]:
    dataset = client.seal(records.pair)
    copies = {name: dataset.release(recipient=name) for name in RECIPIENTS}
    fingerprint, cells = client.fingerprint(dataset), []
    for name, sources in CASES:
        stolen = concatenate_releases([copies[source] for source in sources] or [dataset.release()])
        result = client.trace(fingerprint, suspects.train(name, stolen, 0), max_queries=_BUDGET)
        named = result.message.result.recipients
        correct = [each.queries for each in named if each.name in sources]
        after = f" after {max(correct):,}" if correct else ""
        cells.append(
            f"{len(correct)} of {len(sources)}{after}; {len(named) - len(correct)} wrongly"
        )
    smallest = min(len(concatenate_releases([copy])) for copy in copies.values())
    return [*cells, f"{1 - smallest / dataset.members:.1%}"]


def main() -> None:
    sources = ("the plain release", "one copy", "two copies joined")
    titles = [f"{name}, on {sources[len(copies)]}" for name, copies in CASES]
    rows = zip([*titles, "The most that a copy lacks"], *map(trace_all, DATA), strict=True)
    publish_results("tracing", format_table(["Recipients named", *DATA.values()], rows))


if __name__ == "__main__":
    main()
