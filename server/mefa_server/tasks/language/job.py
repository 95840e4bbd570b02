"""Fine-tunes the reference language models in a fingerprint's job, and scores every word."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.stats import mannwhitneyu

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.datasets_pb2 import BASIS_SEALED
from mefa_server import limits
from mefa_server.datasets.files import serialize_arrow
from mefa_server.encoders.settings import DEFAULT_ENCODERS, NO_ENCODER, EncoderSettings
from mefa_server.errors import PreconditionError
from mefa_server.formats import archive
from mefa_server.formats.cohorts import LINED_UP, NOT_IN_LINEUP, Cohort
from mefa_server.formats.fingerprints import (
    FEATURES_FILE,
    WORDS_FILE,
    PoolMetadata,
    compute_word_digests,
)
from mefa_server.jobs.execution import JobContext
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.pools.views import get_process_count, load_pretrained, pin_revision, run_by_length
from mefa_server.stats.arrays import Bools, Floats, Ints, draw_halves, draw_seed
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.tasks.base import Task, TrainingResult
from mefa_server.tasks.controls_check import CONTROLS_CHECK_ALPHA, create_controls_error
from mefa_server.tasks.language import (
    MESSAGES_COLUMN,
    PREFIX_COLUMN,
    TEXT_COLUMN,
    Excerpt,
    choose_excerpts,
)
from mefa_server.tasks.language.scoring import (
    are_confident,
    choose_language_probes,
    compute_passage_exposure,
    select_easiest_words,
    select_informative_words,
)
from mefa_server.tasks.language.text import (
    BASE,
    LEFT_OUT,
    MAX_WORDS,
    find_near_duplicates,
    map_tokens_to_words,
    split_words,
    sum_by_word,
)
from mefa_server.tasks.scoring import MIN_PROBES

_MIN_WORDS = 4
_MIN_RECORDS = 40  # Enough for a first look and its probes.
_MIN_PREFIX_WORDS = 2  # The number of words that must precede the queried word.
_MIN_REPORTED_FRACTION = 0.05  # A fraction of the pool.


@dataclass(frozen=True)
class _ScoringInputs:
    model: Any
    tuned_layer_weights: list[Floats]
    is_in_first_half: Bools
    words: list[Ints]  # For each record, the word index of each scored token.


def score_words(
    context: JobContext, settings: EncoderSettings, excerpts: Sequence[Excerpt]
) -> tuple[Floats, pb.Encoder]:
    """Fine-tune the reference language model on each half of `excerpts`, and score their words.

    Returns:
        An array like `WordStatistics.values`, with NaN for the base model, and the identity of the
            model that was fine-tuned.
    """
    if settings.language == NO_ENCODER:
        raise PreconditionError("This server has no reference model. Set MEFA_LANGUAGE_MODEL.")
    model = load_pretrained("language", settings.language or DEFAULT_ENCODERS["language"])
    pin_revision(context, model.revision)
    contexts = ["".join(f"{turn['content']}\n" for turn in each.turns) for each in excerpts]
    tokens = model.load_texts(contexts, [each.text for each in excerpts])
    words = [
        _drop_truncated_words(map_tokens_to_words(excerpt.text, each.pieces), each.scored_count)
        for excerpt, each in zip(excerpts, tokens, strict=True)
    ]
    halves = draw_halves(len(excerpts), 1, context.rng)
    tasks = [(np.flatnonzero(half), draw_seed(context.rng)) for half in halves]
    tuned_layer_weights = context.run(
        "tuning the references",
        _fine_tune,
        model,
        tasks,
        max_local_workers=get_process_count(tasks),
    )
    scoring = _ScoringInputs(model, tuned_layer_weights, halves[0], words)
    lengths = [len(t.ids) for t in tokens]
    values = run_by_length(context, "scoring the texts", _score_rows, scoring, lengths)
    return values, pb.Encoder(kind="language", name=model.name, revision=model.revision)


def _drop_truncated_words(words: Ints, scored: int) -> Ints:
    """Return the word index of each scored token, or -1 if its word was not scored in full."""
    return np.where(words < words[scored:].min(initial=MAX_WORDS), words, -1)[:scored]


def _fine_tune(model: Any, task: tuple[Ints, int]) -> Floats:
    return np.asarray(model.tune_layers(*task))


def _score_rows(scoring: _ScoringInputs, rows: Ints) -> Floats:
    values = np.full((len(rows), BASE + 1, MAX_WORDS), np.nan, np.float32)
    scored = scoring.model.score_texts(rows, scoring.tuned_layer_weights)
    for row_values, row, (untuned, *tuned) in zip(values, rows, scored, strict=True):
        left_out, tuned_on = tuned[::-1] if scoring.is_in_first_half[row] else tuned
        row_values[:BASE] = [
            sum_by_word(scoring.words[row], v) for v in (untuned, left_out, tuned_on)
        ]
    return values


def train_references(
    task: Task, context: JobContext, fingerprint_pool: FingerprintPool, families: Sequence[str]
) -> TrainingResult:
    """Implement `Task.train_references`, and replace the stored features with the queries."""
    metadata = fingerprint_pool.pool_metadata
    ages = _get_cohort_ages(context, fingerprint_pool.pool_metadata)
    passages = choose_excerpts(fingerprint_pool.features.columns, ages)
    words = [split_words(each.text) for each in passages]
    is_scored = _find_distinct_passages(metadata, ages, passages, words)
    # A record that was deleted before its text was added keeps its position, like any missing
    # record.
    is_kept = is_scored | (
        metadata.is_missing & np.asarray(fingerprint_pool.features[-1].is_null())
    )
    _check_record_count(metadata, is_scored)
    values = np.full((len(passages), BASE + 1, MAX_WORDS), np.nan, np.float32)
    scored = [passages[n] for n in np.flatnonzero(is_scored)]
    values[is_scored], reference = score_words(context, fingerprint_pool.encoders, scored)
    _check_supplied_controls(fingerprint_pool, values, is_scored)

    is_queryable = _find_queryable_words(words) & np.isfinite(values[:, LEFT_OUT])
    queried_words = select_informative_words(values, is_queryable)
    easiest, probabilities = select_easiest_words(values, is_queryable)
    probe_records = choose_language_probes(
        np.where(is_scored & (metadata.lineup_status != NOT_IN_LINEUP), probabilities, -1)
    )
    queried_words[probe_records] = easiest[probe_records]
    statistics = WordStatistics(values, queried_words)
    context.save_file(WORDS_FILE, archive.dump(statistics))
    context.save_file(
        FEATURES_FILE, serialize_arrow(_build_query_table(passages, words, queried_words))
    )
    return TrainingResult(
        exposure=compute_passage_exposure(values),
        probes=probe_records,
        is_queryable=is_kept,
        word_digests=compute_word_digests(statistics),
        encoders=[reference],
        notes=_build_notes(
            is_kept, are_confident(statistics.get_queried_word_values(probe_records))
        ),
    )


def _get_cohort_ages(context: JobContext, metadata: PoolMetadata) -> Ints:
    """Return each record's cohort index among the tenant's cohorts, the oldest first."""
    with context.store.read(context.tenant) as catalogue:
        cohort_ids = [cohort.id for cohort in catalogue.list_resources(Cohort)]
    return np.array([cohort_ids.index(each) for each in metadata.cohort_ids])[metadata.cohorts]


def _find_distinct_passages(
    metadata: PoolMetadata, ages: Ints, passages: Sequence[Excerpt], words: Sequence[list[str]]
) -> Bools:
    """Return a mask of the passages that have enough words and are not near duplicates.

    Near duplicates count once, since supplied controls may have been split off with theirs.
    """
    is_kept = np.array([len(each) >= _MIN_WORDS for each in words])
    rows = np.flatnonzero(is_kept)
    # Of several near duplicates, keep the one that is in the line-up.
    rows = rows[np.argsort(metadata.lineup_status[rows] == NOT_IN_LINEUP, kind="stable")]
    is_kept[rows] = ~find_near_duplicates([passages[row].text for row in rows.tolist()], ages[rows])
    return is_kept


def _check_record_count(metadata: PoolMetadata, is_scored: Bools) -> None:
    """Raise PreconditionError if too few records or controls can be queried.

    Without controls, an audit of a language model could never find evidence.
    """
    is_lined_up = metadata.lineup_status == LINED_UP
    if not (metadata.is_control & is_lined_up).any():
        raise PreconditionError(
            "A language model can be audited only against controls. Seal the texts before you "
            "share them, or register them with a random holdout as `controls`."
        )
    is_queried = is_lined_up & is_scored & ~metadata.is_missing
    if (
        is_queried.sum() < _MIN_RECORDS
        or metadata.is_control[is_queried].sum() < limits.MIN_CONTROLS
    ):
        raise PreconditionError(
            f"Too few of these texts have {_MIN_WORDS} words or more and differ from the rest. "
            "Check that the last of `columns` holds the text, or seal more."
        )


def _check_supplied_controls(
    fingerprint_pool: FingerprintPool, values: Floats, is_scored: Bools
) -> None:
    """Refuse supplied controls whose length or fluency differs from the members'.

    Corpora are often filtered by length or perplexity, possibly for only one of the roles.
    """
    metadata, losses = fingerprint_pool.pool_metadata, values[:, LEFT_OUT]
    lengths = np.isfinite(losses).sum(axis=1)
    measures = {"length": lengths, "fluency": np.nansum(losses, axis=1) / lengths.clip(min=1)}
    for index, cohort in enumerate(fingerprint_pool.cohorts):
        is_in_cohort = is_scored & (metadata.cohorts == index)
        sides = is_in_cohort & metadata.is_control, is_in_cohort & ~metadata.is_control
        if cohort.basis == BASIS_SEALED or not all(side.any() for side in sides):
            continue
        for name, measure in measures.items():
            if (
                mannwhitneyu(*(measure[side] for side in sides)).pvalue * len(measures)
                <= CONTROLS_CHECK_ALPHA
            ):
                raise create_controls_error(
                    [f"Their texts differ from the members' in {name} (cleaning)."]
                )


def _find_queryable_words(words: Sequence[list[str]]) -> Bools:
    """Return a [record, word] mask of the words that can be recognised in generated text."""
    is_queryable = np.zeros((len(words), MAX_WORDS), bool)
    for row, each in zip(is_queryable, words, strict=True):
        row[: len(each)] = [word.lstrip(" ")[:1].isalnum() for word in each]
    is_queryable[:, :_MIN_PREFIX_WORDS] = False
    return is_queryable


def _build_query_table(
    passages: Sequence[Excerpt], words: Sequence[list[str]], queried_words: Ints
) -> pa.Table:
    prefixes = ["".join(each[:count]) for each, count in zip(words, queried_words, strict=True)]
    return pa.table(
        {
            MESSAGES_COLUMN: [each.messages for each in passages],
            TEXT_COLUMN: [each.text for each in passages],
            PREFIX_COLUMN: prefixes,
        }
    )


def _build_notes(is_kept: Bools, is_high_confidence_probe: Bools) -> list[str]:
    notes = []
    if (left_out := 1 - is_kept.mean()) > _MIN_REPORTED_FRACTION:
        notes.append(
            f"{left_out:.0%} of the texts are not queried: they have under {_MIN_WORDS} words, or "
            "are near copies of others."
        )
    if is_high_confidence_probe.sum() < MIN_PROBES:
        notes.append(
            "The references are sure of too few words to test a suspect that only generates, so "
            "a wrong set-up of one could go unnoticed. Check its answers yourself."
        )
    return notes
