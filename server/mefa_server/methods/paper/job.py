"""Builds a fingerprint by Algorithms 1 and 2 of the paper, with real or synthetic external data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.data.table import NO_LABEL
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.schemas import get_feature_names
from mefa_server.errors import InvalidInputError, PreconditionError
from mefa_server.formats import archive
from mefa_server.formats.fingerprints import ARRAYS_FILE, AUTHENTICATOR_FILES
from mefa_server.jobs.execution import JobContext
from mefa_server.methods.ordering import (
    build_subset_arrays,
    count_sent_queries,
    find_scorable_records,
    order_lineup,
)
from mefa_server.methods.paper import (
    MAX_TARGET_RECORDS,
    PAPER_FAMILIES,
    SETTINGS_PER_FAMILY,
    create_paper_trainers,
)
from mefa_server.models.inference import OnnxModel
from mefa_server.models.model import Trainer, export_onnx
from mefa_server.models.networks import TrainingConfig
from mefa_server.models.pool import Pool, Runner
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import Floats, Ints, draw_seed
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.classification.predictions import ClassNames
from mefa_server.tasks.references import estimate_statistics

# The reference models' answers are held in memory, and this many take 800 MB.
_MAX_PROBABILITIES = 200_000_000
_PROBE_FAMILIES = ("forest", "lr_l2")  # Fast to train, and different from each other.

# In standard deviations of each feature. With much less, the copies would resemble members.
_NOISE_SCALE = 1.0

# The autoencoder is small and briefly trained, since its records need only be plausible.
_CODE_SIZE, _HIDDEN_SIZE = 16, 128

_AUTOENCODER_STEPS, _BATCH_SIZE, _LEARNING_RATE = 1_500, 128, 3e-3

_MAX_TRAINING_EXAMPLES = 400_000  # Caps the authentication model's training time.

_EXPORT_CHECK_ROWS = 1_000  # The network is small, so verifying its export on many rows is cheap.

_MEMBER_THRESHOLD = 0.5  # Selects the more likely of the two classes.

_CANDIDATE_THRESHOLDS = np.linspace(0, 1, 101)  # Steps of 0.01.

_AUTHENTICATOR_CONFIG = TrainingConfig(
    hidden=(64, 32),
    epochs=10,
    batch_size=512,
    learning_rate=3e-3,
    final_rate_ratio=0,
    min_steps=1_000,
)


def build_fingerprint(
    context: JobContext, request: pb.GenerateFingerprintRequest, fingerprint_pool: FingerprintPool
) -> pb.Fingerprint:
    """Select fingerprints and a threshold, and return the method's fingerprint fields."""
    pool = fingerprint_pool.create_pool()
    metadata = fingerprint_pool.pool_metadata
    rng = context.rng
    per_family = request.settings_per_family or SETTINGS_PER_FAMILY
    trainers = [
        trainer
        for family in PAPER_FAMILIES
        if family in request.families or not request.families
        for trainer in create_paper_trainers(family, per_family, pool.x.shape[1])
    ]
    max_records = min(
        MAX_TARGET_RECORDS, _MAX_PROBABILITIES // (2 * len(trainers) * pool.class_count)
    )
    members = np.flatnonzero(~metadata.is_control)[:max_records]
    target = pool.take(members)
    if request.external_dataset_id:
        external = _load_external_pool(context, fingerprint_pool, request.external_dataset_id)
    elif request.external == pb.EXTERNAL_DATA_CONTROLS:
        external = pool.take(metadata.is_control)
    else:
        strategy = pb.ExternalData.Name(request.external).removeprefix("EXTERNAL_DATA_").lower()
        [x] = context.run(
            "making external data", synthesise_external_data, target, [(strategy, draw_seed(rng))]
        )
        external = replace(target, x=x)
    external = external.take(np.arange(min(len(external), len(target))))
    vectors = query_references(target, external, trainers, rng, context.run)
    [selected] = context.run(
        "selecting fingerprints", select_fingerprints, vectors, [draw_seed(rng)]
    )

    # The fingerprints are queried in the pool's random order, among the rest of the line-up.
    statistics = estimate_statistics(
        create_labelled_task(fingerprint_pool.schema), pool, _PROBE_FAMILIES, 1, rng, context.run
    )
    order = order_lineup(
        create_labelled_task(fingerprint_pool.schema),
        metadata,
        statistics,
        -np.arange(len(pool), dtype=float),
    )
    records = members[selected.records][
        find_scorable_records(metadata, order)[members[selected.records]]
    ]
    if not len(records):
        raise PreconditionError(
            f"None of the {len(selected.records)} fingerprints is among the records that may be "
            "queried. Use fewer families or settings, or the default method."
        )
    arrays = build_subset_arrays(fingerprint_pool, order, records)
    is_mean = request.threshold_rule == pb.THRESHOLD_RULE_MEAN
    rule = compute_mean_threshold if is_mean else search_threshold
    context.save_file(ARRAYS_FILE, archive.dump(arrays))
    context.save_file(AUTHENTICATOR_FILES[0], selected.authenticator)
    return pb.Fingerprint(
        queries=count_sent_queries(metadata, arrays.order),
        threshold=rule(selected.scores),
        target_reference_scores=selected.scores[0].tolist(),
        external_reference_scores=selected.scores[1].tolist(),
        files=AUTHENTICATOR_FILES[:1],
        notes=["The paper's method also suspects models that are merely confident."],
    )


def _load_external_pool(
    context: JobContext, fingerprint_pool: FingerprintPool, external_id: str
) -> Pool:
    """Return members of the dataset `external_id`, in the pool's encoding and classes."""
    external = context.store.get(context.tenant, Dataset, external_id)
    schema = fingerprint_pool.schema
    records = DatasetFiles(context.store.files, external_id).sample_members(external, context.rng)
    label = schema.label.name
    label = label if label in records.column_names else external.schema.label.name
    try:
        x = fingerprint_pool.encoding.encode(records.select(get_feature_names(schema)))
        y = ClassNames(schema.classes).encode_labels(records[label])
        if np.count_nonzero(y == NO_LABEL) > np.count_nonzero(
            records[label].is_null(nan_is_null=True)
        ):
            raise ValueError
    except KeyError, ValueError, pa.ArrowException:
        raise InvalidInputError(
            "The external data needs the dataset's columns, with the same types, and its classes."
        ) from None
    return Pool(x, y, len(schema.classes)).take(y != NO_LABEL)


def synthesise_external_data(target: Pool, task: tuple[str, int]) -> Floats:
    """Return synthetic features for the labels of `target`, clipped to its feature ranges.

    `task` is the strategy ("noise", "statistics" or "autoencoder") and a seed. The strategies are
    the three of §IV-B. Synthetic records are never controls.
    """
    strategy, rng = task[0], np.random.default_rng(task[1])
    x = {"noise": _add_noise, "statistics": _sample_marginals, "autoencoder": _sample_autoencoder}[
        strategy
    ](target, rng)
    return np.asarray(x.clip(target.x.min(axis=0), target.x.max(axis=0)), np.float32)


def _add_noise(target: Pool, rng: np.random.Generator) -> Floats:
    return np.asarray(
        target.x
        + _NOISE_SCALE * target.x.std(axis=0) * rng.standard_normal(target.x.shape, np.float32)
    )


def _sample_marginals(target: Pool, rng: np.random.Generator) -> Floats:
    """Draw each feature independently from its distribution within the record's class."""
    x = target.x.copy()
    for label in np.unique(target.y):
        x[target.y == label] = rng.permuted(x[target.y == label], axis=0)
    return x


def _sample_autoencoder(target: Pool, rng: np.random.Generator) -> Floats:
    """Train an autoencoder, and decode samples from a Gaussian fitted to each class's codes."""
    torch.manual_seed(draw_seed(rng))
    x, input_size = torch.from_numpy(target.x), target.x.shape[1]
    encoder = nn.Sequential(
        nn.Linear(input_size, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _CODE_SIZE)
    )
    decoder = nn.Sequential(
        nn.Linear(_CODE_SIZE, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, input_size)
    )
    optimiser = torch.optim.Adam(
        [*encoder.parameters(), *decoder.parameters()], _LEARNING_RATE, fused=True
    )
    for _ in range(_AUTOENCODER_STEPS):
        batch = x[torch.randint(len(x), (_BATCH_SIZE,))]
        optimiser.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(decoder(encoder(batch)), batch))
        optimiser.step()
    codes = replace(target, x=encoder(x).numpy(force=True))
    sampled_codes = np.empty_like(codes.x)
    for label in np.unique(target.y):
        class_codes = codes.x[target.y == label]
        covariance = np.cov(class_codes, rowvar=False, bias=True)
        sampled_codes[target.y == label] = rng.multivariate_normal(
            class_codes.mean(axis=0), covariance, len(class_codes), check_valid="ignore"
        )
    return np.asarray(decoder(torch.from_numpy(sampled_codes)).numpy(force=True))


@dataclass(frozen=True)
class Selection:
    """An ONNX authentication model, and the fingerprints that it selects."""

    authenticator: bytes
    records: Ints  # Indices into the target data.
    # Inference scores on `records`, as [side, model]. Side 0 was trained on the target.
    scores: Floats


def query_references(
    target: Pool, external: Pool, trainers: Sequence[Trainer], rng: np.random.Generator, run: Runner
) -> Floats:
    """Train each of `trainers` on both pools, and return the predictions for `target`.

    The result is [side, model, record, class], where side 0 was trained on `target` and side 1 on
    `external`. Both sides are queried on the target data, as in the paper's text and Fig. 3. Line 9
    of its Algorithm 1 instead queries the external models on the external data.
    """
    tasks = [(trainer, side, draw_seed(rng)) for trainer in trainers for side in (0, 1)]
    vectors = run("training reference models", _train_and_predict, (target, external), tasks)
    return np.stack([vectors[0::2], vectors[1::2]])


def _train_and_predict(sides: tuple[Pool, Pool], task: tuple[Trainer, int, int]) -> Floats:
    trainer, side, seed = task
    return trainer(sides[side], seed).predict(sides[0].x)


def select_fingerprints(vectors: Floats, seed: int) -> Selection:
    """Train the authentication model on `vectors`, and select the fingerprints.

    `vectors` comes from `query_references`. The fingerprints are the records that are classified as
    members under every model that was trained on the target data.

    Raises:
        PreconditionError: No record qualifies.
    """
    flat = vectors.reshape(-1, vectors.shape[-1])
    chosen = np.random.default_rng(seed).permutation(len(flat))[:_MAX_TRAINING_EXAMPLES]
    examples = Pool(flat[chosen], (chosen < len(flat) // 2).astype(np.int8), 2)
    authenticator = export_onnx(
        _AUTHENTICATOR_CONFIG(examples, seed), examples.x[:_EXPORT_CHECK_ROWS]
    )
    model = OnnxModel(authenticator)
    probabilities = np.array(
        [[model.predict(predictions)[:, 1] for predictions in side] for side in vectors]
    )
    records = np.flatnonzero((probabilities[0] > _MEMBER_THRESHOLD).all(axis=0))
    if not len(records):
        raise PreconditionError(
            "The fingerprint set is empty: no record is judged a member under every reference "
            "model. Use fewer families or settings, other external data, or the default method."
        )
    return Selection(authenticator, records, probabilities[:, :, records].mean(axis=2))


def compute_mean_threshold(scores: Floats) -> float:
    """Return the midpoint of the two sides' mean inference scores."""
    return float(scores.mean())


def search_threshold(scores: Floats) -> float:
    """Return the multiple of 0.01 that best separates the two sides, or the median of any ties."""
    thresholds = _CANDIDATE_THRESHOLDS[:, None]
    correct_counts = (scores[0] > thresholds).sum(axis=1) + (scores[1] <= thresholds).sum(axis=1)
    best = thresholds[correct_counts == correct_counts.max(), 0]
    return float(best[len(best) // 2])
