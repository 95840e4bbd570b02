"""The calibrated method's sequential tests, for audits and for traces."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from mefa_server.methods.calibrated.influence import InfluenceTest
from mefa_server.methods.calibrated.label_dependence import is_label_dependent
from mefa_server.stats import tail
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.looks import Answers, Look, TestResult
from mefa_server.stats.query_order import MatchedRecords
from mefa_server.stats.tail import MAX_ALPHA, MatchedSets
from mefa_server.tasks.scoring import ScoredTest, Scores

SHARE_BOUND_ALPHA = 0.05  # Results state the bound with 95% confidence.
# Log odds above which a record is flagged. The first flags more members, the second fewer controls.
_LOG_ODDS_THRESHOLDS = (0.0, 2.0)

# The second statistic targets a suspect that trained on this fraction of the members, which the
# plain log odds are slow to detect.
_SMALL_SHARE = 0.15
# Required to estimate the share, since a suspect may refuse exactly the members that it never saw.
_MIN_ANSWERED_FRACTION = 0.95
# Fractions of a look's alpha. Most goes to the typical suspect, since the other kinds give strong
# evidence.
_LOG_ODDS_WEIGHT, _SMALL_SHARE_WEIGHT, _REVERSED_WEIGHT = 0.7, 0.2, 0.1
_REFUSALS_WEIGHT = 0.2  # Taken from all three if the suspect has refused any query.


def compute_min_trained_count(
    log_odds: Floats, is_control: Bools, control_share: float, looks: int
) -> int:
    """Return a lower bound on the number of members that the suspect trained on.

    The bound holds at all looks simultaneously with probability 1 - `SHARE_BOUND_ALPHA`.

    A member that was not trained on is no more likely to be flagged than a control, and controls
    are the fraction `control_share` of the line-up. The flagged controls therefore limit how many
    flagged members chance can explain, and the rest were trained on. The limit is a negative
    binomial quantile, Bonferroni-corrected for the looks and thresholds.
    """
    confidence, trained = 1 - SHARE_BOUND_ALPHA / looks / len(_LOG_ODDS_THRESHOLDS), 0
    for threshold in _LOG_ODDS_THRESHOLDS:
        members, controls = np.bincount(is_control[log_odds > threshold], minlength=2)
        # For each count of members, whether one more control would almost certainly have been
        # flagged with that many.
        is_excess = (
            scipy.special.nbdtr(np.arange(members), controls + 1, control_share) >= confidence
        )
        trained = max(trained, int(is_excess.sum()))
    return trained


# Takes the mask of the pool's withheld records, and returns whether a low p-value may convict.
type ConvictionCondition = Callable[[Bools], bool]


@dataclass(frozen=True, kw_only=True)
class CalibratedTest(ScoredTest):
    """A permutation test of members against controls, followed by the label dependence check."""

    is_control: Bools  # Indexed by pool record.
    control_share: float  # The controls' fraction of the line-up, in the cohort where it is lowest.
    # Whether records have near duplicates, so that a good prediction does not imply training on
    # that record.
    contains_near_duplicates: bool = False
    alpha: float = MAX_ALPHA  # P-values well above this may be reported as 1, which is faster.
    influence: InfluenceTest | None = None

    def evaluate_look(self, answers: Answers, size: int, earlier: Look | None = None) -> Look:
        """Test the look, and then check label dependence, which can only withdraw a conviction."""
        look = super().evaluate_look(answers, size, earlier)
        if look.result and self.influence and size == self.influence.look_size:
            # It takes the reversed-residual test's share of this look and of all later ones.
            share = _REVERSED_WEIGHT * float(np.mean(self.plan.order.looks >= size))
            influence = self.influence.run_test(answers, 1 / share)
            look = replace(look, result=replace(look.result, influence=influence))
        if look.result is None or look.result.p_value in (None, 1):
            return look
        condition = self.create_condition(answers, look)
        return replace(look, result=self.apply_condition(look.result, condition))

    def create_condition(self, answers: Answers, look: Look) -> ConvictionCondition:
        """Return the label dependence test for the answers of `look`, including those to probes."""
        size, scores = look.queries, look.scored.scores
        records = self.order.records[:size]
        is_usable = answers.get_answered_mask(size) & answers.get_known_label_mask(
            self.labels[records]
        )
        queries = self.filter_counted_queries(np.flatnonzero(is_usable))
        terms = self.scorer.build_answer_terms(records[queries], *answers.take(queries))
        if terms is None:
            return lambda is_withheld: True
        assert scores  # A look has a result only if it has scores.
        scored = records[look.scored.queries]

        def is_met(is_withheld: Bools) -> bool:
            is_included = ~is_withheld[scored]
            is_memorised = self.scorer.has_memorised(scored[is_included], scores.take(is_included))
            return is_label_dependent(terms, ~is_withheld[records[queries]], is_memorised)

        return is_met

    def apply_condition(self, result: TestResult, condition: ConvictionCondition) -> TestResult:
        """Return `result`, with its conviction withdrawn unless `condition` holds.

        A difference that fails the condition shows only that members are treated differently.
        """
        if condition(self.is_control):
            return result
        assert result.p_value is not None
        assert result.difference_p_value is not None
        return replace(
            result,
            p_value=1,
            difference_p_value=min(result.p_value, result.difference_p_value),
            difference_p_value_after_influence=min(
                result.p_value, result.difference_p_value_after_influence
            ),
        )

    def run_test(self, size: int, queries: Ints, scores: Scores) -> TestResult:
        records = self.order.records[queries]
        is_suspicious = self.scorer.has_memorised(records, scores)
        if not self.control_share:
            return TestResult.without_comparison(scores.probability, is_suspicious=is_suspicious)
        sent_queries = self.filter_counted_queries(np.flatnonzero(~self.order.is_probe[:size]))
        matched = self.plan.get_matched_records(size, queries)
        test = self._create_permutation_test(matched)
        p_value = min(
            test(values, weight, self.alpha) for values, weight in _get_test_statistics(scores)
        )
        # A filter that degrades the answers for training rows makes the suspect worse on members,
        # not better.
        difference = test(-scores.residual, _REVERSED_WEIGHT, self.alpha)
        refusals = 1.0
        if len(sent_queries) > len(queries):
            # A filter that refuses training rows is detected by which queries it refuses.
            refused = np.isin(sent_queries, queries, invert=True).astype(np.float32)
            refusals = self._create_permutation_test(
                self.plan.get_matched_records(size, sent_queries)
            )(refused, _REFUSALS_WEIGHT, MAX_ALPHA)
            p_value /= 1 - _REFUSALS_WEIGHT
            difference = min(refusals, difference / (1 - _REFUSALS_WEIGHT))
        # A member whose near duplicate was trained on would appear trained on, and a control has no
        # such duplicate.
        has_share = min(p_value, difference) <= self.alpha and not self.contains_near_duplicates
        bound, estimate = (
            self._compute_share(sent_queries, records, matched, scores)
            if has_share
            else (0.0, None)
        )
        return TestResult(
            scores=scores.probability,
            is_suspicious=is_suspicious,
            is_withheld=self.is_control[records],
            p_value=p_value,
            difference_p_value=difference,
            share_lower_bound=bound,
            share_estimate=estimate,
            difference_p_value_after_influence=min(refusals / (1 - _REVERSED_WEIGHT), 1),
        )

    def compute_reverse_p_value(self, look: Look) -> float:
        """Return a p-value for the suspect predicting controls better than members.

        It covers `look` alone, and is not corrected for other looks.
        """
        if look.scored.scores is None:
            return 1.0
        test = self._create_permutation_test(
            self.plan.get_matched_records(look.queries, look.scored.queries)
        )
        return test(-look.scored.scores.residual, len(self.plan.order.looks), MAX_ALPHA)

    def _create_permutation_test(
        self, matched: MatchedRecords
    ) -> Callable[[Floats, float, float], float]:
        """Return a permutation test of `matched`, with a weighted Bonferroni correction.

        The test takes the scores, their fraction of the look's alpha, and `alpha`.
        """
        is_control, look_count = self.is_control[matched.records], len(self.plan.order.looks)
        sets = MatchedSets(is_control, matched.cohort_sizes)
        return lambda values, weight, alpha: sets.compute_p_value(
            matched.impute_scores(values, is_control), look_count / weight, alpha
        )

    def _compute_share(
        self, sent_queries: Ints, records: Ints, matched: MatchedRecords, scores: Scores
    ) -> tuple[float, float | None]:
        """Bound and, if possible, estimate the share of queried members used in training."""
        member_count = np.count_nonzero(~self.is_control[self.order.records[sent_queries]])
        is_control = self.is_control[records]
        # A control with no answer counts as flagged.
        gap_count = np.count_nonzero(self.is_control[matched.records]) - np.count_nonzero(
            is_control
        )
        trained_count = compute_min_trained_count(
            np.append(scores.log_odds, np.full(gap_count, np.inf)),
            np.append(is_control, np.ones(gap_count, bool)),
            self.control_share,
            len(self.plan.order.looks),
        )
        is_partial = np.count_nonzero(~is_control) < _MIN_ANSWERED_FRACTION * member_count
        if matched.has_gaps or is_partial:
            return trained_count / member_count, None
        return trained_count / member_count, self.scorer.estimate_share(records, scores, is_control)


def _get_test_statistics(scores: Scores) -> list[tuple[Floats, float]]:
    """Return the scores that should be high for members, each with its fraction of alpha."""
    # The log likelihood ratio if the suspect trained on only a few of the members.
    small_share_log_ratio = np.log(1 - _SMALL_SHARE + _SMALL_SHARE * np.exp(scores.log_odds))
    return [(scores.log_odds, _LOG_ODDS_WEIGHT), (small_share_log_ratio, _SMALL_SHARE_WEIGHT)]


@dataclass(frozen=True, kw_only=True)
class TracingTest(CalibratedTest):
    """A test of each recipient's copy against the random subset of members that it omits."""

    omitted: Bools  # [recipient, pool record]
    omission_rates: Floats  # Each pool record's probability of being omitted from a copy.

    def filter_counted_queries(self, queries: Ints) -> Ints:
        # Every copy lacks the controls, so they are not scored. They are still queried, or a cache
        # could identify them.
        queries = self.plan.filter_counted_queries(queries)
        return queries[~self.is_control[self.order.records[queries]]]

    def run_test(self, size: int, queries: Ints, scores: Scores) -> TestResult:
        """Compute each copy's exact p-value, Bonferroni-corrected for looks, copies and scores."""
        matched = self.plan.get_matched_records(size, queries, eligible_mask=~self.is_control)
        # In pooled copies, the residual also distinguishes a record seen once from one seen twice.
        statistics = scores.log_odds, scores.residual
        test_count = len(statistics) * len(self.plan.order.looks) * len(self.omitted)
        p_values = np.min(
            [self._compute_p_values(matched, statistic, test_count) for statistic in statistics],
            axis=0,
        )
        return TestResult(
            scores=scores.probability,
            is_withheld=self.omitted[p_values.argmin(), self.order.records[queries]],
            p_value=float(p_values.min()),
            recipient_p_values=p_values,
        )

    def apply_condition(self, result: TestResult, condition: ConvictionCondition) -> TestResult:
        assert result.recipient_p_values is not None
        p_values = result.recipient_p_values.copy()
        for copy_index in np.flatnonzero(p_values < 1):
            if not condition(self.is_control | self.omitted[copy_index]):
                p_values[copy_index] = 1
        return replace(result, p_value=float(p_values.min()), recipient_p_values=p_values)

    def _compute_p_values(
        self, matched: MatchedRecords, answered: Floats, test_count: int
    ) -> Floats:
        omitted = self.omitted[:, matched.records]
        # The imputed score of a missing record differs between copies.
        groups = np.split(omitted, len(omitted)) if matched.has_gaps else [omitted]
        return np.concatenate(
            [
                tail.compute_omission_p_values(
                    matched.impute_scores(answered, copies[0]),
                    copies,
                    self.omission_rates[matched.records],
                    test_count,
                )
                for copies in groups
            ]
        )
