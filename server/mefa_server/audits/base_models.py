"""Adds a base model's answers to a language fingerprint, once that model has passed an audit.

The query order does not change, since a base model may have been trained on the release.
"""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import TASK_LANGUAGE
from mefa_server.audits.session import AuditSession
from mefa_server.errors import PreconditionError, require_valid_input
from mefa_server.formats import archive
from mefa_server.formats.evidence import compute_fingerprint_commitment
from mefa_server.formats.fingerprints import (
    ARRAYS_FILE,
    CHANGED_ATTACHMENT,
    ERASED_ATTACHMENT,
    FEATURES_FILE,
    POOL_METADATA_FILE,
    WORDS_FILE,
    compute_word_digests,
)
from mefa_server.jobs.execution import JobContext
from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.stats.query_order import DEFAULT_BUDGET
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.stats.tail import DEFAULT_ALPHA
from mefa_server.storage.store import Store
from mefa_server.tasks.language.text import BASE

# A base model that predicts the controls better makes an innocent suspect appear trained on the
# members, so weak evidence of that is enough to refuse it. One that predicts the members better can
# only hide training.
_BASE_CONTROLS_ALPHA = 0.01
# Otherwise the base model could refuse exactly the queries that would expose it.
_MIN_ANSWERED_FRACTION = 0.95


def check_base_model(store: Store, tenant: str, request: pb.GenerateFingerprintRequest) -> None:
    """Check that the audit `request.base_audit_id` qualifies its suspect as a base model.

    Raises:
        InvalidInputError: The request, the audit or its fingerprint is of the wrong kind.
        PreconditionError: Records have been changed or erased, the audit is incomplete, or the
            model may have been trained on the data.
    """
    audit = store.get(tenant, Audit, request.base_audit_id)
    fingerprint = store.get(tenant, pb.Fingerprint, audit.fingerprint_id)
    set_fields = {field.name for field, _ in request.ListFields()}
    require_valid_input(
        set_fields <= {"request_id", "dataset_id", "base_audit_id", "name"}
        and audit.dataset_id == request.dataset_id,
        "With `base_audit_id`, `dataset_id` must be that audit's dataset and no other field but "
        "`name` may be set.",
    )
    require_valid_input(
        fingerprint.schema.task == TASK_LANGUAGE and not fingerprint.HasField("base"),
        "A base model needs a fingerprint with task='language' that has none yet.",
    )
    require_valid_input(
        not (audit.recipients or audit.by_auditor or audit.answer_form.generated),
        "A base model must give log-probabilities, in an owner's audit that is not a trace.",
    )
    with store.read(tenant) as catalogue:
        if any(
            catalogue.list_attachments(fingerprint.id, name)
            for name in (CHANGED_ATTACHMENT, ERASED_ATTACHMENT)
        ):
            raise PreconditionError(
                f"{fingerprint.id} holds records that have since been changed or erased. Build it "
                "again, with `base`."
            )
    if audit.unanswered or not audit.result.looks:
        raise PreconditionError(f"The base model's audit, {audit.id}, has no verdict.")
    _check_base_independence(AuditSession(store, tenant, audit.id))
    last_look = audit.result.looks[-1]
    if (
        audit.max_queries < DEFAULT_BUDGET
        or last_look.answers < _MIN_ANSWERED_FRACTION * last_look.queries
    ):
        raise PreconditionError(
            f"A base model must answer nearly all queries of an audit with a budget of "
            f"{DEFAULT_BUDGET:,}, and it answered {last_look.answers:,} of {last_look.queries:,}."
        )


def _check_base_independence(session: AuditSession) -> None:
    audit, test = session.audit, session.response_buffer.sequential_test
    assert isinstance(test, CalibratedTest)
    controls_p_value = test.compute_reverse_p_value(
        session.response_buffer.compute_latest_look(audit)
    )
    results = {
        "members": (audit.result.p_value, max(audit.alpha, DEFAULT_ALPHA)),
        "controls": (min(controls_p_value, audit.result.difference_p_value), _BASE_CONTROLS_ALPHA),
    }
    for side, (p_value, level) in results.items():
        if p_value <= level:
            raise PreconditionError(
                f"{audit.suspect!r} is refused as a base: audit {audit.id} found that it knows "
                f"the {side} better than the rest (p = {p_value:.1e}), so it may have been "
                "trained on this data. Use a model from before the data was released, or none."
            )


def add_base_model(context: JobContext, audit_id: str) -> pb.Fingerprint:
    """Copy the fingerprint of the audit `audit_id`, and add its answers as the base model's."""
    session, files = AuditSession(context.store, context.tenant, audit_id), context.store.files
    audit, artifacts = session.audit, session.loaded.sequential_tests.artifacts
    queried = session.response_buffer.sequential_test.order.records[: audit.result.queries]
    statistics = archive.load(artifacts.read(WORDS_FILE), WordStatistics)
    statistics.values[queried, BASE, 1:] = session.response_buffer.vectors[: len(queried), 1:]
    # A cache may have seen all records but these, so the base model's answers for them do not count
    # either.
    statistics.values[session.discounted, BASE] = np.nan
    context.save_file(WORDS_FILE, archive.dump(statistics))
    context.save_file(
        ARRAYS_FILE,
        archive.dump(replace(artifacts.arrays, word_digests=compute_word_digests(statistics))),
    )
    for name in (FEATURES_FILE, POOL_METADATA_FILE):
        context.save_file(name, artifacts.read(name))
    fingerprint = copy.deepcopy(artifacts.fingerprint)
    fingerprint.id = context.job.resource_id
    fingerprint.name = (
        pb.GenerateFingerprintRequest.FromString(context.request).name or fingerprint.name
    )
    fingerprint.base.CopyFrom(pb.BaseModel(name=audit.suspect, queries=len(queried)))
    read = partial(files.get, fingerprint.id)
    fingerprint.commitment = compute_fingerprint_commitment(
        fingerprint, read, artifacts.pool_metadata
    )
    return fingerprint
