"""Checks of a stored evaluation against `EvaluationLimits`."""

from mefa._resources.evaluation import EvaluationLimits, find_breaches
from mefa.v1 import evaluation_pb2 as pb


def test_max_tpr_fails_on_a_stored_tpr_from_too_few_non_members():
    target = {"attacks": [{"tpr_at_1_percent": {"value": 0.01}}]}
    [breach] = find_breaches(
        pb.Evaluation(targets=[target], non_members=60), EvaluationLimits(max_tpr=0.5)
    )
    assert "with 60 non-members: it needs at least 600." in breach
    format_2_evaluation = pb.Evaluation(targets=[target], training_records=600)
    assert find_breaches(format_2_evaluation, EvaluationLimits(max_tpr=0.5)) == []
