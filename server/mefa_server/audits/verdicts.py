"""Derives an audit's verdict from the results of its looks."""

from mefa.v1 import authentication_pb2 as pb
from mefa.v1 import datasets_pb2
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.jobs_pb2 import Failure
from mefa_server.audits.explanations import describe_losses, explain_verdict
from mefa_server.errors import PreconditionError
from mefa_server.legacy.audits import get_rule_set
from mefa_server.methods import METHODS
from mefa_server.methods.calibrated import (
    MEMORISED_WITH_CONTROLS,
    cap_basis,
    is_influence_significant,
)
from mefa_server.stats.looks import Look, TestResult
from mefa_server.stats.query_order import PowerLosses
from mefa_server.stats.tail import DEFAULT_ALPHA

_MIN_USABLE_ANSWERS = 20  # the number of answers in the first look
_ERROR_BOUNDED_BASES = (
    datasets_pb2.BASIS_SEALED,
    datasets_pb2.BASIS_DECLARED,
    datasets_pb2.BASIS_RECIPIENTS,
)
_TESTED_BASES = (
    *_ERROR_BOUNDED_BASES,
    datasets_pb2.BASIS_UNDECLARED,
    datasets_pb2.BASIS_SHOWN_MEMBERS,
    datasets_pb2.BASIS_LATE_COLUMNS,
    datasets_pb2.BASIS_UNMASKED,
)


def initialize_result(audit: pb.Audit, fingerprint: Fingerprint) -> None:
    """Reset `audit.result` to its basis and, if that basis is tested, to p-values of 1."""
    basis = datasets_pb2.BASIS_SHOWN_MEMBERS if audit.shown_members else fingerprint.basis
    if audit.recipients:
        basis = cap_basis(datasets_pb2.BASIS_RECIPIENTS, fingerprint)
    audit.result.CopyFrom(pb.Result(basis=basis, p_value=1 if basis in _TESTED_BASES else None))
    if get_rule_set(audit).has_difference_test and basis in _TESTED_BASES and not audit.recipients:
        audit.result.difference_p_value = 1


def record_look(audit: pb.Audit, fingerprint: Fingerprint, look: Look) -> None:
    """Append `look` to `audit.result` and update the p-values, or fail on `look.probe_failure`."""
    if (
        look.probe_failure
        and not audit.skip_probes
        and not (_has_strongest_verdict(audit) or _is_difference_significant(audit))
    ):
        _fail_audit(audit, look.probe_failure)
        return
    result, test_result = audit.result, look.result
    scores = {"inference_score": test_result.inference_score if test_result else None}
    if test_result and test_result.p_value is not None:
        result.p_value = min(result.p_value, test_result.p_value)
        scores["control_score"] = test_result.control_score
    if test_result and (influence := test_result.influence) and not _is_convicted(audit):
        result.influence.CopyFrom(
            pb.Influence(queries=look.queries, family=influence.family, p_value=influence.p_value)
        )
        result.p_value = min(result.p_value, influence.p_value)
    if test_result and (difference := test_result.difference_p_value) is not None:
        if result.HasField("influence"):
            difference = test_result.difference_p_value_after_influence
        field = "difference_p_value" if get_rule_set(audit).has_difference_test else "p_value"
        setattr(result, field, min(getattr(result, field), difference))
    was_suspicious = METHODS[fingerprint.method].has_exact_test and any(
        previous.suspicious for previous in result.looks[-1:]
    )
    result.looks.add(
        queries=look.queries,
        answers=look.answers,
        scored=len(look.scored.queries),
        labels_only=look.scored.labels_only,
        p_value=result.p_value if result.basis in _TESTED_BASES else None,
        difference_p_value=_get_difference_p_value(result),
        suspicious=was_suspicious or bool(test_result and test_result.is_suspicious),
        **scores,
    )
    result.MergeFrom(pb.Result(queries=look.queries, **scores))  # type: ignore[arg-type]
    if test_result:
        _record_details(audit, test_result)


def _record_details(audit: pb.Audit, test_result: TestResult) -> None:
    """Record the newly identified recipients of a trace, or the share of members used."""
    result = audit.result
    if (p_values := test_result.recipient_p_values) is not None:
        identified = {recipient.name for recipient in result.recipients}
        for name, p_value in zip(audit.recipients, p_values.tolist(), strict=True):
            if p_value <= audit.alpha and name not in identified:
                result.recipients.add(name=name, p_value=p_value, queries=result.queries)
    # The share counts the answers that stand out one by one, which a stable model's do not.
    has_share = _is_convicted(audit) and not is_influence_significant(audit)
    if (bound := test_result.share_lower_bound) is not None and has_share:
        result.share.CopyFrom(pb.Share(lower_bound=bound, estimate=test_result.share_estimate))


def has_any_evidence(audit: pb.Audit) -> bool:
    """Return whether a test has given a p-value below 1, or the audit has no test."""
    return audit.result.p_value < 1 or _get_difference_p_value(audit.result) not in (None, 1)


def is_verdict_final(audit: pb.Audit) -> bool:
    """Return whether the audit needs no more answers, regardless of its budget."""
    continues = audit.keep_going or audit.recipients  # A trace may identify more recipients.
    return audit.HasField("failure") or (_has_strongest_verdict(audit) and not continues)


def update_verdict(
    audit: pb.Audit,
    fingerprint: Fingerprint,
    query_limit: int,
    losses: PowerLosses,
    answer_count: int,
) -> None:
    """Set the audit's verdict, notes and explanation, or fail it if too few answers are usable.

    Args:
        audit: The audit, with its looks recorded.
        fingerprint: The audit's fingerprint.
        query_limit: The size of the last look within the budget.
        losses: The counts of records that weigh against a conviction.
        answer_count: The number of answers at the latest look, excluding answers to probes.
    """
    if audit.HasField("failure"):
        return
    result = audit.result
    latest = result.looks[-1] if result.looks else pb.Look()
    rules, is_budget_spent = get_rule_set(audit), latest.queries >= query_limit
    is_tested = rules.has_difference_test and result.basis in _TESTED_BASES
    # Which answers are scored depends on their labels, so it must not decide an auditor's outcome.
    is_label_free = audit.by_auditor and rules.hides_labels_from_auditors
    usable_count = answer_count if is_label_free else latest.scored
    if _is_convicted(audit) and result.basis in _ERROR_BOUNDED_BASES:
        result.verdict = pb.VERDICT_TRAINED
    elif _has_strongest_verdict(audit) or (
        is_budget_spent and (_is_difference_significant(audit) if is_tested else latest.suspicious)
    ):
        result.verdict = pb.VERDICT_SUSPECTED
    elif not is_budget_spent:
        result.verdict = pb.VERDICT_UNDECIDED
    elif usable_count >= min(_MIN_USABLE_ANSWERS, latest.queries - latest.answers):
        result.verdict = pb.VERDICT_NO_EVIDENCE
    else:
        _fail_audit(
            audit,
            f"Apart from probes, the suspect answered {usable_count} of "
            f"{latest.queries:,} queries, too few for any verdict. Find out why it "
            "refuses them, and start a new audit.",
        )
        return
    del result.detectable[:]
    # The forecast was computed at the default alpha.
    forecast_applies = audit.alpha >= DEFAULT_ALPHA or not rules.checks_forecast_alpha
    forecast_applies &= not (losses.discounted_count and rules.checks_forecast_losses)
    if result.verdict == pb.VERDICT_NO_EVIDENCE and forecast_applies and not audit.recipients:
        field = "label_queries" if latest.labels_only else "queries"
        reached = [
            forecast
            for forecast in fingerprint.forecast
            if 0 < getattr(forecast, field) <= latest.answers
        ]
        result.detectable.extend(reached)
    if rules.has_notes:
        is_only_suspicious = is_tested and latest.suspicious and not _is_convicted(audit)
        result.notes[:] = [MEMORISED_WITH_CONTROLS] if is_only_suspicious else []
        result.notes.extend(describe_losses(losses) if is_tested else [])
    result.explanation = explain_verdict(audit, fingerprint)


def _get_difference_p_value(result: pb.Result) -> float | None:
    return result.difference_p_value if result.HasField("difference_p_value") else None


def _is_difference_significant(audit: pb.Audit) -> bool:
    """Return whether the difference test shows that members and controls are treated differently.

    This does not stop the audit, because more answers may give a stronger verdict.
    """
    return (
        audit.result.HasField("difference_p_value")
        and audit.result.difference_p_value <= audit.alpha
    )


def _is_convicted(audit: pb.Audit) -> bool:
    return audit.result.basis in _TESTED_BASES and audit.result.p_value <= audit.alpha


def _has_strongest_verdict(audit: pb.Audit) -> bool:
    """Return whether the audit has reached the strongest verdict that its basis allows."""
    if audit.result.basis == datasets_pb2.BASIS_NO_CONTROLS:
        return any(look.suspicious for look in audit.result.looks[-1:])
    return _is_convicted(audit)


def _fail_audit(audit: pb.Audit, message: str) -> None:
    audit.ClearField("result")
    audit.failure.CopyFrom(Failure(status=PreconditionError.status, message=message))
