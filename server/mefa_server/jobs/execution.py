"""Runs one job in its process, from its request through checkpoints to its stored result."""

import itertools
import os
import sys
import time
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress

import numpy as np

from mefa.v1 import jobs_pb2 as pb
from mefa_server.errors import NotFoundError, PreconditionError
from mefa_server.faults import diagnose_error, report_failure
from mefa_server.formats import archive
from mefa_server.formats.store import REQUEST_ATTACHMENT, REVISION, SEED_ATTACHMENT
from mefa_server.jobs import lifecycle
from mefa_server.jobs.lifecycle import JobLease
from mefa_server.jobs.parallel import WorkerConfig, map_unordered
from mefa_server.storage.catalogue import Catalogue, Resource
from mefa_server.storage.store import Store, StoreLocation

_REPORT_INTERVAL_SECONDS = 0.25  # Each report is a durable write.
# Requeuing wastes about the time to the first result, so a time slice is a multiple of that time.
_MIN_TIME_SLICE_FACTOR = 4


class LeaseLostError(Exception):
    """The job was cancelled, was requeued, or is now leased by another replica."""


class JobContext:
    """The interface through which a job runs work, reports progress and stores files.

    Attributes:
        store: The store.
        tenant: The tenant that owns the job.
        job: The job resource.
        request: The serialized request.
        rng: A generator seeded with the job's stored seed, so that a restart repeats its draws.
    """

    def __init__(self, store: Store, workers: WorkerConfig, lease: JobLease) -> None:
        self.store, self.tenant = store, lease.tenant
        self._workers, self._lease = workers, lease
        with store.read(lease.tenant) as catalogue:
            self.job = catalogue.get(pb.Job, lease.job_id)
            [self.request] = catalogue.list_attachments(self.job.id, REQUEST_ATTACHMENT)
            [seed] = catalogue.list_attachments(self.job.id, SEED_ATTACHMENT)
        self.rng = np.random.default_rng(int.from_bytes(seed))
        self._call_counter = itertools.count()
        self._checkpoint_names = set(store.files.list_names(self.job.id))
        self._last_report_time, self._start_time = 0.0, time.monotonic()
        self._first_result_seconds = 0.0  # since the start of this time slice

    @contextmanager
    def write_with_lease(self) -> Iterator[Catalogue]:
        """Open a write transaction that locks the job and renews its lease.

        Raises:
            LeaseLostError: This process no longer holds the lease.
        """
        with self.store.write(self.tenant) as catalogue:
            catalogue.get(pb.Job, self.job.id, lock=True)
            if not lifecycle.renew_lease(catalogue.connection, self._lease):
                raise LeaseLostError
            yield catalogue

    def report_progress(
        self, stage: str, done: int, total: int, seconds_left: float | None = None
    ) -> None:
        """Store that `done` of `total` steps of `stage` are complete.

        Reports within a stage are rate-limited, except the one that completes the stage.
        """
        job = self.job
        if (
            stage == job.stage
            and done < total
            and time.time() < self._last_report_time + _REPORT_INTERVAL_SECONDS
        ):
            return
        job.state, job.stage, job.done, job.total = pb.JOB_STATE_RUNNING, stage, done, total
        job.ClearField("seconds_left")
        job.MergeFrom(pb.Job(seconds_left=seconds_left))
        with self.write_with_lease() as catalogue:
            catalogue.update(job)
        self._last_report_time = time.time()

    def run[Shared, Item, Result](
        self,
        stage: str,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        /,
        *,
        max_local_workers: int | None = None,
    ) -> list[Result]:
        """Compute `work(shared, item)` for each item, and checkpoint each result.

        This method implements `Runner`. A restarted job resumes from the checkpoints.

        Args:
            stage: The name of the stage in progress reports.
            work: The function to run. Its return annotation is used to load checkpoints.
            shared: The first argument of every call.
            items: The second argument of each call.
            max_local_workers: If given, the work runs on this machine, in at most this many
                processes.

        Returns:
            The results, in the order of `items`.

        Raises:
            LeaseLostError: The job lost its lease, or was requeued to let another tenant's job run.
        """
        workers = self._workers
        if max_local_workers is not None:
            workers = WorkerConfig(min(max_local_workers, workers.count))
        call_index, files = next(self._call_counter), self.store.files
        result_type = typing.get_type_hints(work)["return"]
        # Names include the revision, because a job started under another format may run other fits.
        names = [f"v{REVISION}-{call_index}-{index}.npz" for index in range(len(items))]
        results: dict[int, Result] = {
            index: archive.load(files.get(self.job.id, name), result_type)
            for index, name in enumerate(names)
            if name in self._checkpoint_names
        }
        pending = {index: item for index, item in enumerate(items) if index not in results}
        self.report_progress(stage, len(results), len(items))
        start_time = time.monotonic()
        for count, (index, result) in enumerate(map_unordered(workers, work, shared, pending), 1):
            files.put(self.job.id, names[index], archive.dump(result))
            results[index] = result
            seconds_left = (time.monotonic() - start_time) / count * (len(pending) - count)
            self.report_progress(stage, len(results), len(items), seconds_left)
            self._requeue_if_slice_expired()
        return [results[index] for index in range(len(items))]

    def pin_value(self, stage: str, value: str, message: str) -> None:
        """Record `value` as a step, and raise PreconditionError if a restart gives another.

        A restarted job resumes from its checkpoints, which must all come from the same inputs.
        """
        if self.run(stage, _return_value, None, [value], max_local_workers=1) != [value]:
            raise PreconditionError(message)

    def _requeue_if_slice_expired(self) -> None:
        """Requeue the job if its time slice has expired and another tenant's job is waiting.

        Call this only directly after a checkpoint, so that every time slice makes progress.
        """
        elapsed = time.monotonic() - self._start_time
        self._first_result_seconds = self._first_result_seconds or elapsed
        if elapsed < max(
            self._lease.time_slice_seconds, _MIN_TIME_SLICE_FACTOR * self._first_result_seconds
        ):
            return
        with self.write_with_lease() as catalogue:
            if not lifecycle.is_other_tenant_waiting(catalogue.connection, self._lease):
                return
            self.job.state = pb.JOB_STATE_QUEUED
            self.job.ClearField("seconds_left")
            catalogue.update(self.job)
            lifecycle.release_lease(catalogue.connection, self._lease)
        raise LeaseLostError

    def save_file(self, name: str, contents: bytes) -> None:
        """Store `contents` as the file `name` of the resource that the job creates."""
        self.store.files.put(self.job.resource_id, name, contents)


def _return_value(shared: None, value: str) -> str:
    return value


# A handler returns the resource that it created, or None if it has ended the job itself.
JobHandler = Callable[[JobContext], Resource | None]


def execute_job(
    location: StoreLocation,
    workers: WorkerConfig,
    lease: JobLease,
    handlers: Mapping[int, JobHandler],
) -> None:
    """Run the job of `lease` with its handler in `handlers`, and store the result or failure.

    If the store is unavailable, the process exits with `os.EX_TEMPFAIL`.
    """
    try:
        with suppress(LeaseLostError, NotFoundError):
            _attempt_job(Store(location), workers, lease, handlers)
    except Exception as error:  # The supervisor finds the job unfinished and retries it.
        if report_failure(error).status == "UNAVAILABLE":
            sys.exit(os.EX_TEMPFAIL)


def _attempt_job(
    store: Store, workers: WorkerConfig, lease: JobLease, handlers: Mapping[int, JobHandler]
) -> None:
    try:
        context = JobContext(store, workers, lease)
        context.report_progress("starting", 0, 0)
        if resource := handlers[context.job.kind](context):
            with context.write_with_lease() as catalogue:
                lifecycle.complete_job(catalogue, context.job, resource)
    except LeaseLostError, BrokenExecutor:
        raise
    except Exception as error:
        if diagnose_error(error).status == "UNAVAILABLE":
            raise
        lifecycle.fail_job(store, lease, report_failure(error))
