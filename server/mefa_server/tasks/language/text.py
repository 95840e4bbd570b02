"""Splits text into words and passages, aligns tokens with words, and finds near duplicates.

Words are the units in which two tokenizers' log-probabilities are comparable. Templates and near
duplicates are found by the word sequences (shingles) that texts share. A later cohort can be
derived from an earlier cohort's release and copy only its members, so no text affects the result
for an older one. The choice of a record's passage does not depend on roles.
"""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from mefa_server.stats.arrays import Bools, Floats, Ints

# Stored statistics and answers depend on all of these.
MAX_WORDS = 64  # of a passage; more would convict sooner, but disclose more with each query
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han
_WORD = re.compile(rf"\s*+(?:[{_UNSPACED}]{{1,3}}|[^\s{_UNSPACED}]{{1,40}})")
_TERM = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_MIN_TOKEN_LOG_PROBABILITY = -30.0  # some servers give -9999 or minus infinity

# Tokenizers use these characters for spaces, line breaks and partial characters.
_IGNORED_CHARACTERS = re.compile(r"[\s\ufffd▁ĠĊ]")
_BYTES = re.compile(r"bytes:\s*(\\x[0-9a-f]{2})+.*|<0x[0-9A-F]{2}>")
# Byte-level tokenizers name a byte by itself if it is printable, and else by one past U+00FF.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_PLACEHOLDER_CODE_POINT = dict(
    enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)), 0x100)
)
_MAX_ALIGNMENT_ATTEMPTS = 32  # Bounds the time that a mismatching answer takes.
_EXCERPT_LENGTH = 30  # characters

# The model axis has the untuned reference, the reference tuned without and with the record, and the
# owner's base model.
UNTUNED, LEFT_OUT, TUNED_ON, BASE = range(4)

_SHINGLE_WORDS = 4  # words
# A shingle is template text if both this fraction and this number of texts contain it.
_TEMPLATE_SHARE, _MIN_TEMPLATE_TEXTS = 0.02, 10
_COPIED_SHARE = 0.5  # of a text's non-template shingles
# Without this minimum, a stock phrase would make every text that contains it a duplicate.
_MIN_SOURCE_SHINGLES = 6

MAX_CANDIDATE_PASSAGES = (
    5  # fine-tuning often cuts a document off, so a passage lies near its start
)
_MAX_DOCUMENT_CHARACTERS = 50 * MAX_WORDS * MAX_CANDIDATE_PASSAGES
_MIN_UNIQUE_FRACTION, _MIN_UNIQUE_SHINGLES = 0.5, 8  # A passage that meets both limits is accepted.

# These indices of an answer hold the number of consecutive correct words, the log-probability of
# the first true word's start, and a hash of the first generated word, which identifies the suspect.
MATCHED_WORD_COUNT, CANDIDATE_LOG_PROBABILITY, FIRST_WORD_HASH = 1, 2, 3
_MIN_CANDIDATE_LOG_PROBABILITY = -15.0
_MAX_CONTINUATION_CHARACTERS = 10_000
_HASH_RANGE = 2**24  # which float32 holds exactly


class TokenAlignmentError(ValueError):
    """Raised when tokens do not concatenate to the expected text."""


def split_words(text: str) -> list[str]:
    """Split `text` into words, each with its leading whitespace."""
    return _WORD.findall(text.rstrip())


def extract_terms(text: str) -> list[str]:
    """Return the words of `text` without case or punctuation, for comparing wordings."""
    return _TERM.findall(text.casefold())


def map_tokens_to_words(text: str, tokens: Sequence[str]) -> Ints:
    """Return the index of the word in which each token starts, or -1 for a token before `text`.

    Tokens are matched from the end, so the context before `text` need not be known.

    Raises:
        TokenAlignmentError: `tokens` do not end with `text`.
    """
    words = split_words(text)
    tokens = ["" if _BYTES.fullmatch(token) else token for token in tokens]
    try:
        return _align_tokens(words, tokens)
    except TokenAlignmentError:
        with suppress(TokenAlignmentError, UnicodeEncodeError):
            return _align_tokens(words, list(map(_decode_byte_names, tokens)))
        with suppress(TokenAlignmentError):
            return _align_tokens(
                list(map(_normalise_text, words)), list(map(_normalise_text, tokens))
            )
        raise


def _decode_byte_names(token: str) -> str:
    return (
        token.translate(_BYTE_BY_PLACEHOLDER_CODE_POINT).encode("latin-1").decode(errors="replace")
    )


def _normalise_text(text: str) -> str:
    """Apply the NFKD normalisation and case folding that some tokenizers apply."""
    return unicodedata.normalize("NFKD", _IGNORED_CHARACTERS.sub("", text)).casefold()


def _align_tokens(spaced_words: Sequence[str], tokens: Sequence[str]) -> Ints:
    """Match `tokens` with the text from its end, and return each token's word index or -1.

    A token boundary may split one character, which then appears in neither token. A token can
    therefore fit in several positions, and a mismatch backtracks to the latest such choice.
    """
    words = [_IGNORED_CHARACTERS.sub("", word) for word in spaced_words]
    letters, starts = "".join(words), np.full(len(tokens), -1)
    stripped = [_IGNORED_CHARACTERS.sub("", token) for token in tokens]
    choices, first_mismatch = [_Position(len(tokens) - 1, len(letters), 0, len(letters))], None
    for _ in range(_MAX_ALIGNMENT_ATTEMPTS):
        if (mismatch := _match_tokens(stripped, letters, starts, choices)) is None:
            ends = list(accumulate(map(len, words)))
            return np.where(starts < 0, -1, np.searchsorted(ends, starts, side="right"))
        first_mismatch = first_mismatch or mismatch
        if not choices:
            break
    assert first_mismatch
    index, end = first_mismatch
    raise TokenAlignmentError(_describe_mismatch(letters[:end], tokens[: index + 1]))


class _Position(NamedTuple):
    """A state of the alignment, from which matching can resume."""

    token_index: int  # of the next token to match
    end: int  # the number of letters that are not matched yet
    boundaries_since_match: int  # the number of token boundaries since the last match
    max_token_end: int  # excludes the positions that were tried for the next token


def _match_tokens(
    tokens: Sequence[str], letters: str, starts: Ints, choices: list[_Position]
) -> tuple[int, int] | None:
    """Resume from the last of `choices`, write the tokens' `starts`, and add untried choices.

    Returns:
        None on success, or else the token index and the letter count at the mismatch.
    """
    first_index, end, boundaries_since_match, max_token_end = choices.pop()
    starts[: first_index + 1] = -1
    for index in range(first_index, -1, -1):
        token, boundaries_since_match = tokens[index], boundaries_since_match + 1
        if token:
            token_ends = _find_token_ends(token, letters, end, boundaries_since_match)
            if not (token_ends := [stop for stop in token_ends if stop <= max_token_end]):
                return index, end
            if len(token_ends) > 1:
                choices.append(_Position(index, end, boundaries_since_match - 1, token_ends[1]))
            starts[index + 1 : index + boundaries_since_match] = min(
                token_ends[0], len(letters) - 1
            )
            end, boundaries_since_match = max(token_ends[0] - len(token), 0), 0
        starts[index] = min(end, len(letters) - 1)
        if not end:
            break
    return (
        (-1, end) if end > boundaries_since_match or any(map(str.isascii, letters[:end])) else None
    )


def _find_token_ends(token: str, letters: str, end: int, boundaries_since_match: int) -> list[int]:
    """Return where `token` can end: at `end`, or one split character earlier for each boundary."""
    stops = []
    for stop in range(end, max(end - boundaries_since_match, 0) - 1, -1):
        if letters.endswith(token, 0, stop) or token.endswith(letters[:stop]):
            stops.append(stop)
        if not stop or letters[stop - 1].isascii():
            break
    return stops


def _describe_mismatch(letters: str, tokens: Sequence[str]) -> str:
    found = repr("".join(tokens[-_EXCERPT_LENGTH:])[-_EXCERPT_LENGTH:]) if tokens else "nothing"
    return f"where the text has {letters[-_EXCERPT_LENGTH:]!r}, they have {found}"


def sum_by_word(words: Ints, log_probabilities: Floats) -> Floats:
    """Sum the tokens' `log_probabilities` by their word indices `words`.

    The result is NaN for the first word, which has no context, and for a word with no tokens.
    """
    is_used = words > 0
    values = log_probabilities[is_used].clip(_MIN_TOKEN_LOG_PROBABILITY, 0)
    sums = np.bincount(words[is_used], values, MAX_WORDS)
    has_tokens = np.bincount(words[is_used], minlength=MAX_WORDS) > 0
    return np.where(has_tokens, sums, np.nan).astype(np.float32)


def compute_shingles(text: str) -> set[int]:
    """Return the hashes of all sequences of `_SHINGLE_WORDS` consecutive terms in `text`."""
    words = extract_terms(text)
    starts = range(max(len(words) - _SHINGLE_WORDS + 1, 1))
    return {
        zlib.crc32(" ".join(words[start : start + _SHINGLE_WORDS]).encode()) for start in starts
    }


def remove_template_shingles(
    texts: Sequence[set[int]], ages: Ints
) -> Iterator[tuple[int, set[int]]]:
    """Yield each text's index and those of its shingles that few other texts have.

    Texts are visited in ascending order of `ages`, whose lowest value marks the oldest texts.
    """
    counts, seen = Counter[int](), 0
    for age in np.unique(ages):
        indices = np.flatnonzero(ages == age).tolist()
        counts.update(shingle for index in indices for shingle in texts[index])
        template_threshold = max(
            _TEMPLATE_SHARE * (seen := seen + len(indices)), _MIN_TEMPLATE_TEXTS
        )
        for index in indices:
            yield (
                index,
                {shingle for shingle in texts[index] if counts[shingle] < template_threshold},
            )


def find_near_duplicates(texts: Sequence[str], ages: Ints) -> Bools:
    """Return a mask of the texts that mostly repeat, or contain most of, an earlier text.

    Template text is ignored, and a text that consists only of it counts as a duplicate.
    """
    shingle_sets = list(map(compute_shingles, texts))
    first_index = dict[int, int]()
    sizes = dict[int, int]()
    is_copy = np.zeros(len(texts), bool)
    for index, unique in remove_template_shingles(shingle_sets, ages):
        # Use all its shingles, because a text that is copied often enough looks like a template.
        sources = Counter(
            first_index[shingle] for shingle in shingle_sets[index] if shingle in first_index
        )
        sizes[index] = len(unique)
        is_copy[index] = not unique or any(
            count >= _COPIED_SHARE * min(len(unique), max(sizes[source], _MIN_SOURCE_SHINGLES))
            for source, count in sources.items()
        )
        first_index |= {shingle: index for shingle in unique if shingle not in first_index}
    return is_copy


def extract_passages(text: str) -> list[str]:
    """Return the candidate passages from the start of `text`."""
    words = split_words(text[:_MAX_DOCUMENT_CHARACTERS])
    last = max(len(words) - MAX_WORDS, 0)
    starts = dict.fromkeys(min(n * MAX_WORDS, last) for n in range(MAX_CANDIDATE_PASSAGES))
    return ["".join(words[start : start + MAX_WORDS]).lstrip() for start in starts]


def select_passages(choices: Sequence[Sequence[str]], ages: Ints) -> Ints:
    """Return, for each record, the index of its best passage in `choices`.

    That is the first passage that is neither template text nor too short or, if there is none, the
    one that comes closest. `ages` is as for `remove_template_shingles`.
    """
    shingle_sets = [list(map(compute_shingles, each)) for each in choices]
    chosen = np.zeros(len(choices), np.int64)
    for index, unique in remove_template_shingles(
        [set[int]().union(*each) for each in shingle_sets], ages
    ):
        required = (
            max(_MIN_UNIQUE_FRACTION * len(each), _MIN_UNIQUE_SHINGLES)
            for each in shingle_sets[index]
        )
        scores = [
            min(len(each & unique) / n, 1)
            for each, n in zip(shingle_sets[index], required, strict=True)
        ]
        chosen[index] = np.argmax(scores)
    return chosen


def reduce_continuation(
    prefix: str, rest: str, written: str, candidates: Sequence[tuple[str, float]]
) -> Floats:
    """Return the answer vector for a generated continuation.

    Args:
        prefix: The text that the suspect was given.
        rest: The true text after `prefix`.
        written: The text that the suspect generated.
        candidates: The suspect's most probable first tokens with their log-probabilities, if any.
    """
    prefix_terms = extract_terms(prefix)
    generated = extract_terms(written[:_MAX_CONTINUATION_CHARACTERS])
    # Some suspects repeat the prefix.
    if prefix_terms and generated[: len(prefix_terms)] == prefix_terms:
        generated, candidates = generated[len(prefix_terms) :], []
    pairs = zip(generated, extract_terms(rest), strict=False)
    answer = np.full(MAX_WORDS, np.nan, np.float32)
    answer[MATCHED_WORD_COUNT] = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    answer[FIRST_WORD_HASH] = zlib.crc32("".join(generated[:1]).encode()) % _HASH_RANGE
    if candidates:
        answer[CANDIDATE_LOG_PROBABILITY] = max(
            _score_true_token(rest.lstrip(), candidates), _MIN_CANDIDATE_LOG_PROBABILITY
        )
    return answer


def _score_true_token(rest: str, candidates: Sequence[tuple[str, float]]) -> float:
    """Return the log-probability of the true token.

    A token that is not in `candidates` gets a value below all of theirs.
    """
    matches = [value for token, value in candidates if (t := token.strip()) and rest.startswith(t)]
    return max(matches, default=min(value for _, value in candidates) - 1)
