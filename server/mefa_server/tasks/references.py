"""Learns from the pool without reading roles: reference models and authentication models."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mefa_server.models.ensembles import ModelEnsemble, train_ensembles
from mefa_server.models.model import export_onnx
from mefa_server.models.networks import TrainingConfig
from mefa_server.models.pool import Pool, Runner
from mefa_server.models.rival_classes import RivalClasses, combine_rival_classes
from mefa_server.stats.arrays import Floats, Ints, Labels, draw_seed
from mefa_server.stats.reference_statistics import Statistics, join_families, summarise_family
from mefa_server.tasks.base import LabelledTask

# Ranges of the exposure ranking, similar to the stretches that audits score together.
_STRETCHES = [(0, end) for end in (40, 150, 500, 1_600)]
_EXAMPLES_PER_STRETCH = 400  # Keeps long stretches from outweighing the short, early ones.
# Each stretch is subsampled to this fraction, as the line-up subsamples the ranking.
_SAMPLED_FRACTION = Fraction(3, 5)
_EXPORT_CHECK_ROWS = 1_000  # The network is small, so verifying its export on many rows is cheap.
_TRAINING_CONFIG = TrainingConfig(
    hidden=(32, 16),
    epochs=2,
    batch_size=512,
    learning_rate=1e-2,
    final_rate_ratio=0,
    l2=20.0,
    min_steps=400,
)

_PAIRS_PER_FAMILY = 4  # More pairs would stabilise a family's statistics, at a proportional cost.

_DUPLICATE_SAMPLE_SIZE = 400
_NEIGHBOUR_COUNT = 30  # More than the number of rows that most people have.
_MAX_DISTANCE_RATIO = 0.4  # Relative to the distance to the farthest of those neighbours.
# In census tables of unrelated people, up to a third of records have such a neighbour.
_MAX_DUPLICATE_FRACTION = 0.5


@dataclass(frozen=True)
class HeldOutReferences:
    """The reference models and statistics of each family, from which models can be held out."""

    task: LabelledTask
    labels: Labels
    ensembles: list[ModelEnsemble]
    families: list[Statistics]

    def exclude_pair(self, family: int, pair: int, *, whole_family: bool) -> Statistics:
        """Return the statistics without models 2 × `pair` and 2 × `pair` + 1 of `family`.

        If `whole_family` is true and other families exist, exclude all the models of `family`.
        """
        others = [*self.families[:family], *self.families[family + 1 :]]
        if whole_family and others:
            return join_families(others)
        ensemble = self.ensembles[family]
        is_kept = np.arange(len(ensemble.training_mask)) // 2 != pair
        return join_families(
            [*others, summarise_family(ensemble.training_mask[is_kept], ensemble.signals[is_kept])]
        )


_STRETCHES += [(1_600, 2_200), (4_000, 4_800), (9_000, 10_000)]


def train_authenticators(
    held_out: HeldOutReferences, rng: np.random.Generator, run: Runner
) -> list[bytes]:
    """Train the authentication models, and return them as ONNX in the order of the task's forms."""
    family_tasks = [(family, draw_seed(rng)) for family in range(len(held_out.ensembles))]
    parts = run("posing as suspects", _build_training_examples, held_out, family_tasks)
    *inputs, is_trained = (np.concatenate(part) for part in zip(*parts, strict=True))
    pools = [Pool(x, is_trained, 2) for x in inputs]
    seeds = [(form_index, draw_seed(rng)) for form_index in range(len(pools))]
    return run("training authentication models", _train_authenticator, pools, seeds)


def _build_training_examples(held_out: HeldOutReferences, task: tuple[int, int]) -> list[Floats]:
    """Build training examples by treating one family's models as suspects.

    Every other pair of models is scored against statistics without its whole family, as a suspect
    of a new kind would be. `task` is the family's index and a seed.

    Returns:
        The inputs for each answer form, followed by the membership labels.
    """
    family, rng = task[0], np.random.default_rng(task[1])
    ensemble, examples = held_out.ensembles[family], []
    for pair in range(len(ensemble.training_mask) // 2):
        statistics = held_out.exclude_pair(family, pair, whole_family=pair % 2 == 0)
        ranking = np.argsort(-held_out.task.compute_exposure(statistics))
        for model in (2 * pair, 2 * pair + 1):
            for start, end in _STRETCHES:
                stretch = ranking[start:end]
                if not len(stretch):
                    break
                records = rng.permutation(stretch)[: int(len(stretch) * _SAMPLED_FRACTION) + 1]
                stretch_statistics = statistics.take(records)
                answers = ensemble.signals[model][:, records]
                parts = [
                    held_out.task.create_input_builder(
                        stretch_statistics, held_out.labels[records], form
                    ).build_inputs(answers)
                    for form in held_out.task.forms
                ]
                parts.append(ensemble.training_mask[model, records].astype(np.int8))
                examples.append([part[:_EXAMPLES_PER_STRETCH] for part in parts])
    return [np.concatenate(part) for part in zip(*examples, strict=True)]


def _train_authenticator(pools: list[Pool], task: tuple[int, int]) -> bytes:
    examples = pools[task[0]]
    examples = Pool(np.ascontiguousarray(examples.x), examples.y, 2)
    return export_onnx(_TRAINING_CONFIG(examples, task[1]), examples.x[:_EXPORT_CHECK_ROWS])


@dataclass(frozen=True)
class References:
    """Everything that the calibrated method learns from a pool."""

    families: list[str]
    held_out: HeldOutReferences
    statistics: Statistics
    exposure: Floats
    authenticators: list[bytes]
    rivals: RivalClasses | None


def choose_probe_records(
    task: LabelledTask, statistics: Statistics, records: Ints, labels: Labels
) -> Ints:
    """Return the subset of `records` to use as probes. `labels` is indexed by pool record."""
    return records[task.choose_probes(statistics.take(records), labels[records])]


def train_families(
    task: LabelledTask,
    pool: Pool,
    families: Sequence[str],
    pair_count: int,
    rng: np.random.Generator,
    run: Runner,
    *,
    exported: bool = False,
) -> list[ModelEnsemble]:
    """Train `pair_count` pairs of reference models for each of `families`.

    If `exported` is true, also export each family's first model to ONNX, unless it uses a view.
    """
    trainers = {name: task.families[name] for name in families}
    ensembles = train_ensembles(
        pool, trainers, task.compute_signals, pair_count, rng, run, exported=exported
    )
    return list(ensembles.values())


def estimate_statistics(
    task: LabelledTask,
    pool: Pool,
    families: Sequence[str],
    pair_count: int,
    rng: np.random.Generator,
    run: Runner,
) -> Statistics:
    """Return statistics from a few models, for a method that does not calibrate on them."""
    ensembles = train_families(task, pool, families, pair_count, rng, run)
    return join_families(
        [summarise_family(ensemble.training_mask, ensemble.signals) for ensemble in ensembles]
    )


def fit_references(
    task: LabelledTask, pool: Pool, families: Sequence[str], rng: np.random.Generator, run: Runner
) -> References:
    """Train the reference models, and derive the exposure and authentication models from them."""
    ensembles = train_families(task, pool, families, _PAIRS_PER_FAMILY, rng, run, exported=True)
    summaries = [
        summarise_family(ensemble.training_mask, ensemble.signals) for ensemble in ensembles
    ]
    held_out = HeldOutReferences(task, pool.y, ensembles, summaries)
    statistics = join_families(summaries)
    votes = [
        (rivals, inside)
        for ensemble in ensembles
        for rivals, inside in zip(ensemble.rival_classes, ensemble.training_mask, strict=True)
        if rivals
    ]
    return References(
        list(families),
        held_out,
        statistics,
        task.compute_exposure(statistics),
        train_authenticators(held_out, rng, run),
        combine_rival_classes(votes) if votes else None,
    )


def has_near_duplicates(x: Floats) -> bool:
    """Return whether most rows of `x` are far closer to one other row than to the rest.

    The rows must be in random order, since the first ones serve as the sample.
    """
    sample, last = x[:_DUPLICATE_SAMPLE_SIZE], min(_NEIGHBOUR_COUNT, len(x) - 1)
    squared_distances = (
        (x**2).sum(axis=1) - 2 * sample @ x.T + (sample**2).sum(axis=1, keepdims=True)
    )
    nearest = np.partition(squared_distances, [1, last], axis=1)  # Index 0 is the record itself.
    return bool(
        np.mean(nearest[:, 1] < _MAX_DISTANCE_RATIO**2 * nearest[:, last]) > _MAX_DUPLICATE_FRACTION
    )
