"""What an auditor may see and do.

Every response and error for an auditor is built from an allowlist. Anyone who learns the roles can
fabricate answers that convict. An auditor chooses its answers freely, so any value that depends on
them can be made to reveal one record's role or label.
"""

import struct
from typing import Any

from google.protobuf.message import Message

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.jobs_pb2 import Failure
from mefa_server import errors
from mefa_server.errors import PermissionDeniedError, RequestLimitError
from mefa_server.formats.cohorts import SPENT_ALPHA_ATTACHMENT, Cohort
from mefa_server.methods import METHODS
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.credentials import Caller

_ALL_FIELDS = None
# Unlisted message types and unlisted fields are cleared.
_VISIBLE_FIELDS: dict[str, tuple[str, ...] | None] = {
    "CreateAuditResponse": ("audit",),
    "GetAuditResponse": ("audit",),
    "ListAuditsResponse": ("audits", "next_page_token"),
    "RaiseBudgetResponse": ("audit",),
    "ListQueriesResponse": ("queries", "next_page_token"),
    "ConfirmSuspectResponse": ("queries",),
    "AuthenticateResponse": ("audit", "queries"),
    "GetFingerprintResponse": ("fingerprint",),
    "ListFingerprintsResponse": ("fingerprints", "next_page_token"),
    "GetPublicKeyResponse": ("public_key",),
    "ApplyMonitorResponse": ("monitor",),
    "GetMonitorResponse": ("monitor",),
    "ListMonitorsResponse": ("monitors", "next_page_token"),
    "RunRoundResponse": ("queries", "end"),
    "ListAlertsResponse": ("alerts",),
    "RoundEnd": ("outcome", "monitor", "wait_seconds"),
    "Monitor": (
        "id", "create_time", "name", "fingerprint_id", "dataset_id", "settings", "token_id",
        "by_auditor", "audit_count", "spent_alpha", "current_audit_id", "latest_round",
        "convicting_audit_id", "next_round_time", "failure_count", "consecutive_failure_count",
        "failure", "alert_count", "pending_alert_count",
    ),
    "Round": ("number", "end_time", "audit_id", "verdict", "audited", "suspect_key"),
    "Alert": ("id", "number", "create_time", "kind", "round", "failure"),
    "MonitorSettings": _ALL_FIELDS,
    "Audit": (
        "id", "create_time", "fingerprint_id", "dataset_id", "suspect", "suspect_key", "alpha",
        "max_queries", "skip_probes", "keep_going", "token_id", "by_auditor", "plan", "rules",
        "answer_form", "answered", "unanswered", "result", "failure", "monitor_id", "shared_alpha",
    ),
    "Result": ("verdict", "basis", "queries"),
    "Failure": ("status",),
    "Fingerprint": (
        "id", "create_time", "dataset_id", "method", "schema", "basis", "queries", "commitment",
        "name",
    ),
    "Schema": ("features", "label", "classes", "task"),
    "AnswerForm": _ALL_FIELDS,
    "Column": _ALL_FIELDS,
    "Queries": _ALL_FIELDS,
    "SignedPlan": _ALL_FIELDS,
    "ServerReflectionResponse": _ALL_FIELDS,
}  # fmt: skip

# These errors describe only the caller's own request or token.
_VISIBLE_ERRORS = (
    errors.InvalidInputError,
    errors.ConflictError,
    errors.NotFoundError,
    errors.RequestLimitError,
    errors.UnauthenticatedError,
    errors.PermissionDeniedError,
    errors.BusyError,
    errors.IdleTimeoutError,
)
_OUTAGE_STATUSES = ("UNAVAILABLE", "DATA_LOSS")  # Their messages are constants.
FAILED_AUDIT_MESSAGE = (
    "The answers allow no verdict: the suspect got the probes wrong, or answered too few queries. "
    "Check the class order, the column order and any scaling that it expects, and start a new "
    "audit. The owner has the details."
)
_EXPLANATIONS = {
    pb.VERDICT_UNDECIDED: "More answers are needed.",
    pb.VERDICT_NO_EVIDENCE: "The budget is spent with no finding. That does not clear the suspect.",
    pb.VERDICT_SUSPECTED: "There are signs that fall short of proof. The owner has the details.",
    pb.VERDICT_TRAINED: "Its answers depend on the released records. The owner has the details.",
}

# Verdicts reveal almost nothing to an auditor before its first finding. The probability that an
# auditor who knows no role ever gets a finding is therefore at most the sum of its audits' alphas,
# which this constant limits.
MAX_TOTAL_ALPHA = 0.05


def redact_message(message: Any) -> None:
    """Clear every field of `message` that an auditor may not see. This is idempotent."""
    visible = _VISIBLE_FIELDS.get(message.DESCRIPTOR.name, ())
    if visible is _ALL_FIELDS:
        return
    message.DiscardUnknownFields()
    for field, value in message.ListFields():
        if field.name not in visible:
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                redact_message(part)
    if isinstance(message, pb.Result):
        message.explanation = _EXPLANATIONS[message.verdict]
    elif isinstance(message, Failure):
        message.message = FAILED_AUDIT_MESSAGE


def redact_error(error: Exception, failure: Failure) -> str:
    """Return the error message that an auditor receives instead of `failure.message`."""
    if isinstance(error, _VISIBLE_ERRORS):
        return failure.message
    if isinstance(error, errors.ServiceError) and error.auditor_message:
        return error.auditor_message
    if failure.status in _OUTAGE_STATUSES:
        return failure.message
    return f"The server cannot serve this call ({failure.status}). Ask the data's owner."


def authorize_trace(caller: Caller, request: pb.CreateAuditRequest) -> None:
    """Raise PermissionDeniedError if an auditor requests a trace."""
    if request.trace and not caller.is_owner:
        raise PermissionDeniedError(
            "A trace needs an owner's token: it queries members that audits leave out."
        )


def authorize_power_loss(caller: Caller, allow_power_loss: bool) -> None:
    """Raise PermissionDeniedError if an auditor sets `allow_power_loss`."""
    if allow_power_loss and not caller.is_owner:
        raise PermissionDeniedError(
            "`allow_power_loss` needs an owner's token: it weakens the owner's other audits."
        )


def charge_alpha(
    catalogue: Catalogue, audit: pb.Audit, fingerprint: Fingerprint, cohorts: list[Cohort]
) -> None:
    """Charge `audit.alpha` to the auditor's token, in each of `cohorts` that has controls.

    The tenant must be locked.

    Raises:
        PermissionDeniedError: The method's verdicts would reveal which records are members.
        RequestLimitError: The token's total would exceed `MAX_TOTAL_ALPHA`.
    """
    for cohort in (each for each in cohorts if each.controls):
        if not METHODS[fingerprint.method].has_exact_test:
            raise PermissionDeniedError(
                "This method needs an owner's token: it scores only members, so its verdicts "
                "would reveal which records are members."
            )
        attachment_name = SPENT_ALPHA_ATTACHMENT.format(audit.token_id)
        spent_alpha = sum(
            struct.unpack("<d", each)[0]
            for each in catalogue.list_attachments(cohort.id, attachment_name)
        )
        if round(spent_alpha + audit.alpha, 12) > MAX_TOTAL_ALPHA:
            raise RequestLimitError(
                f"The alphas of an auditor's audits of these records may add up to "
                f"{MAX_TOTAL_ALPHA}, and this token has used {spent_alpha:.3g}. Give a "
                "smaller alpha, or ask the owner for a new token."
            )
        catalogue.add_attachment(
            cohort.id, attachment_name, struct.pack("<d", spent_alpha + audit.alpha), replace=True
        )
