"""Handlers of the unary requests on audits."""

import json
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.file_traces_pb2 import FileTraceHeader
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.monitors_pb2 import MonitorSettings
from mefa.v1.predictions_pb2 import Predictions
from mefa_server import limits
from mefa_server.audits import auditors
from mefa_server.audits.auditors import FAILED_AUDIT_MESSAGE
from mefa_server.audits.groups import allocate_group_alpha
from mefa_server.audits.response_buffer import ResponseBuffer, replay_audit
from mefa_server.audits.session import AuditSession, find_unsendable_records
from mefa_server.datasets.resources import (
    format_dataset_title,
    mark_cohorts_queried,
    update_sharing_datasets,
)
from mefa_server.datasets.schemas import get_schema_commitment
from mefa_server.errors import PreconditionError, require_valid_input
from mefa_server.fingerprints import loading
from mefa_server.formats import format_2
from mefa_server.formats.evidence import PLAN_SIGNING_PREFIX, build_audit_plan
from mefa_server.legacy.audits import CURRENT_RULES
from mefa_server.limits import validate_name
from mefa_server.methods import METHODS
from mefa_server.methods.base import UNTRACEABLE_MESSAGE
from mefa_server.pools.losses import count_power_losses
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.query_order import DEFAULT_BUDGET, QueryOrder, QueryPlan
from mefa_server.stats.tail import DEFAULT_ALPHA, MAX_ALPHA, MIN_ALPHA
from mefa_server.storage.catalogue import Catalogue, IdempotencyKey, generate_id
from mefa_server.storage.credentials import Caller, sign_message
from mefa_server.storage.store import Store

_MAX_SUSPECT_KEY_CHARACTERS = 128  # the length of a hexadecimal SHA-512
# Two models' probabilities almost never agree on this many queries, and each query may cost money.
_CONFIRMATION_QUERY_COUNT = 16
_LABEL_CONFIRMATION_QUERY_COUNT = 128  # Two accurate models agree on most labels.

_MAX_PAGE_TOKEN_DIGITS = 9  # A page token is a query id.

# Runs in the transaction that adds an audit, with the tenant locked. It charges a share of the
# audit's `alpha` to a ledger, and returns that share.
type AlphaAllocator = Callable[[Catalogue, pb.Audit], float]


def validate_suspect_key(key: str) -> str:
    """Return `key`, or raise InvalidInputError if it is too long for a `suspect_key`."""
    require_valid_input(
        len(key) <= _MAX_SUSPECT_KEY_CHARACTERS,
        f"`suspect_key` must have at most {_MAX_SUSPECT_KEY_CHARACTERS} characters, got "
        f"{len(key):,}.",
    )
    return key


def confirm_suspect(
    store: Store, tenant: str, request: pb.ConfirmSuspectRequest
) -> pb.ConfirmSuspectResponse:
    """Confirm the suspect by its key, or by its answers to repeated queries.

    A request with neither a matching key nor predictions gets the queries to repeat. If the
    predictions match the stored answers, the request's key becomes the audit's `suspect_key`.

    Raises:
        PreconditionError: The audit has failed or is being answered elsewhere, or the answers
            differ from the stored ones.
    """
    key = validate_suspect_key(request.suspect_key)
    session = AuditSession(store, tenant, request.audit_id)
    if session.audit.HasField("failure"):
        raise PreconditionError(
            session.audit.failure.message,
            auditor_message=FAILED_AUDIT_MESSAGE,
            reason="AUDIT_FAILED",
        )
    if key and key == session.audit.suspect_key and not request.predictions:
        return pb.ConfirmSuspectResponse()
    with store.read(tenant) as catalogue:
        is_unsendable = find_unsendable_records(catalogue, session.loaded)
    queries = session.issue_queries(
        _select_confirmation_queries(session.response_buffer, is_unsendable), request.arrow
    )
    if queries.ids and not request.predictions:
        return pb.ConfirmSuspectResponse(queries=queries)
    query_ids = np.array(queries.ids, np.int64)

    def update_suspect_key(audit: pb.Audit, buffer: ResponseBuffer) -> None:
        if audit.answered and not len(query_ids):
            message = f"Audit {audit.id} is being answered elsewhere. Try again."
            raise PreconditionError(message, auditor_message=message)
        _compare_answers(audit, buffer, query_ids, request.predictions)
        audit.suspect_key = key

    session.apply_change(update_suspect_key)
    return pb.ConfirmSuspectResponse()


def _select_confirmation_queries(buffer: ResponseBuffer, is_unsendable: Bools) -> Ints:
    """Return the ids of the answered queries to repeat.

    Probes and refused queries are the least informative, because any model answers probes correctly
    and any model can refuse. Probes are used only if nothing else is answered, and refused queries
    are selected last.
    """
    ids = np.flatnonzero(buffer.answered & ~is_unsendable[buffer.sequential_test.order.records])
    if not (is_probe := buffer.sequential_test.order.is_probe[ids]).all():
        ids = ids[~is_probe]
    is_refused = np.isnan(buffer.vectors[ids, 0])
    ids = ids[np.argsort(is_refused, kind="stable")]
    are_labels = np.isin(
        np.nan_to_num(buffer.vectors[ids[:_CONFIRMATION_QUERY_COUNT]]), (0, 1)
    ).all()
    return np.sort(
        ids[: _LABEL_CONFIRMATION_QUERY_COUNT if are_labels else _CONFIRMATION_QUERY_COUNT]
    )


def _compare_answers(
    audit: pb.Audit,
    buffer: ResponseBuffer,
    query_ids: Ints,
    predictions: Sequence[Predictions],
) -> None:
    """Raise unless `predictions` answer exactly `query_ids` and match the stored answers."""
    buffer.task.check_size(predictions)
    require_valid_input(
        sorted(query for part in predictions for query in part.query_ids) == query_ids.tolist(),
        "Answer each of the queries that ConfirmSuspect gives, once, and no others.",
    )
    stored = np.where(buffer.answered[:, None], buffer.vectors, np.nan)
    for ids, vectors, _ in (buffer.decode_predictions(audit, part) for part in predictions):
        if not buffer.task.are_consistent(vectors, ids, stored, audit.answer_form):
            message = (
                f"This is not the suspect whose answers audit {audit.id} holds, or it does not "
                "answer the same twice: asked some of the queries again, it gave other answers. "
                "Start a new audit."
            )
            raise PreconditionError(message, auditor_message=message, reason="SUSPECT_CHANGED")


def resolve_alpha(request: pb.CreateAuditRequest | MonitorSettings | FileTraceHeader) -> float:
    """Return `request.alpha` or its default, or raise InvalidInputError if it is out of range."""
    alpha = request.alpha if request.HasField("alpha") else DEFAULT_ALPHA
    require_valid_input(
        MIN_ALPHA <= alpha <= MAX_ALPHA,
        f"`alpha` must be a fraction from {MIN_ALPHA} to {MAX_ALPHA}, got {alpha:g}. It bounds "
        "the false-positive probability; for 0.1%, give 0.001.",
    )
    return alpha


def check_budget(max_queries: int, order: QueryOrder) -> None:
    """Raise InvalidInputError if `max_queries` does not reach the first look of `order`."""
    require_valid_input(
        max_queries >= order.looks[0],
        f"`max_queries` must be at least {order.looks[0]} to allow a verdict, got {max_queries}.",
    )


def create_audit(
    store: Store,
    caller: Caller,
    request: pb.CreateAuditRequest,
    allocate_alpha: AlphaAllocator | None = None,
) -> pb.Audit:
    """Create an audit with a signed plan. A retry of `request` returns the same audit.

    With `allocate_alpha` or `request.group`, the audit gets only a share of `request.alpha`.

    Raises:
        InvalidInputError: `alpha`, the budget, the suspect's name or its key is invalid.
        PermissionDeniedError: An auditor requested something that requires an owner token.
        RequestLimitError: The auditor's token has used up its total alpha.
        PreconditionError: A trace has no recipients, the queries would reveal roles, or the audit
            would cause power loss without consent.
    """
    auditors.authorize_trace(caller, request)
    auditors.authorize_power_loss(caller, request.allow_power_loss)
    tenant, scope = caller.tenant, "" if caller.is_owner else f":{caller.token_id}"
    key = IdempotencyKey(request.request_id, request.SerializeToString(), scope)
    alpha = resolve_alpha(request)
    if request.HasField("group"):
        allocate_alpha = partial(allocate_group_alpha, request.group)

    def create_and_store() -> pb.Audit:
        loaded = loading.load_fingerprint(store, tenant, request.fingerprint_id)
        fingerprint = loaded.fingerprint
        audit = pb.Audit(
            id=generate_id(pb.Audit),
            fingerprint_id=fingerprint.id,
            dataset_id=fingerprint.dataset_id,
            suspect=validate_name(request.suspect),
            suspect_key=validate_suspect_key(request.suspect_key),
            alpha=alpha,
            max_queries=request.max_queries if request.HasField("max_queries") else DEFAULT_BUDGET,
            skip_probes=request.skip_probes,
            keep_going=request.keep_going,
            token_id=caller.token_id,
            by_auditor=not caller.is_owner,
            rules=CURRENT_RULES,
            allow_power_loss=request.allow_power_loss,
            upgraded_order=loaded.sequential_tests.upgraded_order,
            recipients=_get_recipients(store, tenant, fingerprint) if request.trace else (),
        )
        test = loaded.sequential_tests.get_test(audit)
        check_budget(audit.max_queries, test.order)
        with store.write(tenant) as catalogue:
            catalogue.lock_tenant()
            catalogue.get(Fingerprint, audit.fingerprint_id, lock=True)
            cohorts = mark_cohorts_queried(catalogue, loaded.pool_metadata.cohort_ids)
            if audit.recipients or any(cohort.controls for cohort in cohorts):
                _reject_role_revealing_queries(catalogue, loaded)
            _require_allow_power_loss(catalogue, store, loaded, audit, test.plan)
            for cohort in cohorts if fingerprint.independent_changes else ():
                cohort.has_independent_changes = True
                catalogue.update(cohort)
            # A caching suspect carries one audit's selection of records into later audits.
            audit.independent_changes = any(each.has_independent_changes for each in cohorts)
            if allocate_alpha:
                audit.shared_alpha, audit.alpha = alpha, allocate_alpha(catalogue, audit)
            if audit.by_auditor:
                auditors.charge_alpha(catalogue, audit, fingerprint, cohorts)
            audit.shown_members = METHODS[fingerprint.method].has_exact_test and any(
                cohort.controls and cohort.has_exposed_roles for cohort in cohorts
            )
            audit = replay_audit(audit, fingerprint, test)
            with update_sharing_datasets(catalogue, cohorts) as datasets:
                for each in datasets:
                    each.audits += 1
            catalogue.add(audit, parent_id=audit.fingerprint_id, request=key)
            _sign_plan(catalogue, audit, loaded, catalogue.get(Dataset, audit.dataset_id))
        return audit

    return store.create_idempotently(tenant, pb.Audit, key, create_and_store)


def _sign_plan(
    catalogue: Catalogue, audit: pb.Audit, loaded: loading.LoadedFingerprint, dataset: Dataset
) -> None:
    """Sign the plan of `audit`, and store it in `audit.plan`.

    Call this in the transaction that has just added the audit, which sets its creation time.
    """
    dataset_commitment = get_schema_commitment(dataset, loaded.fingerprint.schema)
    statement = json.dumps(build_audit_plan(audit, loaded.commitment, dataset_commitment))
    audit.plan.statement = statement
    audit.plan.signature = sign_message(
        catalogue.connection, PLAN_SIGNING_PREFIX, statement.encode()
    )
    catalogue.update(audit)


def _get_recipients(store: Store, tenant: str, fingerprint: Fingerprint) -> list[str]:
    if not (recipients := list(store.get(tenant, Dataset, fingerprint.dataset_id).recipients)):
        raise PreconditionError(UNTRACEABLE_MESSAGE)
    return recipients


def _reject_role_revealing_queries(catalogue: Catalogue, loaded: loading.LoadedFingerprint) -> None:
    """Raise PreconditionError if a version 0.1.0 fingerprint's queries would reveal roles."""
    method, arrays = METHODS[loaded.fingerprint.method], loaded.sequential_tests.artifacts.arrays
    if not method.has_exact_test and arrays.is_scored is None:
        problem = "are members alone. A suspect that remembers them"
    elif catalogue.list_attachments(loaded.fingerprint.id, format_2.UNMASKED_ATTACHMENT):
        problem = "carry rare values. A suspect with only a list of the released ones"
    elif catalogue.list_attachments(loaded.fingerprint.id, format_2.OTHER_LINEUP_ATTACHMENT):
        problem = "have a line-up of their own. A suspect that remembers both line-ups"
    else:
        return
    raise PreconditionError(
        f"Version 0.1.0 built this fingerprint, and its queries {problem} could tell which records "
        "were withheld. Build it again.",
        auditor_message="This fingerprint takes no new audits. Ask the owner to build it again.",
    )


def _require_allow_power_loss(
    catalogue: Catalogue,
    store: Store,
    loaded: loading.LoadedFingerprint,
    audit: pb.Audit,
    plan: QueryPlan,
) -> None:
    """Raise PreconditionError if the audit would cause power loss without `allow_power_loss`.

    Power is lost if the audit skips, within its budget, records that other audits can query.
    """
    if audit.allow_power_loss or not plan.penalizes_unknown:
        return
    query_limit = int(
        plan.sent_order.looks[plan.sent_order.looks.searchsorted(audit.max_queries, "right") - 1]
    )
    is_reached = np.zeros(len(plan.is_missing), bool)
    is_reached[plan.sent_order.records[:query_limit]] = is_reached[
        plan.get_skipped_records(query_limit)
    ] = True
    is_skipped = is_reached & (plan.is_missing | find_unsendable_records(catalogue, loaded))
    losses = count_power_losses(
        catalogue, store.files, loaded.fingerprint, loaded.pool_metadata, is_skipped
    )
    # A dataset with neither controls nor recipients has no test that could lose power.
    for dataset, count in (each for each in losses if each[0].controls or each[0].recipients):
        raise PreconditionError(
            f"This audit would skip up to {count:,} deleted or changed records that "
            f"{format_dataset_title(dataset)} holds. They would then count against a conviction in "
            "every later audit of that version. Audit that version, which covers copies of this "
            "one too; or build the fingerprint with independent_changes=True if the changes did "
            "not depend on the release; or accept the loss with allow_power_loss=True.",
            auditor_message="This audit would weaken the owner's other audits. Ask the owner "
            "which fingerprint to use.",
            reason="POWER_LOSS",
        )


def raise_budget(store: Store, caller: Caller, request: pb.RaiseBudgetRequest) -> pb.Audit:
    """Raise the audit's budget to `request.max_queries`, and return the updated audit."""
    auditors.authorize_power_loss(caller, request.allow_power_loss)

    def update_budget(audit: pb.Audit, buffer: ResponseBuffer) -> None:
        require_valid_input(
            request.max_queries >= audit.max_queries,
            f"`max_queries` is already {audit.max_queries:,} and can only be raised, got "
            f"{request.max_queries:,}.",
        )
        audit.max_queries = request.max_queries
        audit.allow_power_loss |= request.allow_power_loss
        with store.read(caller.tenant) as catalogue:
            _require_allow_power_loss(
                catalogue, store, session.loaded, audit, buffer.sequential_test.plan
            )

    session = AuditSession(store, caller.tenant, request.id)
    session.apply_change(update_budget)
    return session.audit


def list_queries(
    store: Store, tenant: str, request: pb.ListQueriesRequest
) -> pb.ListQueriesResponse:
    """Return one page of the audit's unanswered queries, and count them as disclosed."""
    session, page_token = AuditSession(store, tenant, request.audit_id), request.page_token or "0"
    require_valid_input(
        page_token.isascii() and page_token.isdigit() and len(page_token) <= _MAX_PAGE_TOKEN_DIGITS,
        "`page_token` is not a page token that this server issued.",
    )
    ids = session.response_buffer.get_unanswered_ids(session.audit)
    ids = ids[ids >= int(page_token)]
    queries = session.issue_queries(ids[: request.page_size or limits.MAX_PAGE_SIZE], request.arrow)
    remaining_ids = ids[len(queries.ids) :]
    return pb.ListQueriesResponse(
        queries=queries, next_page_token=str(remaining_ids[0]) if len(remaining_ids) else ""
    )
