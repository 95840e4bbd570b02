"""Builds the views of a pool's texts and photos: n-gram features and pretrained embeddings."""

import importlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer

from mefa.v1 import fingerprints_pb2 as pb
from mefa_server.data.encoding import join_text_columns
from mefa_server.data.table import format_values
from mefa_server.encoders.settings import DEFAULT_ENCODERS, NO_ENCODER, EncoderSettings
from mefa_server.errors import PreconditionError
from mefa_server.jobs.execution import JobContext
from mefa_server.models import families
from mefa_server.models.pool import Pool
from mefa_server.pools.assembly import TrainingExamples
from mefa_server.stats.arrays import Floats, Ints

_MAX_CHARACTERS = 2_000  # Texts are truncated to this length, which bounds the cost of a long one.
_MAX_WEIGHTS = 600_000  # n-grams × outputs in one model, which bounds the time to fit it
_MIN_N_GRAMS = 2_000
_VECTORISER_OPTIONS: dict[str, dict[str, Any]] = {
    "words": {},
    "characters": {"analyzer": "char_wb", "ngram_range": (3, 4), "min_df": 2},
}

_MAX_CAUSE_LENGTH = 150
_RECORDS_PER_STEP = 100  # Enough to fill batches, and few enough to show progress.
_MIN_STEPS = 4  # Lets a small pool still use several cores.

_FALLBACK_DESCRIPTIONS = {
    "text": "its words and characters alone",
    "photo": "small thumbnails alone",
}

# About the norm of an encoded table row, for which the families are configured.
EMBEDDING_NORM = 5
_DENSE_SCALE = 1 / EMBEDDING_NORM  # Scales a dense part to the norm of a TF-IDF row.
# This fraction of the mean deviation is added, so that a nearly constant dimension is not
# amplified.
_DEVIATION_SMOOTHING = 0.5


def compute_n_gram_features(kind: str, texts: Sequence[str], output_count: int) -> Any:
    """Return a sparse [record, n-gram] matrix whose rows have unit norm.

    `kind` is "words" or "characters". A larger `output_count` allows fewer n-grams.
    """
    max_features = max(_MAX_WEIGHTS // output_count, _MIN_N_GRAMS)
    vectoriser = TfidfVectorizer(
        sublinear_tf=True, max_features=max_features, dtype=np.float32, **_VECTORISER_OPTIONS[kind]
    )
    try:
        return vectoriser.fit_transform(text[:_MAX_CHARACTERS] for text in texts)
    except ValueError:  # No text contains an n-gram.
        return csr_matrix((len(texts), 1), dtype=np.float32)


class _ModelKind(NamedTuple):
    noun: str
    setting: str
    module: str  # A module in `encoders`, which needs mefa[pretrained].
    name: str


_MODEL_KINDS = {
    "text": _ModelKind("text encoder", "MEFA_TEXT_ENCODER", "pretrained", "TextEncoder"),
    "photo": _ModelKind("photo encoder", "MEFA_PHOTO_ENCODER", "pretrained", "PhotoEncoder"),
    "language": _ModelKind(
        "language model", "MEFA_LANGUAGE_MODEL", "language", "ReferenceLanguageModel"
    ),
}


def load_pretrained(kind: str, source: str) -> Any:
    """Load the model of `kind` ("text", "photo" or "language") from `source`.

    Raises:
        PreconditionError: The optional dependencies are missing, or the model cannot be loaded. The
            message says what to install or configure.
    """
    noun, setting, module_name, name = _MODEL_KINDS[kind]
    try:
        module = importlib.import_module(f"mefa_server.encoders.{module_name}")
    except ModuleNotFoundError:
        raise PreconditionError(
            f"A pretrained {noun} needs `pip install 'mefa[pretrained]'` on the server."
        ) from None
    try:
        return getattr(module, name)(source)
    except Exception as error:  # The hub client and transformers raise many types.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise PreconditionError(
            f"The {noun} {source!r} cannot be loaded ({cause}). Let the server reach the hub, or "
            "copy the model with its safetensors files to a directory on the server and set "
            f"{setting} to that."
        ) from None


def pin_revision(context: JobContext, revision: str) -> None:
    """Raise PreconditionError if the encoder's `revision` has changed since the job first ran."""
    message = "The encoder changed while this job was stopped. Start it again."
    context.pin_value("loading the encoder", revision, message)


def run_by_length[Shared](
    context: JobContext,
    stage: str,
    work: Callable[[Shared, Ints], Floats],
    shared: Shared,
    lengths: Sequence[int],
) -> Floats:
    """Run `work` on batches of records of similar length, and return a row for each record.

    `work` takes `shared` and a batch's indices. The rows are in the order of `lengths`.
    """
    order = np.argsort(lengths, kind="stable")[::-1]  # Slowest first.
    step_count = max(-(-len(order) // _RECORDS_PER_STEP), min(len(order), _MIN_STEPS))
    steps = np.array_split(order, step_count)
    parts = context.run(stage, work, shared, steps, max_local_workers=get_process_count(steps))
    return np.concatenate(parts)[order.argsort()]


def get_process_count(steps: Sized) -> int:
    """Return one process per step, or 1 on a GPU, where each would take its own memory."""
    return 1 if torch.cuda.is_available() else len(steps)


@dataclass(frozen=True)
class EmbeddingResult:
    """Embeddings and their encoder. If no encoder is available, only `note` can be set."""

    layers: Floats | None = None  # [record, early or last layer, dimension]
    encoder: pb.Encoder | None = None
    note: str = ""


def embed_cells(
    context: JobContext,
    settings: EncoderSettings,
    kind: str,
    cells: Sequence[Any],
    read: Callable[[Any], Any],
) -> EmbeddingResult:
    """Embed `cells` with the pretrained encoder for `kind`, which is "text" or "photo".

    `read` converts a cell to the encoder's input. If the encoder is disabled, or the default one
    cannot be loaded, the result has no embeddings.

    Raises:
        PreconditionError: An explicitly configured encoder cannot be loaded, or the encoder changed
            while the job was stopped.
    """
    source, encoder, note = getattr(settings, kind), None, ""
    try:
        encoder = (
            None
            if source == NO_ENCODER
            else load_pretrained(kind, source or DEFAULT_ENCODERS[kind])
        )
    except PreconditionError as error:
        if source:
            raise
        note = (
            f"{error} Until then, {kind} is modelled by {_FALLBACK_DESCRIPTIONS[kind]}, "
            "which catches less."
        )
    revision = encoder.revision if encoder else ""
    pin_revision(context, revision)
    if encoder is None:
        return EmbeddingResult(note=note)
    # The cells of photos all have the same length.
    shared, lengths = (encoder, read, cells), list(map(len, cells))
    layers = run_by_length(context, f"embedding {kind}s", _embed_rows, shared, lengths)
    return EmbeddingResult(layers, pb.Encoder(kind=kind, name=encoder.name, revision=revision))


def _embed_rows(shared: tuple[Any, Callable[[Any], Any], Sequence[Any]], rows: Ints) -> Floats:
    encoder, read, cells = shared
    return np.asarray(encoder.embed([read(cells[row]) for row in rows.tolist()]))


@dataclass(frozen=True)
class PoolViews:
    """A pool with its views, the encoders that produced them, and the families to train."""

    pool: Pool
    encoders: list[pb.Encoder]
    notes: list[str]
    families: list[str]


def build_views(
    context: JobContext,
    examples: TrainingExamples,
    known: Mapping[str, families.LazyTrainer],
    requested: Sequence[str] = (),
) -> PoolViews:
    """Build the views for the families in `requested`, or else for all suitable ones in `known`.

    Each view also includes the table's other columns.

    Raises:
        PreconditionError: A requested family needs a view that cannot be built.
    """
    pool, encoding = examples.create_pool(), examples.encoding
    required_views = {
        each.view for name, each in known.items() if name in requested or not requested
    }
    texts = _get_texts(examples)
    embedded = embed_examples(context, examples) if required_views & families.EMBEDDED_VIEWS else []
    layers = [each.layers for each in embedded if each.layers is not None]
    tabular, views = [pool.x] if encoding.is_tabular else [], dict[str, Any]()
    if layers:
        for index, view in enumerate((families.EARLY, families.EMBEDDING)):
            views[view] = np.hstack(
                [*(_scale_embeddings(each[:, index]) for each in layers), *tabular]
            )
    if texts:
        words = compute_n_gram_features(families.WORDS, texts, pool.output_count)
        views[families.WORDS] = _append_dense(words, tabular)
        if families.CHARACTERS in required_views:
            views[families.CHARACTERS] = _append_dense(
                compute_n_gram_features(families.CHARACTERS, texts, pool.output_count), tabular
            )
        if layers:
            views[families.EMBEDDING_AND_WORDS] = _append_dense(words, [views[families.EMBEDDING]])
    pool = replace(pool, views={name: x for name, x in views.items() if name in required_views})
    notes = [each.note for each in embedded if each.note]
    encoders = [each.encoder for each in embedded if each.encoder]
    return PoolViews(
        pool, encoders, notes, _select_families(examples, pool, known, requested, notes)
    )


def embed_examples(context: JobContext, examples: TrainingExamples) -> list[EmbeddingResult]:
    """Embed the text columns, joined into one, and each photo column."""
    settings, texts = examples.encoders, _get_texts(examples)
    embedded = [embed_cells(context, settings, "text", texts, str)] if texts else []
    for column in map(examples.features.column, examples.encoding.get_column_names("photo")):
        # A record that was deleted before its photo was added is never sent, so any photo can fill
        # its cell.
        cells = column.fill_null(column.drop_null()[0]).to_pylist()
        embedded.append(embed_cells(context, settings, "photo", cells, examples.read_photo))
    return embedded


def _get_texts(examples: TrainingExamples) -> list[str]:
    names = examples.encoding.get_column_names("text")
    return join_text_columns(examples.features, names) if names else []


def _select_families(
    examples: TrainingExamples,
    pool: Pool,
    known: Mapping[str, families.LazyTrainer],
    requested: Sequence[str],
    notes: list[str],
) -> list[str]:
    names = families.select_families(known, requested, bool(pool.image_shape), pool.views)
    if missing := [name for name in requested if name not in names]:
        raise PreconditionError(
            f"The families {format_values(missing)} need free text, photos or a pretrained "
            "encoder, which "
            f"this fingerprint lacks. {' '.join(notes)}".rstrip()
        )
    if requested or examples.encoding.is_tabular or not pool.views:
        return names
    # On hashed words or raw pixels, the families for tables resemble no suspect.
    return [name for name in names if known[name].view or known[name].needs_images]


def _scale_embeddings(embeddings: Floats) -> Floats:
    centred = embeddings - embeddings.mean(axis=0)
    deviation = centred.std(axis=0)
    centred /= deviation + (_DEVIATION_SMOOTHING * deviation.mean() or 1)
    return np.asarray(
        centred * EMBEDDING_NORM / (np.sqrt(np.square(centred).sum(axis=1).mean()) or 1)
    )


def _append_dense(sparse: Any, dense: list[Floats]) -> Any:
    return scipy.sparse.hstack([sparse, *(part * _DENSE_SCALE for part in dense)], format="csr")
