"""Defines the handle of a long-running server job."""

from collections.abc import Callable, Iterator
from typing import Any

from mefa._common.cancellation import OperationCancelled, shield_from_cancellation
from mefa._resources.base import Resource, Summary, create_progress_bar
from mefa._transport.connection import Connection
from mefa.errors import CancelledError, create_error_from_status
from mefa.v1 import jobs_pb2 as pb


class Job[T](Resource[pb.Job]):
    """A task that runs on the server, whether or not a client waits for it."""

    _repr_fields = ("id", "state", "stage", "resource_id")

    def __init__(self, connection: Connection, message: pb.Job, fetch: Callable[[str], T]) -> None:
        """Wrap a `message` received on `connection`. `fetch` gets the result by its id."""
        super().__init__(connection, message)
        self._fetch = fetch

    @property
    def state(self) -> str:
        """The last known state: "queued", "running", "succeeded", "failed" or "cancelled"."""
        return pb.JobState.Name(self.message.state).removeprefix("JOB_STATE_").lower()

    @property
    def stage(self) -> str:
        """A description of the step that was last known to be in progress."""
        return self.message.stage

    @property
    def resource_id(self) -> str:
        """The id of the resource that the job creates, which exists once it has succeeded."""
        return self.message.resource_id

    def result(self, *, progress: bool | None = None) -> T:
        """Wait for the job. Interrupting the wait cancels the job.

        Args:
            progress: Whether to show a progress bar. By default, in a terminal or a notebook.

        Returns:
            The dataset, fingerprint or evaluation that it created.

        Raises:
            CancelledError: The job was cancelled.
            MefaError: The job failed. The subclass and the message say why.
        """
        try:
            self._wait_for_completion(progress)
        except KeyboardInterrupt, OperationCancelled:
            with shield_from_cancellation():
                self.cancel()
            raise
        if self.message.state == pb.JOB_STATE_CANCELLED:
            raise CancelledError(f"Job {self.id} was cancelled. Start it again if you need it.")
        if self.message.state == pb.JOB_STATE_FAILED:
            raise create_error_from_status(
                self.message.failure.status,
                self.message.failure.message,
                self.message.failure.reason,
            )
        return self._fetch(self.resource_id)

    def cancel(self) -> None:
        """Stop the job and discard its work. A job that has already ended is unchanged."""
        request = pb.CancelJobRequest(id=self.id)
        self.message = self._connection.call(self._connection.jobs.CancelJob, request).job

    def _wait_for_completion(self, progress: bool | None) -> None:
        def show_updates(updates: Iterator[pb.WatchJobResponse]) -> None:
            self._show_update(next(updates).job, bar)
            try:
                for update in updates:
                    self._show_update(update.job, bar)
            finally:
                # The server has responded, and the interval between updates is unbounded.
                self._connection.record_progress()

        with create_progress_bar(progress, "waiting") as bar:
            request = pb.WatchJobRequest(id=self.id)
            self._connection.consume_stream(self._connection.jobs.WatchJob, request, show_updates)

    def _show_update(self, job: pb.Job, bar: Any) -> None:
        if (job.stage, job.total) != (self.stage, bar.total):
            bar.set_description_str(job.stage or "waiting", refresh=False)
            bar.reset(job.total)
        bar.update(job.done - bar.n)
        self.message = job

    def _summarize(self) -> Summary:
        stage = (
            self.message.failure.message or f"{self.stage} {self.message.done}/{self.message.total}"
        )
        return Summary(
            [("state", self.state), ("resource", self.resource_id), ("stage", stage)], []
        )
