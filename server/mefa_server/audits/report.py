"""The HTML report on an audit, written for a lawyer who did not take part in it."""

import hashlib
from functools import partial
from importlib import metadata

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.datasets_pb2 import Basis, Dataset
from mefa_server.audits.explanations import classify_outcome, get_leading_test
from mefa_server.audits.report_data import (
    OddsScale,
    compute_query_breakdown,
    list_related_deliveries,
)
from mefa_server.audits.session import AuditSession
from mefa_server.datasets.schemas import get_photo_column_names, get_schema_commitment
from mefa_server.errors import PreconditionError
from mefa_server.limits import validate_name
from mefa_server.storage.store import Store


def download_report(store: Store, tenant: str, request: pb.DownloadReportRequest) -> bytes:
    """Return the HTML report on the audit `request.audit_id`."""
    return render_audit_report(
        store, tenant, AuditSession(store, tenant, request.audit_id), request.parties
    )


def render_audit_report(
    store: Store, tenant: str, session: AuditSession, parties: pb.Parties
) -> bytes:
    """Return the UTF-8 HTML report on the audit of `session`, naming `parties`.

    Raises:
        PreconditionError: The audit has failed or has no completed look.
    """
    # Import lazily, because matplotlib would slow down every server start.
    from mefa_server.audits import plots
    from mefa_server.reports import render_page, render_plot

    audit, fingerprint = session.audit, session.loaded.fingerprint
    if not audit.result.looks:
        raise PreconditionError(
            audit.failure.message or "The audit has no result yet. Resume it first."
        )
    owner, auditor = (validate_name(name.strip()) for name in (parties.owner, parties.auditor))
    with store.read(tenant) as catalogue:
        dataset = catalogue.get(Dataset, audit.dataset_id)
        deliveries = list_related_deliveries(catalogue, dataset.id)
    breakdown, statement = compute_query_breakdown(session), audit.plan.statement.encode()
    return render_page(
        "audits/report.html",
        audit=audit,
        result=audit.result,
        dataset=dataset,
        fingerprint=fingerprint,
        tenant=tenant,
        owner=owner,
        auditor=auditor,
        software=metadata.version("mefa"),
        verdict=pb.Verdict.Name(audit.result.verdict).removeprefix("VERDICT_"),
        basis=Basis.Name(audit.result.basis).removeprefix("BASIS_"),
        is_tested=audit.result.HasField("p_value"),
        outcome=classify_outcome(audit),
        leading=get_leading_test(audit),
        odds=OddsScale(audit.alpha),
        breakdown=breakdown,
        has_photos=bool(get_photo_column_names(fingerprint.schema)),
        deliveries=deliveries,
        commitment=get_schema_commitment(dataset, fingerprint.schema),
        plan_hash=hashlib.sha256(statement).hexdigest() if statement else "",
        evidence=render_plot(partial(plots.draw_evidence, audit, fingerprint)),
        scores=render_plot(partial(plots.draw_scores, audit, breakdown))
        if breakdown.scored
        else "",
    ).encode()
