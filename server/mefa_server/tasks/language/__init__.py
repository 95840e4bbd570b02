"""The task of a suspect that scores or continues text: its queries and its predictions."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mefa.v1.authentication_pb2 import AnswerForm, Audit
from mefa.v1.datasets_pb2 import Schema
from mefa.v1.fingerprints_pb2 import Mask
from mefa.v1.predictions_pb2 import Continuations, Predictions, TokenScores
from mefa_server.data.record_kinds import Turn, read_turns
from mefa_server.data.table import decode_dictionary
from mefa_server.errors import InvalidInputError, LimitError, require_valid_input
from mefa_server.formats import archive
from mefa_server.formats.fingerprints import WORDS_FILE, FingerprintArrays
from mefa_server.models.inference import OnnxModel
from mefa_server.stats.arrays import Floats, Ints, Labels
from mefa_server.stats.looks import SequentialTest
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.tasks.base import QueryLookup, Task, check_count
from mefa_server.tasks.language.scoring import LanguageAnswers, LanguageScorer
from mefa_server.tasks.language.text import (
    FIRST_WORD_HASH,
    MAX_CANDIDATE_PASSAGES,
    MAX_WORDS,
    TokenAlignmentError,
    extract_passages,
    map_tokens_to_words,
    reduce_continuation,
    select_passages,
    sum_by_word,
)
from mefa_server.tasks.scoring import ScoredTest

MESSAGES_COLUMN, TEXT_COLUMN, PREFIX_COLUMN = (
    "messages",
    "text",
    "prefix",
)  # The column names of a query.
# Limits on the context before a text. Its end matters most, and the rest need not be disclosed.
_MAX_TURNS, _MAX_TURN_CHARACTERS = 4, 2_000

_LOG_PROBABILITY_TOLERANCE = 1e-3  # Rounding can put a certain token's log-probability above 0.

_MAX_ANSWER_TOKENS = 20_000  # More than the number of bytes in the longest query.

# The largest mean difference in word log-probability between two answers of one model.
# Half-precision arithmetic causes less, and an epoch of fine-tuning causes more.
_MAX_MEAN_DIFFERENCE = 0.05


class Excerpt(NamedTuple):
    """A passage of a text, and the conversation turns that precede it."""

    turns: list[Turn]
    text: str

    @property
    def messages(self) -> str:
        return json.dumps(self.turns, ensure_ascii=False)


def list_candidate_excerpts(columns: Sequence[pa.ChunkedArray]) -> list[list[Excerpt]]:
    """Return each record's candidate excerpts. All `columns` but the last hold the prompt."""
    cells = (
        decode_dictionary(each).cast(pa.large_string()).fill_null("").to_pylist()
        for each in columns
    )
    return [_build_candidates(prompt, text) for *prompt, text in zip(*cells, strict=True)]


def choose_excerpts(columns: Sequence[pa.ChunkedArray], ages: Ints) -> list[Excerpt]:
    """Choose one excerpt for each record. `ages` gives the age rank of each record's cohort."""
    candidates = list_candidate_excerpts(columns)
    chosen = select_passages([[each.text for each in record] for record in candidates], ages)
    return [record[index] for record, index in zip(candidates, chosen.tolist(), strict=True)]


def _build_candidates(prompt: list[str], text: str) -> list[Excerpt]:
    """Return the candidate excerpts of one record.

    A reply is queried from its start, since a model learns it only after its prompt.
    """
    turns = _parse_prompt_turns(prompt)
    conversation = read_turns(text)
    if not (turns or conversation):
        return [Excerpt([], each) for each in extract_passages(text)]
    first, turns = len(turns), turns + (conversation or [{"role": "assistant", "content": text}])
    replies = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant"]
    replies = [n for n in replies if turns[n]["content"]][:MAX_CANDIDATE_PASSAGES] or [
        len(turns) - 1
    ]
    return [
        Excerpt(_truncate_turns(turns[:n]), extract_passages(turns[n]["content"])[0])
        for n in replies
    ]


def _parse_prompt_turns(cells: list[str]) -> list[Turn]:
    conversations = list(map(read_turns, cells))
    text = "\n".join(c for c, turns in zip(cells, conversations, strict=True) if c and not turns)
    parsed_turns = [turn for turns in conversations for turn in turns or ()]
    return parsed_turns + [{"role": "user", "content": text}] * bool(text)


def _truncate_turns(turns: list[Turn]) -> list[Turn]:
    return [
        turn | {"content": turn["content"][-_MAX_TURN_CHARACTERS:]} for turn in turns[-_MAX_TURNS:]
    ]


def decode_token_scores(ids: Ints, scores: TokenScores, texts: Sequence[str]) -> Floats:
    """Validate `scores` against `texts`, and return log-probabilities as [query, word]."""
    vectors = np.empty((len(ids), MAX_WORDS), np.float32)
    for vector, query, text, (tokens, values) in zip(
        vectors, ids, texts, _split_token_scores(ids, scores), strict=True
    ):
        try:
            words = map_tokens_to_words(text, tokens)
        except TokenAlignmentError as error:
            raise InvalidInputError(
                f"The tokens for query {query} do not spell its text: {error}. Send every token "
                "of the text itself, with none cut off and none generated after it."
            ) from None
        _check_log_probabilities(
            query, [tokens[n] for n in np.flatnonzero(words > 0)], values[words > 0]
        )
        vector[:] = sum_by_word(words, values)
    return vectors


def decode_continuations(
    ids: Ints, continuations: Continuations, texts: Sequence[str], prefixes: Sequence[str]
) -> Floats:
    """Validate generated `continuations` of `prefixes`, and reduce each to a vector."""
    check_count(len(continuations.texts), len(ids), "continuations")
    candidate_scores = (
        continuations.candidates
        if continuations.candidates.counts
        else TokenScores(counts=[0] * len(ids))
    )
    vectors = np.empty((len(ids), MAX_WORDS), np.float32)
    for row, (tokens, values) in enumerate(_split_token_scores(ids, candidate_scores)):
        _check_log_probabilities(ids[row], tokens, values)
        candidates = list(zip(tokens, values.clip(max=0).tolist(), strict=True))
        remainder = texts[row].removeprefix(prefixes[row])
        vectors[row] = reduce_continuation(
            prefixes[row], remainder, continuations.texts[row], candidates
        )
    return vectors


def _split_token_scores(ids: Ints, scores: TokenScores) -> Iterator[tuple[list[str], Floats]]:
    check_count(len(scores.counts), len(ids), "counts")
    check_count(len(scores.tokens), sum(scores.counts), "tokens")
    check_count(len(scores.log_probabilities), len(scores.tokens), "log-probabilities")
    if max(scores.counts, default=0) > _MAX_ANSWER_TOKENS:
        raise LimitError(
            f"An answer has over {_MAX_ANSWER_TOKENS:,} tokens. Send those of the text."
        )
    values = np.array(scores.log_probabilities)
    for start, end in pairwise(accumulate(scores.counts, initial=0)):
        yield scores.tokens[start:end], values[start:end]


def _check_log_probabilities(query: int, tokens: Sequence[str], values: Floats) -> None:
    for index in np.flatnonzero(~(values <= _LOG_PROBABILITY_TOLERANCE))[:1].tolist():
        prefix = f"In the answer to query {query}, the token {tokens[index]!r:.60} has"
        require_valid_input(
            not np.isnan(values[index]),
            f"{prefix} no log-probability. Only the first word may lack one.",
        )
        raise InvalidInputError(
            f"{prefix} {values[index]:g}, and a log-probability is at most 0. Send natural "
            "logarithms, and not probabilities, losses or logits."
        )


class LanguageTask(Task):
    """Language modelling, which has no label. Its references are tuned language models."""

    max_pool_size = 4_000  # Caps the cost of the reference models.
    training_module = "mefa_server.tasks.language.job"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.width = MAX_WORDS

    def _decode_vectors(
        self, ids: Ints, predictions: Predictions, get_queries: QueryLookup | None
    ) -> tuple[Floats, AnswerForm]:
        is_generated = predictions.HasField("continuations")
        require_valid_input(
            is_generated or predictions.HasField("token_scores"),
            "This fingerprint is for language models, so send token_scores or continuations.",
        )
        if len(ids) > self.max_pool_size:
            raise LimitError(
                f"The message answers too many queries: got {len(ids):,}, expected at most "
                f"{self.max_pool_size:,}. Send them in smaller batches."
            )
        assert get_queries
        queries = get_queries(ids)
        texts, prefixes = queries[TEXT_COLUMN].to_pylist(), queries[PREFIX_COLUMN].to_pylist()
        if is_generated:
            vectors = decode_continuations(ids, predictions.continuations, texts, prefixes)
        else:
            vectors = decode_token_scores(ids, predictions.token_scores, texts)
        # The first word is never scored, so its element is used to distinguish answers from
        # refusals.
        vectors[:, 0] = 0
        return vectors, AnswerForm(generated=is_generated)

    def are_consistent(self, repeated: Floats, ids: Ints, stored: Floats, form: AnswerForm) -> bool:
        if form.generated:
            return np.array_equal(
                repeated[:, FIRST_WORD_HASH], stored[ids, FIRST_WORD_HASH], equal_nan=True
            )
        differences = np.abs(repeated - stored[ids])
        has_same_gaps = np.array_equal(np.isnan(repeated), np.isnan(stored[ids]))
        return has_same_gaps and bool(
            np.nansum(differences) <= _MAX_MEAN_DIFFERENCE * np.isfinite(differences).sum()
        )

    @property
    def query_columns(self) -> list[str]:
        return [MESSAGES_COLUMN, TEXT_COLUMN, PREFIX_COLUMN]

    def verify_queries(
        self, queries: pa.Table, committed: Mapping[str, pa.ChunkedArray], masks: Sequence[Mask]
    ) -> bool:
        candidates = list_candidate_excerpts(
            [committed[column.name] for column in self.schema.features]
        )
        return all(
            (sent[MESSAGES_COLUMN], sent[TEXT_COLUMN])
            in [(excerpt.messages, excerpt.text) for excerpt in record]
            and sent[TEXT_COLUMN].startswith(sent[PREFIX_COLUMN])
            for sent, record in zip(queries.to_pylist(), candidates, strict=True)
        )

    def create_scorer(
        self,
        arrays: FingerprintArrays,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        read: Callable[[str], bytes],
    ) -> LanguageScorer:
        return LanguageScorer(archive.load(read(WORDS_FILE), WordStatistics))

    def create_answers(
        self, vectors: Floats, audit: Audit, test: SequentialTest[Any]
    ) -> LanguageAnswers:
        assert isinstance(test, ScoredTest)
        assert isinstance(test.scorer, LanguageScorer)
        statistics, is_generated = test.scorer.statistics, audit.answer_form.generated
        return LanguageAnswers(vectors, is_generated, statistics, test.order)
