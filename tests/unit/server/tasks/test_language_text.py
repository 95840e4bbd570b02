"""Alignment of tokens with words, passage extraction and near-duplicate detection."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mefa_server.tasks.language.text import (
    CANDIDATE_LOG_PROBABILITY,
    MATCHED_WORD_COUNT,
    MAX_WORDS,
    TokenAlignmentError,
    extract_passages,
    find_near_duplicates,
    map_tokens_to_words,
    reduce_continuation,
    split_words,
    sum_by_word,
)
from tests.support import language
from tests.support.language import make_sentences

TEXTS = st.text("ab .\n中文é😀", min_size=1, max_size=60).filter(str.strip).map(str.strip)


@given(TEXTS, st.data())
def test_a_token_belongs_to_the_word_in_which_it_starts(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(text)))) | {0, len(text)})
    spans = list(pairwise(cuts))
    word_by_character = [n for n, word in enumerate(split_words(text)) for _ in word]
    first_letters = [start + len(text[start:]) - len(text[start:].lstrip()) for start, _ in spans]
    word_indices = map_tokens_to_words(text, ["<s>", "Q:", *(text[a:b] for a, b in spans)])
    assert word_indices.tolist() == [-1, -1, *(word_by_character[index] for index in first_letters)]


@given(TEXTS, st.data(), st.sampled_from(["ignore", "replace"]))
def test_tokens_may_split_characters(text, data, errors):
    raw = f"{text} end of it".encode()
    cuts = sorted(
        data.draw(st.sets(st.integers(1, len(raw)), min_size=5)) | {0, len(raw) - 3, len(raw)}
    )
    tokens = [raw[a:b].decode(errors=errors) for a, b in pairwise(cuts)]
    word_indices = map_tokens_to_words(raw.decode(), tokens)
    assert (np.diff(word_indices) >= 0).all()
    assert word_indices[-1] == len(split_words(raw.decode())) - 1


@given(st.text(max_size=30).filter(str.strip), st.lists(st.text(max_size=4), max_size=12))
def test_any_tokens_are_aligned_or_refused(text, tokens):
    try:
        word_indices = map_tokens_to_words(text, tokens)
    except TokenAlignmentError:
        return
    assert len(word_indices) == len(tokens)
    assert word_indices.max(initial=0) < len(split_words(text))


@pytest.mark.parametrize("tokens", [["中文", "字符"], ["很长", "的话"], [""] * 2, []])
def test_tokens_that_cover_half_of_an_unspaced_text_are_refused(tokens):
    with pytest.raises(TokenAlignmentError):
        map_tokens_to_words("中文字符很长的话", tokens)


def test_a_word_log_probability_is_the_sum_over_its_tokens():
    words = map_tokens_to_words("The cat sat", ["The", " c", "at", " sat"])
    sums = sum_by_word(words, np.array([np.nan, -1, -2, -np.inf]))
    assert np.array_equal(sums[:4], [np.nan, -3, -30, np.nan], equal_nan=True)


@pytest.mark.parametrize(
    ("continuation", "matched"),
    [(" sat on a", 2), ('"...Sat on the mat."', 4), ("The cat sat by", 1), (" satin", 0), ("", 0)],
)
def test_a_continuation_is_compared_by_its_words(continuation, matched):
    assert (
        reduce_continuation("The cat", " sat on the mat", continuation, [])[MATCHED_WORD_COUNT]
        == matched
    )


def test_an_unlisted_word_is_less_likely_than_the_last_candidate():
    answers = (
        reduce_continuation("The cat", " sat", "is", [(" is", -1), (token, -3), (" ", -2)])
        for token in (" sa", " was")
    )
    assert [each[CANDIDATE_LOG_PROBABILITY] for each in answers] == [-3, -4]


@given(st.text(max_size=600))
def test_a_passage_is_a_short_part_of_its_text(text):
    assert all(
        each in text and len(split_words(each)) <= MAX_WORDS for each in extract_passages(text)
    )
    assert text.lstrip().startswith(extract_passages(text)[0])


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (
            "It was \ufffd\ufffd\ufffd\ufffd then",
            ["It", " was", " \ufffd\ufffd\ufffd\ufffd", " then"],
        ),
        ("It\u2019s a café", ["It", "âĢĻ", "s", "Ġa", "Ġcaf", "Ã©"]),
        ("The \ufb01ne Café…", ["▁the", "▁fine", "▁café", "..."]),
        ("In 中 too", ["In", " ", "<0xE4>", "<0xB8>", "bytes:\\xad", " too"]),
    ],
)
def test_tokens_may_be_spelt_as_tokenizers_have_them(text, tokens):
    assert map_tokens_to_words(text, tokens)[[0, -1]].tolist() == [0, len(text.split()) - 1]


def test_a_later_cohort_does_not_make_an_older_text_a_near_duplicate():
    old = make_sentences(30, 1)
    texts = [f"{each} {word}" for each in old[:5] for word in language.WORDS[:20]] + old
    assert (
        find_near_duplicates(texts, np.repeat([1, 0], [100, 30])).tolist()
        == [True] * 100 + [False] * 30
    )


def test_a_template_makes_no_near_copies():
    texts = [
        f"Dear customer, thank you for writing to us about {each}"
        for each in make_sentences(50, 1, 8)
    ]
    assert np.flatnonzero(
        find_near_duplicates([*texts, texts[7].upper() + " again"], np.zeros(51))
    ).tolist() == [50]


def test_a_repeated_character_may_be_split():
    tokens = ["中", "", "", "", " ", "end of", " it"]
    word_indices = map_tokens_to_words("中中 end of it", tokens)
    assert word_indices[0] == 0
    assert word_indices[-1] == len(split_words("中中 end of it")) - 1


def test_a_text_of_ignored_characters_has_no_aligned_token():
    assert map_tokens_to_words("\ufffd \ufffd", ["ï¿½", "Ġï¿½"]).tolist() == [-1, -1]
