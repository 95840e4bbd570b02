"""The rules of earlier releases, retained only to recompute their results and bundles.

Open audits never use them. Under RULES_KNOWS_BETTER, a conviction was withdrawn if the released
records got a default: one answer for records with different labels.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from mefa.v1.authentication_pb2 import RULES_LABEL_DEPENDENCE, RULES_UNSPECIFIED, Audit
from mefa_server.methods.calibrated.sequential import (
    CalibratedTest,
    ConvictionCondition,
    TracingTest,
)
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.looks import Answers, Look, SequentialTest
from mefa_server.tasks.classification.answers import ClassAnswers, ScoreAnswers, are_one_hot
from mefa_server.tasks.regression.scoring import RegressionAnswers

_MIN_DEFAULT_FRACTION = 0.75  # A vendor's list lacks the members omitted from its copy.
# Thresholds for a default that only some records get: their count and fraction, how much rarer the
# value is among other records, and their labels' standard deviation relative to that of all labels.
_MIN_PARTIAL_COUNT, _MIN_PARTIAL_FRACTION, _MIN_RARITY_RATIO, _MIN_LABEL_STD_RATIO = 5, 0.1, 4, 0.5
# A label-blind guess gains on a class that has at least this fraction of the queried records.
_MIN_CLASS_FRACTION = 0.2
# A single wrong answer reaches this rate only until the later probes are queried.
_MIN_PROBE_ERROR_RATE = 0.2

CURRENT_RULES = RULES_LABEL_DEPENDENCE


class ProbeResults(NamedTuple):
    """The true labels and the predicted classes of a set of probes."""

    labels: Labels
    predicted: Ints

    def get_false_positive_rate(self, label: int) -> float:
        """Return the fraction of the probes of other classes that are predicted as `label`."""
        answers = self.predicted[self.labels != label]
        return float(np.mean(answers == label)) if len(answers) else 0


def has_default_vector(answers: Floats, labels: Labels) -> bool:
    """Return whether nearly all records get the same row of `answers`, across labels.

    A model that has memorized the records may give one answer to a large class, but not to others.
    """
    if not len(labels):
        return False
    is_default_value = (answers == np.median(answers, axis=0)).all(axis=1)
    values, counts = np.unique(labels, return_counts=True)
    is_other = labels != values[counts.argmax()]
    return bool(
        is_other.any()
        and min(is_default_value.mean(), is_default_value[is_other].mean()) >= _MIN_DEFAULT_FRACTION
    )


def has_default_number(answers: Floats, labels: Labels, others: Floats) -> bool:
    """Return whether one value in the scalar `answers` is a default.

    A default goes to nearly all records, or goes to some regardless of their labels and is rare in
    `others`. In contrast, a tree's leaf value occurs equally in both groups, and a memorized label
    goes only to the records that have it.
    """
    if has_default_vector(answers[:, None], labels):
        return True
    values, counts = np.unique(answers, return_counts=True)
    if counts.max(initial=0) < max(_MIN_PARTIAL_COUNT, _MIN_PARTIAL_FRACTION * len(answers)):
        return False
    is_default_value = answers == (mode := values[counts.argmax()])
    is_rare = _MIN_RARITY_RATIO * np.count_nonzero(others == mode) <= is_default_value.mean() * len(
        others
    )
    return bool(is_rare and labels[is_default_value].std() > _MIN_LABEL_STD_RATIO * labels.std())


def has_default_class_for_listed_records(
    probes: ProbeResults, others: ProbeResults, queried_labels: Labels
) -> bool:
    """Return whether `probes`, unlike `others`, often wrongly get a common queried class.

    A suspect that flags every record on its list is correct on the hard records of that class, like
    a model that has memorized them. Only the former is also wrong on easy records.
    """
    return any(
        np.mean(queried_labels == label) >= _MIN_CLASS_FRACTION
        and probes.get_false_positive_rate(label)
        >= max(_MIN_PROBE_ERROR_RATE, 2 * others.get_false_positive_rate(label))
        for label in set(probes.predicted[probes.predicted != probes.labels].tolist())
    )


@dataclass(frozen=True)
class RuleSet:
    """The parts of deriving a verdict in which releases differ. The defaults are the current rules.

    Attributes:
        has_difference_test: Whether different treatment has its own p-value. Otherwise it convicts.
        has_notes: Whether a result has notes.
        checks_forecast_alpha: Whether the forecast is cited only at the default alpha or above.
        checks_forecast_losses: Whether the forecast is cited only if no record is discounted.
        hides_labels_from_auditors: Whether an auditor's answers are counted regardless of labels.
    """

    has_difference_test: bool = True
    has_notes: bool = True
    checks_forecast_alpha: bool = True
    checks_forecast_losses: bool = True
    hides_labels_from_auditors: bool = True


_FORMAT_3_RULES = RuleSet(checks_forecast_losses=False, hides_labels_from_auditors=False)
_RULE_SETS = {
    CURRENT_RULES: RuleSet(),
    RULES_UNSPECIFIED: replace(
        _FORMAT_3_RULES, has_difference_test=False, has_notes=False, checks_forecast_alpha=False
    ),
}


def get_rule_set(audit: Audit) -> RuleSet:
    """Return the rules under which the result of `audit` was derived."""
    return _RULE_SETS.get(audit.rules, _FORMAT_3_RULES)


def apply_stored_rules(
    audit: Audit, test: SequentialTest[Any], answers: Answers
) -> tuple[SequentialTest[Any], Answers]:
    """Return the sequential test and the view of `answers` that `audit.rules` specify."""
    if audit.rules == CURRENT_RULES:
        return test, answers
    if isinstance(answers, ClassAnswers) and not audit.rules:
        answers = replace(answers, min_failed_probes=math.inf)
    if not isinstance(test, CalibratedTest):
        return test, answers
    if isinstance(answers, ClassAnswers) and audit.rules and audit.result.HasField("p_value"):
        answers = _treat_default_as_refusal(answers, test)
    legacy_class = _LegacyTracingTest if isinstance(test, TracingTest) else _LegacyCalibratedTest
    values = {field.name: getattr(test, field.name) for field in fields(test)}
    values["influence"] = None
    return legacy_class(**values), answers


class _LegacyCalibratedTest(CalibratedTest):
    """The earlier calibrated test, whose condition is that released records get no default."""

    def create_condition(self, answers: Answers, look: Look) -> ConvictionCondition:
        query_count = look.queries
        records, is_given = self.order.records[:query_count], answers.get_answered_mask(query_count)
        return lambda is_withheld: (
            not _has_default(
                answers,
                np.flatnonzero(is_given & ~is_withheld[records]),
                np.flatnonzero(is_given & is_withheld[records]),
                self.labels[records],
                self.order.is_probe[:query_count],
            )
        )


class _LegacyTracingTest(_LegacyCalibratedTest, TracingTest):
    pass


def _has_default(
    answers: Answers, released: Ints, withheld: Ints, labels: Labels, is_probe: Bools
) -> bool:
    """Return whether the `released` queries got one answer regardless of their labels.

    `released` and `withheld` are query ids, which index `labels` and `is_probe`.
    """
    if isinstance(answers, ScoreAnswers | RegressionAnswers):
        values = answers.values
        return has_default_number(values[released], labels[released], values[withheld])
    if not isinstance(answers, ClassAnswers):
        return False
    vectors = answers.vectors[released]
    if not are_one_hot(vectors) and has_default_vector(vectors, labels[released]):
        return True
    probe_groups = (
        ids[is_probe[ids] & answers.get_known_label_mask(labels[ids])]
        for ids in (released, withheld)
    )
    released_probes, withheld_probes = (
        ProbeResults(labels[probes], answers.take(probes)[0].argmax(axis=1))
        for probes in probe_groups
    )
    return has_default_class_for_listed_records(released_probes, withheld_probes, labels[released])


@dataclass(frozen=True, kw_only=True)
class _AnswersWithDefault(ClassAnswers):
    default: Floats  # the vector that the suspect returns when it declines to score a record

    def get_answered_mask(self, query_count: int) -> Bools:
        differs = (self.vectors[:query_count] != self.default).any(axis=1)
        return np.asarray(super().get_answered_mask(query_count) & differs)


def _treat_default_as_refusal(answers: ClassAnswers, test: CalibratedTest) -> ClassAnswers:
    """Return a view of `answers` in which a default vector, if any, counts as a refusal.

    A default is a vector that the first look's probes get, and that is uniform or is given for two
    classes. A one-hot vector is a default if all member probes get it and it is wrong for one.
    """
    query_count = int(test.order.looks[0])
    probes = np.flatnonzero(test.order.is_probe[:query_count])
    probes = probes[answers.get_known_label_mask(test.labels[test.order.records[probes]])]
    records = test.order.records[probes]
    labels, is_member = test.labels[records], ~test.is_control[records]
    labels = answers.grouping.groups[labels] if answers.grouping else labels
    for vector in answers.vectors[probes]:
        has_vector = (answers.vectors[probes] == vector).all(axis=1)
        is_default = len(set(labels[has_vector].tolist())) > 1 or np.ptp(vector) == 0
        if vector.max() in (0, 1):
            is_wrong = labels[is_member] != vector.argmax()
            is_default = has_vector[is_member].all() and is_wrong.any()
        if is_default and (answers.vectors[:query_count] != vector).any():
            return _AnswersWithDefault(**vars(answers), default=vector)
    return answers
