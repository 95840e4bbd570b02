"""Audits fine-tuned language models through the SDK and a real server."""

import argparse
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

import mefa
from benchmarks import public_data
from benchmarks.cache import cached, get_client, open_temporary_client
from benchmarks.language_models import BASE, CONTROLS, MEMBERS, Recipe, fine_tune, load_corpus
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.welch import count_welch_queries
from benchmarks.zoo import count_queries_to_verdict
from mefa_server.stats.query_order import order_queries
from mefa_server.stats.tail import DEFAULT_ALPHA, MatchedSets

SEED = 0
LINE_UPS = 5  # of the first suspect; each has other controls, and its own fingerprint
SUSPECTS = {
    "AG News, 1 epoch": Recipe("ag_news", SEED),
    "AG News, 3 epochs": Recipe("ag_news", SEED, epochs=3),
    "AG News, LoRA": Recipe("ag_news", SEED, lora=True),
    "AG News, a quarter of its data": Recipe("ag_news", SEED, others=3 * MEMBERS),
    "GSM8K, 1 epoch": Recipe("gsm8k", SEED),
}
_WHOLE_LINE_UP = MEMBERS + CONTROLS
_BASELINES = ("Loss ratio", "EZ-MIA", "EZ-MIA, exact test")
_SIZES = (4_000, 12_000)  # the pool's cap, and well past it


def get_split(data: str, seed: int, line_up: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return members and controls. Line-up -1 is a second owner's, where all are innocent."""
    frame = load_corpus(data, seed)
    members = MEMBERS + LINE_UPS * CONTROLS if line_up < 0 else 0
    controls = members + MEMBERS + max(line_up, 0) * CONTROLS
    return frame[members : members + MEMBERS], frame[controls : controls + CONTROLS]


def _get_owner(data: str, seed: int, line_up: int) -> mefa.Client:
    return get_client(f"language-{data}-{seed}-{line_up}")


@cache
def _load_scorer(source: Path | str) -> Callable[[list[str]], list[Any]]:
    """Return a function that scores texts with `source`, and caches each text's scores."""
    model, known = mefa.LanguageModel(source), dict[str, Any]()

    def score(texts: list[str]) -> list[Any]:
        new = [each for each in texts if each not in known]
        queries = pd.DataFrame({"messages": "[]", "text": new, "prefix": ""})
        known.update(zip(new, model(queries), strict=True))
        return [known[each] for each in texts]

    return score


@cached
def build_plain_fingerprint(data: str, seed: int, line_up: int) -> tuple[str, float]:
    """Return the id of the fingerprint without a base model, and its build time in seconds."""
    owner, (members, controls) = _get_owner(data, seed, line_up), get_split(data, seed, line_up)
    dataset = owner.register(members, controls=controls, random_split=True)
    start = time.perf_counter()
    return owner.fingerprint(dataset, task="language").id, time.perf_counter() - start


@cached
def get_fingerprint_id(data: str, seed: int, line_up: int, with_base: bool) -> str:
    plain, _ = build_plain_fingerprint(data, seed, line_up)
    if not with_base:
        return plain
    return _get_owner(data, seed, line_up).fingerprint(plain, base=_load_scorer(BASE)).id


@cached
def audit_model(
    recipe: Recipe, line_up: int, mode: str, is_tuned: bool = True
) -> tuple[float, str]:
    """The queries to a finding, and the verdict."""
    source, split_key = fine_tune(recipe) if is_tuned else BASE, (recipe.data, recipe.seed, line_up)
    suspect = (
        mefa.LanguageModel(source, generate=True) if mode == "generating" else _load_scorer(source)
    )
    budget = _WHOLE_LINE_UP if line_up >= 0 and is_tuned else None
    fingerprint = get_fingerprint_id(*split_key, mode == "with base")
    result = _get_owner(*split_key).audit(fingerprint, suspect, max_queries=budget)
    return count_queries_to_verdict(result), str(result.verdict)


@cached
def run_baselines(recipe: Recipe, line_up: int) -> list[float]:
    """Queries for a Welch test on the loss ratio, and on the rank of EZ-MIA's score."""
    texts = [
        "\n".join(row) for row in pd.concat(get_split(recipe.data, recipe.seed, line_up)).to_numpy()
    ]
    pairs = zip(_load_scorer(fine_tune(recipe))(texts), _load_scorer(BASE)(texts), strict=True)
    scores = pd.DataFrame(
        [
            _compute_baseline_scores(suspect_scores[1][1:], base[1][1:])
            for suspect_scores, base in pairs
        ]
    )
    is_control, rng = np.arange(len(texts)) >= MEMBERS, np.random.default_rng(line_up)
    return [
        count_welch_queries(each.to_numpy(), is_control, rng)
        for each in (scores[0], scores[1].rank())
    ]


@cached
def run_exact_baseline(recipe: Recipe, line_up: int) -> float:
    """Queries for EZ-MIA's score in our own test: the same line-up and looks, in random order."""
    texts = pd.concat(get_split(recipe.data, recipe.seed, line_up))["text"].to_numpy()
    order = np.random.default_rng(line_up).permutation(len(texts))
    looks = order_queries(order, order[:0], order).looks
    for size in looks.tolist():
        queries = list(texts[order[:size]])
        pairs = zip(
            _load_scorer(fine_tune(recipe))(queries), _load_scorer(BASE)(queries), strict=True
        )
        ranks = rankdata(
            [
                _compute_baseline_scores(suspect_scores[1][1:], base[1][1:])[1]
                for suspect_scores, base in pairs
            ]
        )
        if MatchedSets(order[:size] >= MEMBERS).compute_p_value(ranks, len(looks)) <= DEFAULT_ALPHA:
            return float(size)
    return float("inf")


@cached
def time_fingerprint(records: int) -> float:
    texts = pd.DataFrame({"text": public_data.load_banking77().shuffle(SEED).x[:records]})
    with open_temporary_client() as owner:
        owner.fingerprint(owner.seal(texts[-300:]), task="language")  # loads the libraries
        owner.delete(owner.list_datasets()[0])
        dataset, start = owner.seal(texts), time.perf_counter()
        owner.fingerprint(dataset, task="language")
        return time.perf_counter() - start


def _compute_baseline_scores(suspect_scores: list[float], base: list[float]) -> tuple[float, float]:
    """EZ-MIA's errors are here the tokens under one half, as the top token is not asked for."""
    differences = np.subtract(suspect_scores, base)[np.exp(suspect_scores) < 0.5]
    up, down = differences.clip(min=0).sum(), -differences.clip(max=0).sum()
    return -sum(suspect_scores) / sum(base), up / down if down else np.inf


def _build_row(name: str, recipe: Recipe, line_ups: int) -> list[str]:
    def run(n: int) -> list[float]:
        query_counts = [audit_model(recipe, n, mode)[0] for mode in ("plain", "with base")]
        is_compared = name == next(iter(SUSPECTS))  # scoring every text twice takes long
        return (
            [*query_counts, *run_baselines(recipe, n), run_exact_baseline(recipe, n)]
            if is_compared
            else query_counts
        )

    medians = list(map(format_count, np.median([run(n) for n in range(line_ups)], axis=0)))
    generating = format_count(audit_model(recipe, 0, "generating")[0]) if recipe.epochs > 1 else ""
    return [name, str(line_ups), *medians[:2], generating, *(medians[2:] or [""] * len(_BASELINES))]


def _summarize_innocents(recipe: Recipe) -> str:
    modes = ("plain", "with base", "generating")
    verdicts = [audit_model(recipe, -1, mode)[1] for mode in modes]
    verdicts += [audit_model(recipe, 0, mode, is_tuned=False)[1] for mode in modes]
    accused = sum("NO_EVIDENCE" not in each for each in verdicts)
    _, seconds = build_plain_fingerprint(recipe.data, recipe.seed, 0)
    costs = " and ".join(f"{n:,} took {time_fingerprint(n):.0f}" for n in _SIZES)
    return (
        f"{accused} of {len(verdicts)} audits of the untuned base and of the twin found anything. "
        f"The first fingerprint took {seconds:.0f} seconds. Of Banking77's short texts, {costs}."
    )


def main(names: list[str], line_ups: int) -> None:
    first = next(iter(SUSPECTS))
    rows = [_build_row(name, SUSPECTS[name], line_ups if name == first else 1) for name in names]
    header = ["Suspect", "Line-ups", "Queries", "With `base`", "Generating", *_BASELINES]
    publish_results(
        "language", f"{format_table(header, rows)}\n\n{_summarize_innocents(SUSPECTS[first])}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suspect", action="append", choices=SUSPECTS, help="all by default")
    parser.add_argument("--line-ups", type=int, choices=range(1, LINE_UPS + 1), default=LINE_UPS)
    arguments = parser.parse_args()
    main(arguments.suspect or list(SUSPECTS), arguments.line_ups)
