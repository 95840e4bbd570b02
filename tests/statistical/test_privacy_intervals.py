"""Coverage of the attacks' intervals, and TPRs that the non-members are too few to measure."""

import json
import math

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, norm

import mefa
from mefa._common.claims import MIN_FALSE_POSITIVES
from mefa_server.privacy.accounting import compute_epsilon_lower_bound
from mefa_server.privacy.design import ATTACKS
from mefa_server.privacy.metrics import LOW_FPRS, compute_attack_metrics, estimate_auc, estimate_tpr
from mefa_server.stats.intervals import INTERVAL_ALPHA
from tests.support.data import make_customers, train_model
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow

MEMBER_COUNT = 1_000
TPR_COLUMNS = [
    f"tpr_at_{rate}_percent{suffix}" for rate in ("1", "tenth") for suffix in ("", "_low", "_high")
]


def assert_error_rate(errors, max_rate):
    """Fail if there are more `errors` than a true rate of `max_rate` gives 999 times in 1,000."""
    assert sum(errors) <= binom.isf(0.001, len(errors), max_rate)


def assert_coverage(estimates, true_value):
    assert_error_rate([each.low > true_value for each in estimates], INTERVAL_ALPHA / 2)
    assert_error_rate([each.high < true_value for each in estimates], INTERVAL_ALPHA / 2)


def draw_scores(rng, non_member_count, shift):
    return rng.normal(shift, size=MEMBER_COUNT), rng.normal(size=non_member_count)


def compute_true_tpr(fpr, shift):
    return norm.sf(norm.isf(fpr) - shift)


def compute_true_auc(shift):
    return norm.cdf(shift / math.sqrt(2))


@pytest.mark.parametrize("shift", [0, 1, 3])
@pytest.mark.parametrize("non_member_count", [60, 600, 6_000])
def test_tpr_and_auc_intervals_cover(non_member_count, shift):
    rng = np.random.default_rng(0)
    samples = [draw_scores(rng, non_member_count, shift) for _ in range(300)]
    assert_coverage(
        [estimate_auc(*each, INTERVAL_ALPHA) for each in samples], compute_true_auc(shift)
    )
    for fpr in LOW_FPRS:
        estimates = [estimate_tpr(*each, fpr, INTERVAL_ALPHA) for each in samples]
        assert_coverage(estimates, compute_true_tpr(fpr, shift))


def test_tpr_interval_covers_with_tied_scores():
    rng = np.random.default_rng(0)
    samples = [map(np.floor, draw_scores(rng, 600, 2)) for _ in range(300)]
    # A threshold of 2 has an FPR of 2.3%, so the lowest one within 1% is 3.
    assert_coverage([estimate_tpr(*each, 0.01, INTERVAL_ALPHA) for each in samples], norm.sf(3 - 2))


def test_auc_interval_covers_when_a_few_non_members_outrank_all_members():
    rng = np.random.default_rng(0)
    estimates = [
        estimate_auc(rng.random(300), np.where(rng.random(50) < 0.05, 2.0, -1.0), INTERVAL_ALPHA)
        for _ in range(1_000)
    ]
    assert_coverage(estimates, 0.95)


def test_intervals_cover_for_the_attack_with_the_best_result():
    rng, members = np.random.default_rng(0), np.arange(1_200) < 600
    labels, attack_count = np.zeros(len(members), np.int64), len(ATTACKS)
    aucs, tprs = [], []
    for _ in range(200):
        results = [
            compute_attack_metrics(scores, members, labels, attack_count=attack_count)
            for scores in rng.normal(size=(attack_count, len(members))) + members
        ]
        aucs.append(max((each.auc for each in results), key=lambda auc: auc.value))
        tprs.append(max((each.true_positive_rates[0] for each in results), key=lambda e: e.value))
    assert_coverage(aucs, compute_true_auc(1))
    assert_coverage(tprs, compute_true_tpr(0.01, 1))


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize("non_member_count", [60, 600])
def test_accuracy_and_f1_intervals_cover(non_member_count, shift):
    rng, members = np.random.default_rng(0), np.arange(600 + non_member_count) < 600
    results = [
        compute_attack_metrics(scores, members, members * 0, shift / 2, attack_count=1)
        for scores in rng.normal(size=(200, len(members))) + shift * members
    ]
    # At the midpoint of the two means, accuracy and F1 are equal.
    assert_coverage([each.accuracy for each in results], norm.cdf(shift / 2))
    assert_coverage([each.f1 for each in results], norm.cdf(shift / 2))


@pytest.mark.parametrize("epsilon", [0, 1])
def test_epsilon_lower_bound_covers_with_few_canaries(epsilon):
    rng, errors = np.random.default_rng(0), []
    for included in rng.random((200, 60)) < 0.5:
        responses = included == (rng.random(60) < expit(epsilon))
        errors.append(
            compute_epsilon_lower_bound(responses + rng.random(60) / 2, included, 1e-5) > epsilon
        )
    assert_error_rate(errors, INTERVAL_ALPHA)


def test_a_model_evaluation_with_too_few_non_members_has_no_tpr(server):
    table = make_customers(360, 75).sample(frac=1, random_state=0)
    token = server.create_tenant_token("few-non-members")
    with mefa.Client(server.address, token=token) as client:
        evaluation = client.evaluate_model(
            train_model(table[:300]), table[:300], table[300:], label="plan"
        )
        page = evaluation.download("report.html").decode()
    frame = evaluation.to_frame()
    assert frame[TPR_COLUMNS].isna().all(axis=None)
    assert frame["auc_low"].max() > 0.5
    assert evaluation.class_frame()["tpr_at_1_percent"].isna().all()
    assert len(evaluation.exposed_frame()) == 20
    for attack in json.loads(evaluation.to_json())["targets"][0]["attacks"]:
        assert not set(TPR_COLUMNS) & set(attack)
        assert round(60 * min(attack["false_positive_rates"])) >= MIN_FALSE_POSITIVES
    reason = "at 1% false positives cannot be measured with 60 non-members: it needs at least 600."
    assert reason in evaluation.advice
    assert "attack finds" not in evaluation.advice
    assert reason in page
    assert "it needs at least 6,000." in page
    assert page.count("<small>not measured</small>") == 1 + 2 * len(frame)
    assert evaluation.breaches(max_auc=1) == []
    [breach] = evaluation.breaches(max_tpr=1)
    assert reason in breach
    environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": token}
    output = run_cli("show", evaluation.id, env=environment).stdout
    assert reason in " ".join(output.split())
    [loss_row] = [line.split() for line in output.splitlines() if line.startswith("loss ")]
    assert loss_row[2:4] == ["-", "-"]


@pytest.mark.parametrize("record_count", [2_396, 2_400])
def test_a_study_has_a_tpr_only_with_enough_records(owner, customer_table, record_count):
    evaluation = owner.evaluate_privacy(
        owner.register(customer_table, label="plan"),
        epsilons=[8],
        model="logistic",
        attacks=["loss"],
        max_records=record_count,
        fingerprint=False,
        seed=0,
    )
    frame, has_tpr = evaluation.to_frame(), record_count == 2_400
    assert (frame[TPR_COLUMNS[:3]].notna() == has_tpr).all(axis=None)
    assert frame[TPR_COLUMNS[3:]].isna().all(axis=None)
    assert "at least 6,000 (a study of 24,000 records)" in " ".join(evaluation.notes)
    reason = "with 599 non-members: it needs at least 600 (a study of 2,400 records)."
    assert (reason in evaluation.advice) != has_tpr
    breaches = evaluation.breaches(max_tpr=1)
    assert [reason in each for each in breaches] == ([] if has_tpr else [True])
    assert evaluation.download("report.html").count(b"data:image/svg+xml") == 4
