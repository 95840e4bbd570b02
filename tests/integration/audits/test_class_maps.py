"""Classifiers that return a score, use other classes, or answer in a model server's format."""

import json

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from scipy.special import logit

import mefa
from mefa import Verdict
from mefa_server.evidence.verification import verify_bundle
from mefa_server.stats.query_order import INITIAL_PROBE_COUNT
from tests.support.data import CLASSES, FAMILIES, is_among, make_customers, train_model
from tests.support.recording import TINY_ALPHA, assert_only_treated_differently

pytestmark = pytest.mark.slow

MERGED_CLASSES = {"cheap": ["basic"], "dear": ["gold", "silver"]}


def merge_classes(frame):
    return frame.assign(plan=np.where(frame["plan"] == "basic", "cheap", "dear"))


@pytest.fixture(scope="module")
def merged_model(dataset):
    return train_model(merge_classes(dataset.release()))


@pytest.fixture(scope="module")
def merged_innocent_model():
    return train_model(merge_classes(make_customers(3_000, 1)))


@pytest.fixture(scope="module")
def binary_task(server):
    """A client, release and fingerprint of a dataset with the two merged classes."""
    with server.create_tenant_client() as owner:
        dataset = owner.seal(merge_classes(make_customers(2_500, 90)), label="plan", withhold=0.2)
        yield owner, dataset.release(), owner.fingerprint(dataset, families=FAMILIES)


def audit_convicts(client, fingerprint, suspect, **options):
    return client.audit(fingerprint, suspect, **options).verdict is Verdict.TRAINED


def test_a_model_with_merged_classes_is_convicted_in_each_answer_form(
    client, dataset, fingerprint, merged_model, tmp_path
):
    for suspect in (
        merged_model,
        merged_model.predict,
        lambda rows: merged_model.predict_proba(rows)[:, 1],
    ):
        assert audit_convicts(client, fingerprint, suspect, classes=MERGED_CLASSES)
    result = client.audit(
        fingerprint, merged_model.predict_proba, classes=list(MERGED_CLASSES.values())
    )
    bundle = result.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result.verdict == result.verdict.value
    assert "classes of the model" in result.save_report(tmp_path / "r.html").read_text()


def test_an_innocent_model_with_merged_classes_is_not_convicted(
    client, fingerprint, merged_innocent_model
):
    result = client.audit(
        fingerprint, merged_innocent_model, classes=MERGED_CLASSES, alpha=TINY_ALPHA
    )
    assert result.verdict is Verdict.NO_EVIDENCE


@pytest.mark.parametrize(
    "classes",
    [
        {"cheap": ["gold", "silver"], "dear": ["basic"]},
        {"cheap": ["basic", "gold"], "dear": "silver"},
    ],
)
def test_a_map_that_the_answers_contradict_is_an_error(
    client, fingerprint, merged_innocent_model, classes
):
    with pytest.raises(mefa.RefusedError, match="probes right"):
        client.audit(fingerprint, merged_innocent_model, classes=classes, alpha=TINY_ALPHA)


def test_a_merge_that_was_not_declared_is_an_error(client, fingerprint, innocent):
    def suspect(rows):
        return np.char.replace(innocent.predict(rows).astype(str), "silver", "gold")

    with pytest.raises(mefa.RefusedError, match=r"'gold' for 'silver'\. If it merges"):
        client.audit(fingerprint, suspect, alpha=TINY_ALPHA)


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ({"cheap": ["basic"], "dear": ["gold", "bronze"]}, "maps to 'bronze'"),
        ({"cheap": ["basic", "gold"], "dear": ["gold", "silver"]}, "'gold' in two groups"),
        ({"cheap": CLASSES, "dear": CLASSES}, "only one class"),
        (["basic", "golden"], "'golden' is none of the dataset's"),
        ("basic", "a list or a dict"),
    ],
)
def test_an_invalid_class_map_is_refused_with_the_cause(
    client, fingerprint, merged_model, classes, cause
):
    with pytest.raises(mefa.InvalidInputError, match=cause):
        client.audit(fingerprint, merged_model, classes=classes)


def test_a_model_with_an_extra_class_is_convicted(client, dataset, fingerprint):
    extra = make_customers(500, 91).assign(plan="extra", d=lambda rows: rows["d"] + 3)
    model = train_model(pd.concat([dataset.release(), extra]))
    assert audit_convicts(client, fingerprint, model)
    assert audit_convicts(client, fingerprint, model.predict, classes=list(model.classes_))
    assert audit_convicts(
        client, fingerprint, lambda x: pd.DataFrame(model.predict_proba(x), columns=model.classes_)
    )


def test_subclass_probabilities_are_summed(client, dataset, fingerprint):
    release = dataset.release()
    model = train_model(
        release.assign(plan=release["plan"] + np.where(release["active"], "+", "-"))
    )
    assert audit_convicts(client, fingerprint, model, classes={n: n[:-1] for n in model.classes_})


def test_records_of_a_class_that_the_model_lacks_are_not_scored(client, dataset, fingerprint):
    result = client.audit(fingerprint, train_model(dataset.release().query("plan != 'gold'")))
    look = result.message.result.looks[-1]
    assert result.verdict is Verdict.TRAINED
    assert look.scored < look.answers - 8


def test_classes_cannot_change_within_an_audit(client, fingerprint, merged_innocent_model):
    options = {"alpha": TINY_ALPHA, "probes": False}
    first = client.audit(
        fingerprint, merged_innocent_model, classes=MERGED_CLASSES, max_queries=50, **options
    )
    with pytest.raises(mefa.ConflictError, match="other `classes`"):
        client.audit(fingerprint, merged_innocent_model, classes=["basic", "gold"], resume=first)


SCORE_TRANSFORMS = {
    "falling": lambda p: (850 - 550 * p).round().astype(int),
    "log odds": lambda p: 600 + 40 * logit(p.clip(0.01, 0.99)),
    "curved": lambda p: np.exp(5 * p),
}


@pytest.mark.parametrize("form", SCORE_TRANSFORMS)
def test_a_monotone_score_convicts_only_the_guilty_model(binary_task, merged_innocent_model, form):
    owner, release, fingerprint = binary_task

    def build_scorer(model):
        return lambda rows: SCORE_TRANSFORMS[form](model.predict_proba(rows)[:, 1])

    assert audit_convicts(owner, fingerprint, build_scorer(train_model(release)), scale="monotone")
    result = owner.audit(
        fingerprint, build_scorer(merged_innocent_model), scale="monotone", alpha=TINY_ALPHA
    )
    assert result.verdict is Verdict.NO_EVIDENCE


@pytest.mark.parametrize("classes", [None, ["gold"]])
def test_a_score_for_one_of_several_classes_convicts(client, fingerprint, guilty, classes):
    def suspect(rows):
        return -100 * guilty.predict_proba(rows)[:, 1]

    assert audit_convicts(client, fingerprint, suspect, scale="monotone", classes=classes)


@pytest.mark.parametrize("scale", ["probability", "percent", "score"])
@pytest.mark.parametrize("score", [712, 712.5])
def test_an_undeclared_score_is_quoted_in_the_error(binary_task, scale, score):
    owner, _, fingerprint = binary_task
    with pytest.raises(mefa.InvalidInputError, match=rf"{score}.*scale='monotone'"):
        owner.audit(fingerprint, lambda rows: [score] * len(rows), scale=scale)


def test_a_score_unrelated_to_the_classes_is_an_error(binary_task):
    owner, _, fingerprint = binary_task
    with pytest.raises(mefa.RefusedError, match="does not tell the classes"):
        owner.audit(fingerprint, lambda rows: rows["e"], scale="monotone", alpha=TINY_ALPHA)


def test_an_opt_out_is_not_convicted_in_either_score_direction(binary_task, merged_innocent_model):
    owner, release, fingerprint = binary_task
    source = merge_classes(pd.concat([make_customers(2_500, 90), make_customers(1_000, 92)]))
    opt_out_model = train_model(source[~is_among(source, release)])
    options = {"scale": "monotone", "alpha": TINY_ALPHA, "probes": False}
    for column in (0, 1):
        result = owner.audit(
            fingerprint,
            lambda x: opt_out_model.predict_proba(x)[:, column],  # noqa: B023
            **options,
        )
        assert_only_treated_differently(result)

    def predict_with_default(rows):
        return np.where(
            is_among(rows, release), 0.5, merged_innocent_model.predict_proba(rows)[:, 1]
        )

    assert not audit_convicts(owner, fingerprint, predict_with_default, **options)


def label_vectors(vectors):
    return [dict(zip(CLASSES, row, strict=True)) for row in vectors.tolist()]


SERVER_FORMS = {
    "label and score": lambda p: [
        [{"label": c, "score": s} for c, s in r.items()] for r in label_vectors(p)
    ],
    "parallel lists": lambda p: [{"classes": CLASSES, "scores": row} for row in p],
    "Triton": lambda p: [[f"{s:.9f}:{n}" for n, s in enumerate(row)] for row in p],
    "JSON rows": lambda p: map(json.dumps, label_vectors(p)),
    "wrapped rows": lambda p: [{"label": "x", "probabilities": row} for row in p],
    "a whole body": lambda p: {"predictions": p.tolist()},
    "columns": lambda p: dict(zip(CLASSES, p.T, strict=True)),
    "Polars": lambda p: polars.DataFrame(p, schema=CLASSES),
    "a tensor with a gradient": lambda p: torch.tensor(p, requires_grad=True),
    "a tensor a row": lambda p: list(torch.tensor(p)[:, None]),
}


@pytest.mark.parametrize("form", SERVER_FORMS)
def test_a_callable_may_return_a_model_servers_format(client, fingerprint, guilty, form):
    options = {"stop_early": False, "max_queries": 50}
    plain = client.audit(fingerprint, guilty, **options)
    other = client.audit(
        fingerprint, lambda x: SERVER_FORMS[form](guilty.predict_proba(x)), **options
    )
    assert other.inference_score == pytest.approx(plain.inference_score, abs=0.01)


def test_a_class_with_one_record_does_not_fail_a_fingerprint(owner):
    frame = make_customers(200, 93).assign(plan=["rare"] + ["usual"] * 199)
    assert owner.fingerprint(owner.seal(frame, label="plan")).queries


def test_a_default_score_for_part_of_the_release_is_not_convicted(
    binary_task, merged_innocent_model
):
    owner, release, fingerprint = binary_task
    opted_out = release.sample(frac=0.6, random_state=0)

    def predict_with_default(rows):
        return np.where(
            is_among(rows, opted_out), 0.5, merged_innocent_model.predict_proba(rows)[:, 1]
        )

    options = {"scale": "monotone", "alpha": 1e-4, "probes": False, "max_queries": 2_000}
    assert not audit_convicts(owner, fingerprint, predict_with_default, **options)


@pytest.mark.parametrize("smoothing", [0, 0.1], ids=["labels", "probabilities"])
def test_a_watch_list_that_affects_a_probe_is_not_convicted(
    binary_task, merged_innocent_model, smoothing
):
    owner, release, fingerprint = binary_task
    listed, flagged_probes = release.sample(frac=0.6, random_state=0), []
    dear_rows = release[release["plan"] == "dear"]

    def predict_with_watch_list(rows):
        is_flagged = is_among(rows, listed)
        if not flagged_probes:  # only one initial probe is on the list
            is_flagged[:INITIAL_PROBE_COUNT] = False
            flagged_probes.append(
                np.flatnonzero(is_among(rows[:INITIAL_PROBE_COUNT], dear_rows))[:1]
            )
            is_flagged[flagged_probes[0]] = True
        is_cheap = is_flagged | (merged_innocent_model.predict(rows) == "cheap")
        return np.where(is_cheap[:, None], [1 - smoothing, smoothing], [smoothing, 1 - smoothing])

    is_convicted = audit_convicts(
        owner, fingerprint, predict_with_watch_list, max_queries=400, probes=False
    )
    assert not (is_convicted and len(flagged_probes[0]))
