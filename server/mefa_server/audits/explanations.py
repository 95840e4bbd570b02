"""Classifies and explains a stored verdict. The audit is never tested again."""

from dataclasses import dataclass
from typing import Literal

from mefa.v1 import authentication_pb2 as pb
from mefa.v1 import datasets_pb2
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.data.table import format_values
from mefa_server.legacy.audits import get_rule_set
from mefa_server.methods import METHODS
from mefa_server.methods.calibrated import is_influence_significant
from mefa_server.pools.masking import get_masked_columns
from mefa_server.stats.query_order import PowerLosses

Outcome = Literal[
    "unfinished",
    "nothing",
    "near_miss",
    "copy_named",
    "knows_better",
    "fitted",  # a conviction by the influence test
    "any_difference",  # the meaning of a conviction under the rules of version 0.1.0
    "treated_differently",
    "memorised",
    "confident",
    "like_own_model",
]

_NEAR_MISS_P_VALUE = 0.05  # the conventional significance level

_NEAR_MISS_ALPHA_FACTOR = 2  # applies if alpha is itself close to that level

_UNTESTED_OUTCOMES: dict[int, Outcome] = {
    datasets_pb2.BASIS_PAPER_METHOD: "confident",
    datasets_pb2.BASIS_OWN_MODEL: "like_own_model",
}


@dataclass(frozen=True)
class LeadingTest:
    """The test that gave the verdict or, if neither did, the one with the smaller p-value."""

    p_value: float
    is_difference: bool
    significant_query_count: (
        int  # the query count at which the p-value first reached alpha, or 0 if it never did
    )


def classify_outcome(audit: pb.Audit) -> Outcome:
    """Return the outcome that selects the wording for the audit's stored verdict."""
    result, leading = audit.result, get_leading_test(audit)
    if result.verdict == pb.VERDICT_UNDECIDED:
        return "unfinished"
    if result.verdict == pb.VERDICT_NO_EVIDENCE:
        is_near_miss = leading.p_value <= max(
            _NEAR_MISS_P_VALUE, _NEAR_MISS_ALPHA_FACTOR * audit.alpha
        )
        return "near_miss" if is_near_miss else "nothing"
    if result.recipients:
        return "copy_named"
    if not leading.significant_query_count:
        return _UNTESTED_OUTCOMES.get(result.basis, "memorised")
    if leading.is_difference:
        return "treated_differently"
    if is_influence_significant(audit):
        return "fitted"
    return "knows_better" if get_rule_set(audit).has_difference_test else "any_difference"


def get_leading_test(audit: pb.Audit) -> LeadingTest:
    """Return the main test, unless it missed alpha and the difference test came closer."""
    main_p_values, difference_p_values = (
        get_running_p_values(audit, is_difference=each) for each in (False, True)
    )
    min_main, min_difference = (
        min(each.values(), default=1.0) for each in (main_p_values, difference_p_values)
    )
    is_difference = min_main > audit.alpha and min_difference < min_main
    chosen = difference_p_values if is_difference else main_p_values
    return LeadingTest(
        min_difference if is_difference else min_main,
        is_difference,
        next((queries for queries, p_value in chosen.items() if p_value <= audit.alpha), 0),
    )


def get_running_p_values(audit: pb.Audit, *, is_difference: bool) -> dict[int, float]:
    """Return the running p-value of the main or the difference test, by each look's query count."""
    field: Literal["difference_p_value", "p_value"]
    field = "difference_p_value" if is_difference else "p_value"
    looks = audit.result.looks
    return {look.queries: getattr(look, field) for look in looks if look.HasField(field)}


def explain_verdict(audit: pb.Audit, fingerprint: Fingerprint) -> str:
    """Return the plain-language explanation of the audit's verdict."""
    result = audit.result
    if result.verdict == pb.VERDICT_UNDECIDED:
        return "More answers are needed."
    if result.verdict == pb.VERDICT_NO_EVIDENCE:
        return _explain_no_evidence(audit, fingerprint)
    return METHODS[fingerprint.method].explain_result(audit, fingerprint)


def describe_losses(losses: PowerLosses) -> list[str]:
    """Return a note for each kind of record that counted against a conviction."""
    causes = {
        "this version has deleted or changed them": losses.missing_count,
        "an audit of another version skipped them, or they were changed or erased after the "
        "fingerprint was built": losses.discounted_count,
    }
    return [
        f"{count:,} records counted against a conviction, because {cause}."
        for cause, count in causes.items()
        if count
    ]


def _explain_no_evidence(audit: pb.Audit, fingerprint: Fingerprint) -> str:
    result = audit.result
    copies = f"any of the {len(audit.recipients)} recipients' copies"
    sought = copies if audit.recipients else METHODS[fingerprint.method].alternative_hypothesis
    text = f"{result.looks[-1].answers:,} answers show no sign of {sought}."
    if classify_outcome(audit) == "near_miss":
        leading = get_leading_test(audit)
        hint = "different treatment of the released records" if leading.is_difference else sought
        text = (
            f"{result.looks[-1].answers:,} answers point to {hint} (p = {leading.p_value:.1e}), "
            f"but fall short of the {audit.alpha:g} that a finding needs."
        )
    text += " That does not clear the suspect."
    if detectable_families := ", ".join(forecast.family for forecast in result.detectable):
        text += (
            f" Simulated suspects of these families were caught within as many: "
            f"{detectable_families}. One "
            "with other settings, such as stronger regularisation, may not be."
        )
    if masked := get_masked_columns(fingerprint.masks, fingerprint.trace_queries):
        text += (
            f" Queries hid the rare values of {format_values(masked)}, and with them any training "
            "that shows only through those. A fingerprint with mask_rare_values=False sends them, "
            "for a verdict of at most SUSPECTED."
        )
    if audit.independent_changes:
        text += " Deletions and corrections were declared independent of the release."
    max_queries = fingerprint.trace_queries if audit.recipients else fingerprint.queries
    if result.queries < max_queries:
        text += f" The budget can be raised to {max_queries:,} queries."
    return text
