"""Implements the job queue and the state transitions of jobs.

A job is queued, and then succeeds, fails or is cancelled. A replica leases a job to run it. If it
does not renew the lease in time, another replica can claim the job.
"""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa
from google.protobuf.message import Message

from mefa.v1 import jobs_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa_server import limits
from mefa_server.errors import LimitError
from mefa_server.formats.store import REQUEST_ATTACHMENT, SEED_ATTACHMENT, queue, resources, tenants
from mefa_server.storage.catalogue import Catalogue, IdempotencyKey, Resource, generate_id
from mefa_server.storage.database import Database
from mefa_server.storage.store import Store
from mefa_server.storage.tenants import upsert_tenant

ACTIVE_STATES = (pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)

LEASE_SECONDS = 5.0
_QUEUED_JOBS = queue.join(resources, queue.c.job_id == resources.c.id)


@dataclass(frozen=True)
class JobLease:
    """A replica's exclusive claim to run a job."""

    job_id: str
    tenant: str
    # A fencing token: it distinguishes the holder from an earlier one whose lease expired.
    attempt: int
    time_slice_seconds: float


def create_job(kind: pb.JobKind.ValueType, dataset_id: str, resource_id: str) -> pb.Job:
    """Return a queued job, not yet stored, that will create the resource `resource_id`."""
    return pb.Job(
        id=generate_id(pb.Job),
        kind=kind,
        state=pb.JOB_STATE_QUEUED,
        dataset_id=dataset_id,
        resource_id=resource_id,
    )


def submit_job(catalogue: Catalogue, job: pb.Job, request: Message, key: IdempotencyKey) -> None:
    """Store `job` with its `request` and a random seed, and enqueue it.

    The seed is stored so that a restarted job repeats the same work. `key` is the request's
    idempotency key.
    """
    _check_queue_capacity(catalogue)
    creates_dataset = job.dataset_id == job.resource_id
    parent_id = None if creates_dataset else job.dataset_id or None
    if parent_id:
        catalogue.get(Dataset, parent_id, lock=True)
    catalogue.add(job, parent_id=parent_id, request=key)
    catalogue.add_attachment(job.id, REQUEST_ATTACHMENT, request.SerializeToString())
    catalogue.add_attachment(job.id, SEED_ATTACHMENT, secrets.token_bytes(32))
    catalogue.unmark_as_garbage(job.resource_id)
    catalogue.connection.execute(
        queue.insert(), {"job_id": job.id, "attempt": 0, "leased_until": 0}
    )


def _check_queue_capacity(catalogue: Catalogue) -> None:
    """Raise LimitError if the tenant already has `limits.MAX_QUEUED_JOBS` unfinished jobs."""
    if count_queued_jobs(catalogue.connection, catalogue.tenant) >= limits.MAX_QUEUED_JOBS:
        raise LimitError(
            f"{limits.MAX_QUEUED_JOBS} jobs are queued, which is the limit for a tenant. "
            "Wait for some to finish, or cancel them."
        )


def complete_job(catalogue: Catalogue, job: pb.Job, resource: Resource) -> None:
    """Store `resource` and mark `job` as succeeded.

    If the job has no dataset to retain them, the records that it was given are discarded.
    """
    catalogue.add(resource, parent_id=job.dataset_id or None)
    if not job.dataset_id:
        catalogue.mark_as_garbage(resource.id)
    end_job(catalogue, job, pb.JOB_STATE_SUCCEEDED)


def complete_job_with_dataset(catalogue: Catalogue, job: pb.Job, dataset_id: str) -> None:
    """Mark a dataset-creating `job` as succeeded with `dataset_id`, which may already exist."""
    if dataset_id != job.resource_id:
        catalogue.mark_as_garbage(job.resource_id)
    job.dataset_id = job.resource_id = dataset_id
    catalogue.set_parent_dataset(job.id, dataset_id)
    end_job(catalogue, job, pb.JOB_STATE_SUCCEEDED)


def end_job(catalogue: Catalogue, job: pb.Job, state: pb.JobState.ValueType) -> None:
    """Move `job` to the terminal `state`, dequeue it, and discard its request and work files."""
    job.state = state
    job.ClearField("seconds_left")
    catalogue.update(job)
    catalogue.add_attachment(job.id, REQUEST_ATTACHMENT, b"", replace=True)
    catalogue.connection.execute(queue.delete().filter_by(job_id=job.id))
    discard_job_files(catalogue, job)


def cancel_dataset_jobs(catalogue: Catalogue, dataset_id: str, kinds: Collection[int] = ()) -> None:
    """Cancel the dataset's active jobs of the given `kinds`, or of all kinds if it is empty."""
    for job in catalogue.list_resources(pb.Job, dataset_id=dataset_id):
        if job.state in ACTIVE_STATES and (job.kind in kinds or not kinds):
            job = catalogue.get(pb.Job, job.id, lock=True)  # It may be ending concurrently.
            if job.state in ACTIVE_STATES:
                end_job(catalogue, job, pb.JOB_STATE_CANCELLED)


def discard_job_files(catalogue: Catalogue, job: pb.Job) -> None:
    """Discard the job's checkpoints and, unless it succeeded, the files of its resource."""
    catalogue.mark_as_garbage(job.id)
    if job.state != pb.JOB_STATE_SUCCEEDED:
        catalogue.mark_as_garbage(job.resource_id)


def fail_job(store: Store, lease: JobLease, failure: pb.Failure) -> None:
    """Mark the job of `lease` as failed with `failure`, unless the lease has been lost."""

    def mark_failed(catalogue: Catalogue) -> None:
        # Reload the job: a failed transaction may have pointed the copy in memory at an existing
        # dataset.
        job = catalogue.get(pb.Job, lease.job_id, lock=True)
        if renew_lease(catalogue.connection, lease):
            job.failure.CopyFrom(failure)
            end_job(catalogue, job, pb.JOB_STATE_FAILED)

    store.write_and_sweep(lease.tenant, mark_failed)


def cancel_job(store: Store, tenant: str, job_id: str) -> pb.Job:
    """Cancel the job if it is active, and return it."""

    def mark_cancelled(catalogue: Catalogue) -> pb.Job:
        job = catalogue.get(pb.Job, job_id, lock=True)
        if job.state in ACTIVE_STATES:
            end_job(catalogue, job, pb.JOB_STATE_CANCELLED)
        return job

    return store.write_and_sweep(tenant, mark_cancelled)


def count_queued_jobs(connection: sa.Connection, tenant: str | None = None) -> int:
    """Return the number of unfinished jobs of `tenant`, or of all tenants."""
    query = sa.select(sa.func.count()).select_from(_QUEUED_JOBS)
    return connection.scalar(query.where(resources.c.tenant == tenant) if tenant else query) or 0


def claim_job(database: Database) -> JobLease | None:
    """Lease the oldest unleased job of the tenant that least recently started a job.

    Returns:
        The lease, or None if no job is available or another replica claimed it first.
    """
    is_unleased = queue.c.leased_until < time.time()
    jobs_with_tenants = _QUEUED_JOBS.outerjoin(tenants, tenants.c.name == resources.c.tenant)
    order = sa.func.coalesce(tenants.c.last_turn, 0), resources.c.created
    candidates = (
        sa.select(queue, resources.c.tenant)
        .select_from(jobs_with_tenants)
        .where(is_unleased)
        .order_by(*order)
    )
    with database.read() as connection:
        row = connection.execute(candidates.limit(1)).first()
    if row is None:
        return None
    claim_statement = (
        queue.update().filter_by(job_id=row.job_id, attempt=row.attempt).where(is_unleased)
    )
    with database.write() as connection:
        values = {"attempt": row.attempt + 1, "leased_until": time.time() + LEASE_SECONDS}
        if not connection.execute(claim_statement, values).rowcount:
            return None
        upsert_tenant(connection, row.tenant, last_turn=time.time())
    return JobLease(row.job_id, row.tenant, row.attempt + 1, limits.JOB_TIME_SLICE_SECONDS)


def is_other_tenant_waiting(connection: sa.Connection, lease: JobLease) -> bool:
    """Return whether a tenant other than that of `lease` has an unleased job."""
    unleased_jobs = (
        sa.select(queue.c.job_id)
        .select_from(_QUEUED_JOBS)
        .where(queue.c.leased_until < time.time())
    )
    return bool(connection.scalar(unleased_jobs.where(resources.c.tenant != lease.tenant).limit(1)))


def release_lease(connection: sa.Connection, lease: JobLease) -> None:
    """Invalidate `lease`, so that any replica can claim its job immediately."""
    statement = queue.update().filter_by(job_id=lease.job_id, attempt=lease.attempt)
    connection.execute(statement, {"attempt": lease.attempt + 1, "leased_until": 0})


def renew_lease(connection: sa.Connection, lease: JobLease, seconds: float = LEASE_SECONDS) -> bool:
    """Make `lease` expire `seconds` from now.

    Returns:
        False if the job has finished, been deleted or been claimed by another replica.
    """
    statement = queue.update().filter_by(job_id=lease.job_id, attempt=lease.attempt)
    return connection.execute(statement, {"leased_until": time.time() + seconds}).rowcount == 1
