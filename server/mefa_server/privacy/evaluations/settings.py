"""Validates an evaluation's settings, and draws the study that they describe."""

import hmac
import math
from dataclasses import dataclass

import numpy as np

from mefa.v1.datasets_pb2 import Dataset, Schema
from mefa.v1.evaluation_pb2 import EvaluationSettings, PlanEvaluationResponse
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server import limits
from mefa_server.data.table import NO_LABEL, format_values
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.schemas import (
    get_image_shape,
    get_photo_column_names,
    require_classification,
)
from mefa_server.errors import LimitError, require_valid_input
from mefa_server.models.families import select_families
from mefa_server.privacy.design import (
    ATTACKS,
    DEFAULT_NETWORK,
    NETWORKS,
    STUDY_SPLIT_COUNT,
    ModelAssignment,
    StudyDesign,
    StudySettings,
    draw_design,
)
from mefa_server.stats.arrays import Ints
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store
from mefa_server.tasks import create_labelled_task, create_task
from mefa_server.tasks.label_space import LabelSpace

DEFAULT_DELTA = 1e-5  # that of Rahman et al. (2018)
_POSITIVE_FIELDS = ("noise", "epochs", "non_private_epochs", "batch_size", "clip", "learning_rate")
_TRAINING_FIELDS = (*_POSITIVE_FIELDS, "hidden", "epoch_limits", "public_dataset_id")
_MIN_VALUE, _MAX_VALUE = 1e-9, 1e9  # wider than any real setting, and far from overflow
# More shadow models or records sharpen a study, and slow it.
_DEFAULTS = EvaluationSettings(
    delta=DEFAULT_DELTA, shadow_models=8, max_records=70_000, max_accuracy_loss=0.02
)
# Each ε also has at most one extra half model, the target, the canary model, a placebo and three
# folds.
_MAX_OTHER_MODELS = 7

MIN_STUDY_RECORDS = limits.MIN_RECORDS // 2  # controls and unlabelled records are not in a study


def to_study_settings(settings: EvaluationSettings) -> StudySettings:
    """Convert validated protobuf `settings` to the dataclass that the privacy package uses."""
    return StudySettings(
        epsilons=tuple(settings.epsilons),
        delta=settings.delta,
        model=settings.model,
        shadow_models=settings.shadow_models,
        attacks=tuple(settings.attacks),
        hidden=tuple(settings.hidden) or None,
        epoch_limits=tuple(settings.epoch_limits),
        **{name: getattr(settings, name) or None for name in _POSITIVE_FIELDS},
    )


def resolve_evaluation_settings(
    store: Store, tenant: str, requested: EvaluationSettings, *, client_trains: bool
) -> tuple[EvaluationSettings, Dataset]:
    """Validate `requested`, and return it with defaults and ascending ε, with its dataset.

    Raises:
        InvalidInputError: A setting is invalid, or does not suit the dataset or the model.
        LimitError: The study would exceed the server's size limits.
    """
    dataset = store.get(tenant, Dataset, requested.dataset_id)
    require_valid_input(
        dataset.schema.label.name,
        "The dataset has no label. Seal it again with one: its records keep their roles.",
    )
    settings = EvaluationSettings(model="" if client_trains else DEFAULT_NETWORK)
    settings.MergeFrom(_DEFAULTS)
    settings.MergeFrom(requested)
    settings.attacks[:] = dict.fromkeys(requested.attacks or ATTACKS)
    _check_study(settings)
    _check_model(settings, dataset, client_trains)
    models = (2 * settings.shadow_models + _MAX_OTHER_MODELS) * (len(settings.epsilons) + 1)
    check_study_size(models, min(dataset.members, settings.max_records) // 2, dataset.schema)
    if settings.fingerprint_id:
        fingerprint = store.get(tenant, Fingerprint, settings.fingerprint_id)
        require_valid_input(
            fingerprint.dataset_id == dataset.id,
            "`fingerprint` must belong to the evaluated dataset, not another dataset.",
        )
        require_classification(fingerprint.schema, "Auditing thieves")
        require_valid_input(
            not get_photo_column_names(fingerprint.schema),
            "Auditing thieves is for tables and arrays.",
        )
    if settings.public_dataset_id:
        public = store.get(tenant, Dataset, settings.public_dataset_id)
        require_valid_input(public.schema.classes, "The public dataset needs a label of classes.")
        require_valid_input(
            public.id != dataset.id
            and get_image_shape(public.schema) == get_image_shape(dataset.schema),
            "The public dataset must be another one, with images of the same shape.",
        )
    ascending = np.argsort(settings.epsilons)
    for values in (settings.epsilons, settings.epoch_limits):
        values[:] = [values[index] for index in ascending.tolist() if values]
    return settings, dataset


def check_delta(delta: float) -> None:
    """Raise `InvalidInputError` unless `delta` is in (0, 1)."""
    require_valid_input(
        0 < delta < 1, f"`delta` must be in (0, 1), got {delta:g}. A common value is 1e-5."
    )


def check_study_size(models: int, record_count: int, schema: Schema) -> None:
    """Raise `LimitError` if `models` models of `record_count` predictions exceed the limits."""
    values = models * record_count * create_task(schema).width
    if models > limits.MAX_STUDY_MODELS or values > limits.MAX_STUDY_PROBABILITIES:
        raise LimitError(
            f"The study needs up to {models:,} models and {values:,} probabilities; the limits are "
            f"{limits.MAX_STUDY_MODELS:,} and {limits.MAX_STUDY_PROBABILITIES:,}. Lower "
            "shadow_models or max_records, or give fewer epsilons."
        )


def _check_study(settings: EvaluationSettings) -> None:
    epsilons = list(settings.epsilons)
    require_valid_input(
        all(0 < epsilon < math.inf for epsilon in epsilons) and len(set(epsilons)) == len(epsilons),
        f"`epsilons` must be positive, finite and distinct, got {epsilons}. A non-private model "
        "is always added.",
    )
    check_delta(settings.delta)
    require_valid_input(settings.shadow_models, "`shadow_models` must be at least 1, got 0.")
    require_valid_input(
        0 <= settings.max_accuracy_loss < 1,
        "`max_accuracy_loss` must be a fraction in [0, 1), got "
        f"{settings.max_accuracy_loss:g}. For 2%, give 0.02.",
    )
    require_valid_input(
        set(settings.attacks) <= set(ATTACKS),
        f"`attacks` must be among {format_values(ATTACKS)}, got {format_values(settings.attacks)}.",
    )
    for name in _POSITIVE_FIELDS:
        require_valid_input(
            not settings.HasField(name) or _MIN_VALUE < getattr(settings, name) < _MAX_VALUE,  # type: ignore[arg-type]
            f"`{name}` must be a finite number above 0, got {getattr(settings, name):g}.",
        )
    require_valid_input(
        not (settings.noise and settings.epochs),
        "Give `noise`, to train until ε is used up, or `epochs`, to calibrate the noise; not both.",
    )


def _check_model(settings: EvaluationSettings, dataset: Dataset, client_trains: bool) -> None:
    model, set_fields = settings.model, {field.name for field, _ in settings.ListFields()}
    require_valid_input(
        client_trains or not get_photo_column_names(dataset.schema) or model == "pretrained",
        "Photos need model='pretrained', or your own `train`.",
    )
    if client_trains or model not in NETWORKS:
        families = select_families(create_task(dataset.schema).families, (), has_images=True)
        known = [*NETWORKS, *families]
        require_valid_input(
            not model if client_trains else model in families,
            f"`model` is one of {format_values(known, len(known))}, and not for use with `train`.",
        )
        unused = sorted(set_fields & set(_TRAINING_FIELDS))
        require_valid_input(
            not unused,
            f"{format_values(unused)} would have no effect on this model. Leave them out.",
        )
        require_valid_input(
            client_trains or not settings.epsilons,
            f"{model!r} cannot be trained privately. Give no epsilons, or one of "
            f"{format_values(list(NETWORKS))}.",
        )
        return
    network = NETWORKS[model]
    if network.needs_images:
        require_valid_input(
            get_image_shape(dataset.schema),
            f"{model!r} needs images: arrays of 8×8 pixels or more.",
        )
    require_valid_input(
        bool(settings.public_dataset_id) == network.public,
        "'paper_cifar10' needs public images to pre-train on, and no other model takes them.",
    )
    require_valid_input(
        all(0 < width <= limits.MAX_LAYER_WIDTH for width in settings.hidden)
        and len(settings.hidden) <= (limits.MAX_LAYERS if network.hidden else 0),
        f"`hidden` must have at most {limits.MAX_LAYERS} widths from 1 to "
        f"{limits.MAX_LAYER_WIDTH:,}, and none for 'logistic'.",
    )
    if settings.epoch_limits:
        require_valid_input(
            (settings.noise or (network.preset and not settings.epochs))
            and len(settings.epoch_limits) == len(settings.epsilons)
            and all(0 < limit < _MAX_VALUE for limit in settings.epoch_limits),
            "`epoch_limits` needs a fixed `noise`, and one number above 0 for each ε.",
        )


@dataclass(frozen=True)
class StudyRecords:
    table_rows: Ints
    release_rows: Ints
    label_space: LabelSpace
    design: StudyDesign


def draw_study(
    store: FileStore, dataset: Dataset, settings: EvaluationSettings, key: str
) -> StudyRecords:
    """Draw a study from the labelled members of `dataset`.

    The result is determined by `settings.seed` if that is set, and otherwise by `key`.
    """
    files, schema = DatasetFiles(store, dataset.id), dataset.schema
    rows = files.load_rows(dataset)
    derived_seed = int.from_bytes(hmac.digest(rows.secret, f"study{key}".encode(), "sha256"))
    rng = np.random.default_rng(settings.seed if settings.HasField("seed") else derived_seed)
    members = np.flatnonzero(rows.is_released)
    chosen = rng.permutation(np.flatnonzero(rows.labels[members] != NO_LABEL))
    chosen = chosen[
        : min(len(chosen), settings.max_records) // STUDY_SPLIT_COUNT * STUDY_SPLIT_COUNT
    ]
    require_valid_input(
        len(chosen) >= MIN_STUDY_RECORDS,
        f"A study needs at least {MIN_STUDY_RECORDS} labelled members, got {len(chosen)}.",
    )
    column = files.read_columns([schema.label.name])[0].take(members[chosen])
    task = create_labelled_task(schema)
    labels = task.encode_labels(column)
    label_space = task.create_label_space(labels)
    design = draw_design(labels, label_space, to_study_settings(settings), rng)
    return StudyRecords(members[chosen], chosen, label_space, design)


def to_split_message(assignment: ModelAssignment, rows: Ints) -> PlanEvaluationResponse:
    """Convert `assignment` to a message in which `rows` gives the client's row of each record."""
    order = np.random.default_rng(assignment.seed).permutation(len(assignment.trained))
    labels = "train_values" if assignment.labels.dtype.kind == "f" else "train_classes"
    return PlanEvaluationResponse(
        epsilons=assignment.epsilons,
        train_rows=rows[assignment.trained[order]].tolist(),
        query_rows=rows[assignment.scored].tolist(),
        **{labels: assignment.labels[order].tolist()},
    )
