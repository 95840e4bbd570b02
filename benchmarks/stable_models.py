"""Audits stable models through the SDK and a real server, with default sealing and 300 queries."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import mefa
from benchmarks import stable_suspects
from benchmarks.cache import cached, get_client
from benchmarks.public_data import LOADERS, Records
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo import SEEDS, run_audit
from tests.support.policies import build_class_policies, build_regression_policies

DATA = {
    "adult": "Adult",
    "bank": "Bank",
    "letter": "Letter",
    "california": "California housing",
    "diamonds": "Diamonds",
}
REGRESSION_DATA = ("california", "diamonds")
SAMPLE_SIZE, MAX_QUERIES, PARTIAL_FRACTION = 5_000, 300, 0.8
PARTIALLY_TRAINED = ("Logistic regression", "Least squares")
_LABEL = "target"


class Outcome(NamedTuple):
    is_convicted: bool
    is_by_influence: bool
    has_passed_gate: bool


type Outcomes = list[tuple[str, Outcome]]  # with the name of each audit's row in its table
type Suspects = Iterator[tuple[str, Callable[[Any], Any]]]


@cached
def audit_split(data: str, seed: int, size: int | None) -> tuple[Outcomes, Outcomes]:
    """Return the outcomes of the guilty suspects and, for a sample, of the innocent ones."""
    records, owner = LOADERS[data]().shuffle(seed), get_client("stable")
    for earlier in owner.list_datasets():  # Its records would keep their roles.
        owner.delete(earlier)
    sealed = records.take(slice(size))
    dataset = owner.seal(sealed.x.assign(**{_LABEL: sealed.y}), label=_LABEL)
    # The influence test uses no reference model, so one family is enough.
    family = "shallow_boosting" if data in REGRESSION_DATA else "lr_l2"
    fingerprint, frame = owner.fingerprint(dataset, families=[family]), dataset.release()
    release = Records(frame.drop(columns=_LABEL), np.asarray(frame[_LABEL].tolist()))

    def audit_suspects(suspects: Suspects) -> Outcomes:
        return [(name, _audit(owner, fingerprint.id, suspect)) for name, suspect in suspects]

    guilty = audit_suspects(_list_guilty_suspects(data, release.shuffle(seed)))
    innocent = _list_innocent_suspects(data, seed, records, release)
    return guilty, audit_suspects(innocent) if size else []


def _audit(owner: mefa.Client, fingerprint_id: str, suspect: Callable[[Any], Any]) -> Outcome:
    result, _ = run_audit(owner, fingerprint_id, suspect, max_queries=MAX_QUERIES)
    p_value = result.influence_p_value
    is_significant = p_value is not None and p_value <= result.alpha
    return Outcome(result.verdict is mefa.Verdict.TRAINED, is_significant, p_value is not None)


def _list_guilty_suspects(data: str, release: Records) -> Suspects:
    for name in _get_suspects(data):
        for fraction in (1, PARTIAL_FRACTION)[: 1 + (name in PARTIALLY_TRAINED)]:
            rows = release.take(slice(int(fraction * len(release))))
            predict = stable_suspects.get_predictor(stable_suspects.fit_model(name, rows))
            yield name + f", on {fraction:.0%}" * (fraction < 1), predict


def _list_innocent_suspects(data: str, seed: int, records: Records, release: Records) -> Suspects:
    """Yield models of 10,000 other rows, as they are and with label-blind uses of the release."""
    sealed, others = records.take(slice(SAMPLE_SIZE)), records.take(slice(SAMPLE_SIZE, 15_000))
    is_regression = data in REGRESSION_DATA
    for name in list(_get_suspects(data))[2::-1]:
        model = stable_suspects.fit_model(name, others)
        yield "Fitted to other rows", (predict := stable_suspects.get_predictor(model))
        rescaled = copy.deepcopy(model)
        _, scaler, columns = rescaled[0].transformers_[0]
        scaler.fit(release.x[columns])
        kind = "With a scaler and an imputer fitted to the release"
        yield kind, stable_suspects.get_predictor(rescaled)
    rng, honest = np.random.default_rng(seed), predict(sealed.x).reshape(len(sealed), -1)
    policies = (
        build_regression_policies(honest, sealed.y, rng)
        if is_regression
        else build_class_policies(honest, np.unique(sealed.y, return_inverse=True)[1], rng)
    )
    keys = _hash_rows(sealed.x)
    is_member = np.isin(keys, _hash_rows(release.x))
    lists = [
        ("the members", is_member),
        ("30% of the members", is_member & (rng.random(len(keys)) < 0.3)),
        ("the controls", ~is_member),
    ]
    for index, (_, changed) in enumerate(policies):  # Three seeds pair each with each list.
        list_name, is_listed = lists[(index + seed) % len(lists)]
        answers = dict(zip(keys[is_listed], changed[is_listed], strict=True))
        yield f"A policy for {list_name}", _apply_policy(predict, answers)


def _hash_rows(x: pd.DataFrame) -> Any:
    return pd.util.hash_pandas_object(x, index=False).to_numpy()


def _apply_policy(predict: Callable[[Any], Any], answers: dict[int, Any]) -> Callable[[Any], Any]:
    def answer(x: pd.DataFrame) -> Any:
        honest = predict(x)
        pairs = zip(_hash_rows(x), honest.reshape(len(x), -1), strict=True)
        return np.reshape([answers.get(key, row) for key, row in pairs], honest.shape)

    return answer


def _get_suspects(data: str) -> dict[str, Any]:
    return stable_suspects.REGRESSORS if data in REGRESSION_DATA else stable_suspects.CLASSIFIERS


def _build_guilty_table(size: int | None) -> str:
    rows: dict[str, dict[str, list[Outcome]]] = {}
    for data in DATA:
        for seed in SEEDS:
            for name, outcome in audit_split(data, seed, size)[0]:
                rows.setdefault(name, {}).setdefault(data, []).append(outcome)

    def format_cell(outcomes: list[Outcome]) -> str:
        convicted, by_influence, _ = np.sum(outcomes, axis=0)
        return f"{convicted} ({by_influence})"

    return format_table(
        ["Suspect", *DATA.values()],
        [
            [name, *(format_cell(row[data]) if data in row else "" for data in DATA)]
            for name, row in rows.items()
        ],
    )


def _build_innocent_table() -> str:
    audits = [
        each for data in DATA for seed in SEEDS for each in audit_split(data, seed, SAMPLE_SIZE)[1]
    ]
    return format_table(
        ["Suspect", "Audits", "Convicted", "By the influence test", "Passed its gate"],
        [
            [kind, count, *np.sum([outcome for each, outcome in audits if each == kind], axis=0)]
            for kind, count in Counter(kind for kind, _ in audits).items()
        ],
    )


def main() -> None:
    publish_results("stable-sample", _build_guilty_table(SAMPLE_SIZE))
    publish_results("stable-innocent", _build_innocent_table())
    publish_results("stable-whole", _build_guilty_table(None))


if __name__ == "__main__":
    main()
