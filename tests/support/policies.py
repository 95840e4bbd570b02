"""Label-blind policies, and audits of them on redrawn roles with the product's order and test."""

from dataclasses import dataclass

import numpy as np

from mefa_server.formats.cohorts import OMISSION_RATE
from mefa_server.methods.calibrated.sequential import CalibratedTest, TracingTest
from mefa_server.stats.lineup import draw_lineup, rank_queries
from mefa_server.stats.query_order import DEFAULT_BUDGET, QueryPlan, mix_easy_records
from mefa_server.stats.tail import DEFAULT_ALPHA
from mefa_server.tasks.classification.answers import ScoreAnswers
from mefa_server.tasks.references import choose_probe_records

# The share of the members that a policy is applied to, or None for the controls.
MEMBERS, CONTROLS, PARTIAL_LISTS = 1.0, None, (0.3, 0.6, 0.9)


def build_class_policies(probabilities, labels, rng):
    """Return (kind, changed probabilities) for each policy. Only the class shares are read."""
    class_count = probabilities.shape[1]
    prior = np.bincount(labels, minlength=class_count) / len(labels)
    rare, floored = np.eye(class_count)[prior.argmin()], probabilities + 1e-4
    top = probabilities.max(axis=1, keepdims=True)
    excess = ((top - 0.75) / (top - 1 / class_count + 1e-9)).clip(0, 1)
    policies = [
        ("Blunted", 0.5 * probabilities + 0.5 / class_count),
        ("Blunted", 0.8 * probabilities + 0.2 * prior),
        ("Blunted", floored**0.5),
        ("Capped", (1 - excess) * probabilities + excess / class_count),
        ("Shifted", 0.75 * probabilities + 0.25 * rare),
        ("Shifted", floored * np.exp(1.2 * rare)),
        ("Shifted", floored * np.exp(-1.2 * rare)),
        ("Noisy", (probabilities + rng.normal(0, 0.15, probabilities.shape)).clip(1e-4, 1)),
        ("Noisy", floored * np.exp(rng.normal(0, 1, probabilities.shape))),
        ("Constant", 0 * probabilities + prior),
        ("Constant", 0 * probabilities + 0.9 * rare + 0.1 / class_count),
    ]
    return [(kind, each / each.sum(axis=1, keepdims=True)) for kind, each in policies]


def build_regression_policies(predictions, labels, rng):
    """Return (kind, changed predictions) for each policy. Only the typical error is read."""
    mean, error = predictions.mean(), (predictions[:, 0] - labels).std()
    return [
        ("Blunted", 0.5 * predictions + 0.5 * mean),
        ("Blunted", 0.8 * predictions + 0.2 * mean),
        ("Capped", predictions.clip(*np.quantile(predictions, [0.15, 0.85]))),
        ("Shifted", predictions + 0.7 * error),
        ("Shifted", predictions - 0.4 * error),
        ("Shifted", predictions * 1.15),
        ("Noisy", predictions + rng.normal(0, error, predictions.shape)),
        ("Constant", 0 * predictions + mean),
    ]


class Simulator:
    """The references never see roles, so one set of them serves every draw."""

    def __init__(self, task, scorer, control_count, is_candidate=True):
        """Only the records in the mask `is_candidate` can be controls, as in targeted sealing."""
        self.task, self.scorer, self.control_count = task, scorer, control_count
        self.labels, statistics = scorer.labels, scorer.statistics
        self._candidates = np.flatnonzero(np.ones(len(self.labels), bool) & is_candidate)
        self._exposure = task.compute_exposure(statistics)
        self._strata = task.build_strata(statistics, self.labels)

    def draw_test(self, rng, *, trace=False):
        """A trace has one recipient, and `is_withheld` then marks what its copy lacks."""
        size, cohorts = len(self.labels), np.zeros(len(self.labels), int)
        is_drawn = rng.permutation(len(self._candidates)) < (0 if trace else self.control_count)
        is_control = np.isin(np.arange(size), self._candidates[is_drawn])
        lineup = draw_lineup(self._candidates[~is_drawn], self._candidates[is_drawn], rng)
        probes = choose_probe_records(self.task, self.scorer.statistics, lineup, self.labels)
        ranked = rank_queries(lineup, probes, self._exposure, cohorts, self.labels)
        order = mix_easy_records(ranked, self._strata, cohorts)
        options = {
            "plan": QueryPlan(order, cohorts, cohorts > 0, cohorts > 0),
            "labels": self.labels,
            "scorer": self.scorer,
            "is_control": is_control,
            "control_share": is_control[lineup].mean(),
            "alpha": DEFAULT_ALPHA,
        }
        if not trace:
            return Draw(self.task, CalibratedTest(**options), is_control)
        is_omitted = rng.random(size) < OMISSION_RATE
        rates = np.full(size, OMISSION_RATE)
        tracer = TracingTest(omitted=is_omitted[None], omission_rates=rates, **options)
        return Draw(self.task, tracer, is_omitted)

    def convicts_policy(self, honest, changed, share, form, rng, *, trace=False):
        draw = self.draw_test(rng, trace=trace)
        is_listed = draw.is_withheld
        if share is not CONTROLS:
            is_listed = ~draw.is_withheld & (rng.random(len(honest)) < share)
        return draw.convicts(np.where(is_listed[:, None], changed, honest), form)


@dataclass(frozen=True)
class Draw:
    task: object
    sequential_test: CalibratedTest
    is_withheld: np.ndarray

    def convicts(self, predictions, form):
        """`form` is "numbers", "labels" or "score". Wrong answers to probes stop nothing here."""
        order = self.sequential_test.order
        sent = predictions[order.records].astype(np.float32)
        answers = self.task.build_answers(sent, form == "labels")
        if form == "score":
            probes = np.flatnonzero(order.is_probe[: order.looks[0]])
            sides = np.array([[False, True]])
            answers = ScoreAnswers(300 + 550 * sent[:, 1], sides, probes, order.records[probes])
        looks = self.sequential_test.iterate_looks(answers, DEFAULT_BUDGET)
        return any(look.result.p_value <= DEFAULT_ALPHA for look in looks)
