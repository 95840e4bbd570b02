"""The epsilon that an evaluation advises."""

from mefa.v1 import evaluation_pb2 as pb
from mefa_server.privacy.evaluations.advice import add_advice


def test_no_epsilon_is_advised_if_an_attack_exceeds_its_bound():
    def build_advised_evaluation(true_positive_rate):
        estimate = {"value": true_positive_rate, "low": 0.8 * true_positive_rate}
        attack = {"name": "lira", "beats_chance": True, "tpr_at_1_percent": estimate}
        model = {"utility": {"value": 0.9, "low": 0.85}, "attacks": [attack]}
        private = {"epsilon": 1, "ceiling": {"auc": 0.73, "tpr_at_1_percent": 0.027}, **model}
        add_advice(evaluation := pb.Evaluation(targets=[private, model], constant_utility=0.5))
        return evaluation

    assert build_advised_evaluation(0.02).smallest_epsilon == 1
    assert "your training's own claim" in build_advised_evaluation(0.02).advice
    assert not build_advised_evaluation(0.08).smallest_epsilon
    assert build_advised_evaluation(0.08).advice.startswith(
        "The lira attack finds more than ε = 1 allows."
    )
