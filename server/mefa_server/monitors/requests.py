"""Handlers of the unary requests on monitors and their alerts."""

import hashlib

from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.audits import auditors
from mefa_server.audits.requests import check_budget, resolve_alpha
from mefa_server.datasets.resources import list_dataset_cohorts
from mefa_server.errors import ConflictError, require_valid_input
from mefa_server.fingerprints.loading import LoadedFingerprint, load_fingerprint
from mefa_server.formats.monitors import ALERT_ATTACHMENT, ALERT_ATTACHMENT_PREFIX
from mefa_server.limits import validate_name
from mefa_server.monitors.state import schedule_round
from mefa_server.stats.query_order import DEFAULT_BUDGET
from mefa_server.storage.catalogue import (
    Catalogue,
    IdempotencyKey,
    generate_id,
    list_all_tenants_resources,
)
from mefa_server.storage.credentials import Caller
from mefa_server.storage.store import Store
from mefa_server.tasks.base import LabelledTask

_DAY_SECONDS = 86_400
_DEFAULT_SETTINGS = pb.MonitorSettings(
    interval_seconds=_DAY_SECONDS,
    max_audit_age_seconds=45 * _DAY_SECONDS,  # A monthly retraining always comes sooner.
    max_queries=DEFAULT_BUDGET,
)
_MAX_DURATION_SECONDS = 3_650 * _DAY_SECONDS
_MAX_LISTED_ALERTS = 100


def apply_monitor(
    store: Store, caller: Caller, request: pb.ApplyMonitorRequest
) -> pb.Monitor | None:
    """Create the monitor `request.name`, or replace its settings and its fingerprint.

    The monitor belongs to the dataset, so its ledger and alerts outlive any one fingerprint.

    Returns:
        The monitor, or None with `request.validate_only`.

    Raises:
        InvalidInputError: The name or a setting is invalid.
        PermissionDeniedError: An auditor has set `allow_power_loss`.
        ConflictError: The existing monitor has spent part of another `alpha`, or is of other data.
    """
    require_valid_input(validate_name(request.name).strip(), "A monitor needs a `name`.")
    auditors.authorize_power_loss(caller, request.settings.allow_power_loss)
    loaded = load_fingerprint(store, caller.tenant, request.fingerprint_id)
    settings = _resolve_settings(request, loaded)
    if request.HasField("empty_predictions"):
        require_valid_input(
            isinstance(loaded.task, LabelledTask) and not request.empty_predictions.query_ids,
            "`empty_predictions` must have no queries, and needs a fingerprint with a label.",
        )
        loaded.task.decode_predictions(request.empty_predictions)
    # The name takes the place of a request id, which the catalogue keeps unique.
    key = IdempotencyKey(
        hashlib.sha256(request.name.encode()).hexdigest(), b"", caller.audit_scope or ""
    )
    with store.write(caller.tenant) as catalogue:
        catalogue.lock_tenant()
        fingerprint = catalogue.get(Fingerprint, request.fingerprint_id, lock=True)
        existing = catalogue.find_by_idempotency_key(pb.Monitor, key)
        if monitor := existing and catalogue.get(pb.Monitor, existing.id, lock=True):
            _check_update(catalogue, monitor, settings, loaded)
        if request.validate_only:
            return None
        if monitor and (monitor.fingerprint_id, monitor.settings) == (fingerprint.id, settings):
            return monitor
        if monitor is None:
            monitor = pb.Monitor(
                id=generate_id(pb.Monitor),
                name=request.name,
                token_id=caller.token_id,
                by_auditor=not caller.is_owner,
            )
            catalogue.add(monitor, request=key)
        monitor.fingerprint_id, monitor.dataset_id = fingerprint.id, fingerprint.dataset_id
        monitor.settings.CopyFrom(settings)
        schedule_round(monitor)
        catalogue.update(monitor)
        catalogue.set_parent_dataset(monitor.id, fingerprint.dataset_id)
    return monitor


def _resolve_settings(
    request: pb.ApplyMonitorRequest, loaded: LoadedFingerprint
) -> pb.MonitorSettings:
    """Return the validated settings of `request`, with the defaults filled in."""
    settings = pb.MonitorSettings(alpha=resolve_alpha(request.settings), suspect=request.name)
    settings.MergeFrom(_DEFAULT_SETTINGS)
    settings.MergeFrom(request.settings)
    validate_name(settings.suspect)
    for name in ("interval_seconds", "max_audit_age_seconds"):
        require_valid_input(
            0 <= (seconds := getattr(settings, name)) <= _MAX_DURATION_SECONDS,
            f"`{name}` must be from 0 to {_MAX_DURATION_SECONDS:,}, got {seconds:g}.",
        )
    tests = loaded.sequential_tests
    order = tests.get_test(Audit(upgraded_order=tests.upgraded_order)).order
    check_budget(settings.max_queries, order)
    return settings


def _check_update(
    catalogue: Catalogue,
    monitor: pb.Monitor,
    settings: pb.MonitorSettings,
    loaded: LoadedFingerprint,
) -> None:
    """Raise ConflictError if the update would change what the monitor's ledger accounts for."""
    if not monitor.audit_count:
        return
    if settings.alpha != monitor.settings.alpha:
        raise ConflictError(
            f"The monitor {monitor.name!r} has spent part of an `alpha` of "
            f"{monitor.settings.alpha:g}, which cannot change to {settings.alpha:g}. Keep that "
            "value, or give a new name to start another monitor."
        )
    cohort_ids = {cohort.id for cohort in list_dataset_cohorts(catalogue, monitor.dataset_id)}
    if cohort_ids.isdisjoint(loaded.pool_metadata.cohort_ids):
        raise ConflictError(
            f"The monitor {monitor.name!r} is of {monitor.dataset_id}, which shares no records "
            f"with {loaded.fingerprint.id}. Give a new name to start another monitor."
        )


def list_all_monitors(store: Store) -> list[pb.Monitor]:
    """Return the monitors of every tenant."""
    with store.database.read() as connection:
        return list_all_tenants_resources(connection, pb.Monitor)


def list_alerts(store: Store, tenant: str, monitor_id: str) -> list[pb.Alert]:
    """Return the monitor's oldest unacknowledged alerts."""
    with store.read(tenant) as catalogue:
        catalogue.get(pb.Monitor, monitor_id)  # Attachments are not scoped to a tenant.
        stored = catalogue.list_attachments(monitor_id, ALERT_ATTACHMENT_PREFIX, _MAX_LISTED_ALERTS)
    return list(map(pb.Alert.FromString, stored))


def acknowledge_alert(store: Store, tenant: str, request: pb.AcknowledgeAlertRequest) -> None:
    """Delete the alert `request.number`, if it is still pending."""
    name = ALERT_ATTACHMENT.format(request.number)
    with store.write(tenant) as catalogue:
        monitor = catalogue.get(pb.Monitor, request.monitor_id, lock=True)
        if catalogue.list_attachments(monitor.id, name):
            catalogue.delete_attachment(monitor.id, name)
            monitor.pending_alert_count -= 1
            catalogue.update(monitor)
