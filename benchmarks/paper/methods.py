"""The paper's method, its two baselines and the default method, each applied to stored answers.

The baselines need the reference models' vectors, which the service does not expose, so the
paper's method runs here on the service's own functions. The default method runs on the server.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.cluster import KMeans

import mefa
from benchmarks import suspects, zoo, zoo_splits
from benchmarks.cache import cached, get_client
from benchmarks.public_data import Records
from benchmarks.replay import Replay
from mefa_server.errors import PreconditionError
from mefa_server.methods.paper import PAPER_FAMILIES, create_paper_trainers
from mefa_server.methods.paper.job import (
    compute_mean_threshold,
    query_references,
    search_threshold,
    select_fingerprints,
)
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Pool


@dataclass(frozen=True)
class Scenario:
    """`size` target records, as many external ones, and as many again for innocents."""

    data: str
    size: int
    settings: int  # of each reference family
    clusters: int = 0  # k-means labels in place of the real ones

    def part(self, index: int) -> Records:
        return _load_records(self).take(slice(index * self.size, (index + 1) * self.size))

    @property
    def queried(self) -> Records:
        return _load_records(self).take(slice(2 * self.size))


@cache
def _load_records(scenario: Scenario) -> Records:
    records = zoo_splits.load_split(scenario.data, 0)
    if not scenario.clusters:
        return records
    distances = KMeans(scenario.clusters, random_state=0).fit_transform(records.x)
    # A cluster with no target record would be a class that the owner does not know.
    known = np.unique(distances[: scenario.size].argmin(axis=1))
    return Records(records.x, distances[:, known].argmin(axis=1))


def map_in_parallel(
    stage: str, work: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any], /
) -> list[Any]:
    return list(Parallel(2, max_nbytes=None)(delayed(work)(shared, item) for item in items))


@cached
def _compute_reference_vectors(scenario: Scenario, family: str) -> Any:
    prepare = suspects.fit_preprocessor(scenario.part(0).x)
    classes = np.unique(_load_records(scenario).y)
    target, external = (
        Pool(
            np.ascontiguousarray(prepare.transform(part.x), np.float32),
            np.searchsorted(classes, part.y),
            len(classes),
        )
        for part in (scenario.part(0), scenario.part(1))
    )
    trainers = create_paper_trainers(family, scenario.settings, target.x.shape[1])
    return query_references(target, external, trainers, np.random.default_rng(0), map_in_parallel)


class PaperMethod:
    def __init__(self, scenario: Scenario, without: str = "") -> None:
        families = [family for family in PAPER_FAMILIES if family != without]
        self._vectors = np.concatenate(
            [_compute_reference_vectors(scenario, f) for f in families], axis=1
        )
        self._size = scenario.size
        try:
            self.chosen = select_fingerprints(self._vectors, 0)
        except PreconditionError:
            self.is_empty = True
            return
        self.is_empty, self._model = False, OnnxModel(self.chosen.authenticator)
        self.threshold = search_threshold(self.chosen.scores)
        self.mean_threshold = compute_mean_threshold(self.chosen.scores)
        on_all = np.array(
            [[self._compute_scores(each).mean() for each in side] for side in self._vectors]
        )
        self._threshold_on_all = search_threshold(on_all)

    def _compute_scores(self, vectors: Any) -> Any:
        return self._model.predict(vectors[: self._size])[:, 1]

    def score(self, vectors: Any) -> float:
        return float(self._compute_scores(vectors)[self.chosen.records].mean())

    def accuses(self, vectors: Any) -> bool:
        return not self.is_empty and self.score(vectors) > self.threshold

    def accuses_by_mean_rule(self, vectors: Any) -> bool:
        return self.score(vectors) > self.mean_threshold

    def baseline_1(self, vectors: Any) -> bool:
        """Every target record is a fingerprint."""
        return bool(self._compute_scores(vectors).mean() > self._threshold_on_all)

    def baseline_2(self, vectors: Any) -> bool:
        """The reference model nearest by KL divergence decides."""
        if not hasattr(self, "_logs"):
            self._logs = np.log(self._vectors + 1e-6).reshape(2, self._vectors.shape[1], -1)
        closeness = (self._logs @ vectors[: self._size].ravel()).max(axis=1)
        return bool(closeness[0] > closeness[1])


def _get_owner(scenario: Scenario) -> mefa.Client:
    if scenario.size == zoo_splits.MEMBER_COUNT:
        return zoo_splits.get_owner(scenario.data, 0, scenario.size)
    return get_client(
        f"paper-{scenario.data}-{scenario.size}-{scenario.settings}-{scenario.clusters}"
    )


@cached
def _get_fingerprint_id(scenario: Scenario) -> str:
    if scenario.size == zoo_splits.MEMBER_COUNT:
        return zoo_splits.get_fingerprint_id(scenario.data, 0, scenario.size)
    owner = _get_owner(scenario)
    dataset = owner.register(
        scenario.part(0).pair, controls=scenario.part(1).pair, random_split=True
    )
    return owner.fingerprint(dataset).id


@cache
def create_default_method(scenario: Scenario) -> Callable[[Any], bool]:
    """The external records serve as its controls."""
    replay = Replay(scenario.queried.x)

    def accuses(vectors: Any) -> bool:
        result, _ = zoo.run_audit(
            _get_owner(scenario), _get_fingerprint_id(scenario), replay.create_suspect(vectors)
        )
        return bool(np.isfinite(zoo.count_queries_to_verdict(result)))

    return accuses


def expand_to_all_classes(vectors: Any, trained_on: Records, scenario: Scenario) -> Any:
    classes = np.unique(scenario.queried.y)
    return vectors @ (np.unique(trained_on.y)[:, None] == classes).astype(np.float32)
