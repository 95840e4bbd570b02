"""Startup and supervision of job processes."""

import importlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from mefa.v1 import jobs_pb2 as pb
from mefa_server.errors import NotFoundError, PreconditionError
from mefa_server.faults import report_failure
from mefa_server.jobs import lifecycle
from mefa_server.jobs.lifecycle import JobLease
from mefa_server.storage.store import Store, StoreLocation

_NICENESS = 10

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0  # much shorter than a lease, which is renewed at each poll
_MAX_ATTEMPTS = 3  # One crash may be transient; three in a row are caused by the job.
_REPEATED_CRASH_FAILURE = pb.Failure(
    status="RESOURCE_EXHAUSTED",
    message=f"The job's process crashed {_MAX_ATTEMPTS} times, most likely for lack of memory. "
    "Give the server more memory or fewer --workers, and try again.",
)


def run_job_process(
    module_name: str, settings: object, location: StoreLocation, lease: JobLease
) -> None:
    """Initialize a job process, and call `run_job(settings, lease)` of `module_name`."""
    lower_priority()
    threading.Thread(target=_kill_group_on_server_exit, daemon=True).start()
    set_oom_score_adj(500)  # lower than a sandbox's score, whose work is cheaper to repeat
    try:
        run_job = importlib.import_module(module_name).run_job
    except ImportError as error:
        message = (
            f"The server cannot load its training libraries ({error!s:.200}). Its operator must "
            "install `mefa[server]` with the versions in constraints.txt."
        )
        lifecycle.fail_job(Store(location), lease, report_failure(PreconditionError(message)))
    else:
        run_job(settings, lease)


def lower_priority() -> None:
    """Start a process group and raise its niceness, so that audits and health checks run first.

    The group lets the server kill this process together with its children.
    """
    os.setpgid(0, 0)  # In a new session, Linux would ignore the niceness.
    os.nice(_NICENESS)


def set_oom_score_adj(score: int) -> None:
    """Set `oom_score_adj` to `score`, so that Linux's OOM killer picks this process first."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(score))


def _kill_group_on_server_exit() -> None:
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()
    os.killpg(0, signal.SIGKILL)


class Supervisor:
    """A thread that runs queued jobs one at a time, because a job uses every core."""

    def __init__(self, store: Store, module_name: str, settings: object) -> None:
        """Configure the supervisor without starting it.

        Args:
            store: The store whose queue is served.
            module_name: The module whose `run_job(settings, lease)` each job process calls. The
                serving process never imports it.
            settings: The first argument of `run_job`.
        """
        self._store, self._module_name, self._settings = store, module_name, settings
        self._wake_event, self._stop_event = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._poll_queue, name="jobs", daemon=True)
        # The fork server imports the training libraries once, and forks each job process.
        # A fork of this process would hang, because gRPC has started.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([module_name])

    def start(self) -> None:
        """Start claiming jobs."""
        self._thread.start()

    def wake(self) -> None:
        """Signal that a job was queued, cancelled or deleted, to skip the poll interval."""
        self._wake_event.set()

    def stop(self) -> None:
        """Stop, and return the running job to the queue. Its checkpoints are kept."""
        self._stop_event.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join(timeout=1)

    def _poll_queue(self) -> None:
        while not self._stop_event.is_set():
            try:
                if lease := lifecycle.claim_job(self._store.database):
                    self._run_job(lease)
                    continue
            except NotFoundError:
                continue  # The job was deleted with its dataset.
            except Exception as error:  # The catalogue may become available again.
                report_failure(error)
            self._wake_event.wait(_POLL_SECONDS)
            self._wake_event.clear()

    def _run_job(self, lease: JobLease) -> None:
        job = self._store.get(lease.tenant, pb.Job, lease.job_id)
        try:
            for _ in range(_MAX_ATTEMPTS):
                if not self._attempt_job(lease):
                    return
                _log.warning("job crashed", extra={"job": job.id})
            lifecycle.fail_job(self._store, lease, _REPEATED_CRASH_FAILURE)
        finally:
            self._clean_up_job(lease, job)

    def _attempt_job(self, lease: JobLease) -> bool:
        """Run the job in a new process, and return whether that exited with the job unfinished."""
        arguments = self._module_name, self._settings, self._store.location, lease
        process = self._context.Process(target=run_job_process, args=arguments)
        # The first start waits for the imports, and the lease must be renewed meanwhile.
        monitor_thread = threading.Thread(target=self._start_and_join, args=(process,), daemon=True)
        monitor_thread.start()
        try:
            while not self._stop_event.is_set() and self._renew_lease(
                lease, lifecycle.LEASE_SECONDS
            ):
                if not monitor_thread.is_alive():
                    # If the store was unavailable, the job waits until its lease expires.
                    return process.exitcode != os.EX_TEMPFAIL
                if self._wake_event.wait(_POLL_SECONDS):
                    self._wake_event.clear()
                    monitor_thread.join(0.01)
            self._renew_lease(lease, 0)
            return False
        finally:
            while (
                monitor_thread.is_alive() and not self._stop_event.is_set() and process.pid is None
            ):
                time.sleep(0.01)
            _kill_process_group(process)

    def _start_and_join(self, process: BaseProcess) -> None:
        with suppress(OSError, EOFError):  # The fork server was killed.
            process.start()
            process.join()
        self.wake()

    def _renew_lease(self, lease: JobLease, seconds: float) -> bool:
        with self._store.database.write() as connection:
            return lifecycle.renew_lease(connection, lease, seconds)

    def _clean_up_job(self, lease: JobLease, job: pb.Job) -> None:
        """Discard the files that the process wrote after its job was cancelled or deleted."""
        with self._store.write(lease.tenant) as catalogue:
            job.state = pb.JOB_STATE_CANCELLED
            with suppress(NotFoundError):
                job = catalogue.get(pb.Job, job.id)
            if job.state not in lifecycle.ACTIVE_STATES:
                lifecycle.discard_job_files(catalogue, job)
        _log.info("job left", extra={"job": job.id, "state": pb.JobState.Name(job.state)})


def _kill_process_group(process: BaseProcess) -> None:
    if process.pid is not None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # includes the job's workers
        process.kill()
