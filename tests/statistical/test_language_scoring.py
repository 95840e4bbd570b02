"""The reference language model's scores, and the false-positive rate of both answer forms."""

import numpy as np
import pytest
from scipy.stats import binom

from mefa_server.encoders.language import ReferenceLanguageModel
from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.stats.lineup import draw_lineup, rank_queries
from mefa_server.stats.query_order import QueryPlan
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.tasks.language.scoring import (
    LanguageAnswers,
    LanguageScorer,
    compute_passage_exposure,
    select_informative_words,
)
from mefa_server.tasks.language.text import (
    BASE,
    map_tokens_to_words,
    reduce_continuation,
    split_words,
    sum_by_word,
)
from tests.support import language
from tests.support.language import BigramModel, make_sentences
from tests.support.tiny_models import save_classifier

pytestmark = pytest.mark.slow

RECORD_COUNT, ALPHA, DRAW_COUNT = 160, 0.1, 400


@pytest.mark.long
def test_reference_scores_do_not_depend_on_the_batch(tmp_path):
    texts = [
        "é😀 " + make_sentences(1, 1, 300)[0],
        *make_sentences(40, 2),
        *make_sentences(20, 3, 5),
    ]
    model = ReferenceLanguageModel(
        str(save_classifier(language.build_pretrained_model(), tmp_path))
    )
    tokens = model.load_texts([""] * 60 + ["A prompt\n"], texts)
    rows = np.arange(len(texts))
    tuning = model.tune_layers(rows[::2], 0)
    together = model.score_texts(rows, [tuning])
    assert ["".join(each.pieces) for each in tokens] == texts
    for row in (0, 7, 60):
        assert np.allclose(model.score_texts(rows[[row]], [tuning])[0], together[row], atol=0.2)
    gains = np.array([(each[1] - each[0]).mean() for each in together])
    assert gains[::2].mean() > max(gains[1::2].mean(), 0)


def score_words(model, texts):
    pairs = zip(texts, model.score(texts), strict=True)
    return np.array(
        [sum_by_word(map_tokens_to_words(t, k), np.array(v, float)) for t, (k, v) in pairs]
    )


@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize("with_base", [False, True])
def test_an_innocent_is_accused_no_more_often_than_alpha(generated, with_base):
    """The suspect has memorised part of the pool, and the texts have near duplicates."""
    texts = [
        f"{each} {word}"
        for each in make_sentences(RECORD_COUNT // 2, 5)
        for word in language.WORDS[:2]
    ]
    models = (
        BigramModel(),
        BigramModel(make_sentences(500, 6)),
        BigramModel(texts),
        BigramModel(texts[::5]),
    )
    values = np.stack([score_words(each, texts) for each in models], axis=1)
    values[:, BASE] += 0 if with_base else np.nan
    queried_words = select_informative_words(values, np.isfinite(values[:, 0]))
    statistics, suspect = WordStatistics(values, queried_words), BigramModel(texts[::3], memory=0.7)
    vectors = score_words(suspect, texts)
    for row, (text, word) in enumerate(zip(texts, queried_words, strict=True) if generated else ()):
        prefix = "".join(split_words(text)[:word])
        [continuation] = suspect.generate([prefix])
        candidates = list(suspect.candidates(prefix).items())
        vectors[row] = reduce_continuation(prefix, text[len(prefix) :], continuation, candidates)
    vectors[:, 0] = 0
    rng, zeros, accused_count = np.random.default_rng(0), np.zeros(RECORD_COUNT, np.int64), 0
    for _ in range(DRAW_COUNT):
        is_control = rng.permutation(RECORD_COUNT) < RECORD_COUNT // 5
        lineup = draw_lineup(np.flatnonzero(~is_control), np.flatnonzero(is_control), rng)
        order = rank_queries(lineup, lineup[:0], compute_passage_exposure(values), zeros, zeros)
        sequential_test = CalibratedTest(
            plan=QueryPlan(order, zeros, zeros > 0, zeros > 0), labels=zeros, is_control=is_control,
            scorer=LanguageScorer(statistics), control_share=0.25, alpha=ALPHA,
        )  # fmt: skip
        answers = LanguageAnswers(vectors[order.records], generated, statistics, order)
        looks = sequential_test.iterate_looks(answers, RECORD_COUNT)
        accused_count += any(look.result.p_value <= ALPHA for look in looks)
    assert 0 < accused_count <= binom.ppf(0.999, DRAW_COUNT, ALPHA)
