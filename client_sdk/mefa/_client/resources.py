"""Gets, lists and deletes resources, and resolves the references to them."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mefa._common.conventions import RESOURCE_KINDS, get_id_kind, parse_id_prefix
from mefa._resources.audit import AuditResult
from mefa._resources.base import Ref, Resource, get_id
from mefa._resources.dataset import Dataset
from mefa._resources.evaluation import Evaluation
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._resources.lists import PagedList, list_collection
from mefa._resources.monitor import Monitor
from mefa._transport.connection import Connection
from mefa._transport.local_server import LocalServer
from mefa.errors import AccessError, InvalidInputError, NotFoundError
from mefa.v1 import authentication_pb2, evaluation_pb2, fingerprints_pb2, jobs_pb2, monitors_pb2

_log = logging.getLogger("mefa")

# An id starts with its kind, which maps to (protobuf module, stub attribute, view class).
_API_BY_KIND: dict[str, tuple[Any, str, Any]] = {
    "dataset": (fingerprints_pb2, "fingerprints", Dataset),
    "fingerprint": (fingerprints_pb2, "fingerprints", Fingerprint),
    "audit": (authentication_pb2, "audits", AuditResult),
    "evaluation": (evaluation_pb2, "evaluations", Evaluation),
    "job": (jobs_pb2, "jobs", Job),
    "monitor": (monitors_pb2, "monitors", Monitor),
}
_KINDS_WITH_NAMES = ("dataset", "audit", "monitor")
# This matches the suggestion at the end of the server's NOT_FOUND errors.
_SUGGESTION_PATTERN = re.compile(r" (Did you mean |The start of an id ).*")


class ResourceCatalog:
    """Gets, lists and deletes a tenant's resources. The methods of `Client` document each one.

    Attributes:
        local_server: The server of `Client.local`, which stops when it is garbage-collected. Jobs
            and lists refer to the catalog, so they stay usable if the `Client` is not retained.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.local_server: LocalServer | None = None

    def get_dataset(self, dataset: Ref) -> Dataset:
        return Dataset(self._connection, self._fetch_message("dataset", dataset))

    def get_fingerprint(self, fingerprint: Ref) -> Fingerprint:
        return Fingerprint(self._connection, self._fetch_message("fingerprint", fingerprint))

    def get_audit(self, audit: Ref) -> AuditResult:
        return AuditResult(self._connection, self._fetch_message("audit", audit))

    def get_evaluation(self, evaluation: Ref) -> Evaluation:
        return Evaluation(self._connection, self._fetch_message("evaluation", evaluation))

    def get_job(self, job: Ref) -> Job[Any]:
        return Job(self._connection, self._fetch_message("job", job), self.get_resource)

    def get_monitor(self, monitor: Ref) -> Monitor:
        return Monitor(self._connection, self._fetch_message("monitor", monitor))

    def get_resource(self, resource: Ref) -> Resource[Any]:
        return self._wrap_message(*_resolve_reference(get_id(resource), self._fetch_message))

    def list_resources(self, kind: str, dataset: Ref | None = None) -> PagedList[Any]:
        """List the resources of `kind`, or only those that belong to `dataset`."""
        dataset_id = "" if dataset is None else get_id(dataset)
        wrap_message = functools.partial(self._wrap_message, kind)
        return list_collection(self._connection, f"{kind}s", wrap_message, dataset_id)

    def delete_resource(self, resource: Ref) -> list[str]:
        """Delete `resource`, or cancel it if it is a job. Log and return the server's notes."""
        # Delete by id, because a retried call with a name would delete a second version.
        if not (kind := get_id_kind(full_id := get_id(resource))):
            kind, message = _resolve_reference(full_id, self._fetch_message)
            full_id = message.id
        verb = "Cancel" if kind == "job" else "Delete"
        method, request = self._prepare_rpc(kind, f"{verb}{kind.title()}", full_id)
        reply = self._connection.call(method, request, is_long=True)
        notes = list(reply.notes) if kind == "dataset" else []
        log_warnings(notes)
        return notes

    def preview_deletion(self, resource: Ref) -> list[str]:
        """Return the notes that deleting `resource` would produce, without deleting it."""
        dataset = self.get_resource(resource)
        # A server whose datasets have no version would ignore `dry_run`, and delete the dataset.
        if not isinstance(dataset, Dataset) or not dataset.version:
            return []
        request = fingerprints_pb2.DeleteDatasetRequest(id=dataset.id, dry_run=True)
        reply = self._connection.call(self._connection.fingerprints.DeleteDataset, request)
        return list(reply.notes)

    def _fetch_message(self, kind: str, resource: Ref) -> Any:
        method, request = self._prepare_rpc(kind, f"Get{kind.title()}", get_id(resource))
        return getattr(self._connection.call(method, request), kind)

    def _prepare_rpc(self, kind: str, name: str, reference: str) -> tuple[Any, Any]:
        """Return the stub method `name` for `kind`, and its request for `reference`."""
        messages, stub_name, _ = _API_BY_KIND[kind]
        method = getattr(getattr(self._connection, stub_name), name)
        return method, getattr(messages, f"{name}Request")(id=reference)

    def _wrap_message(self, kind: str, message: Any) -> Resource[Any]:
        view_class: type[Resource[Any]] = _API_BY_KIND[kind][2]
        if view_class is Job:
            return Job(self._connection, message, self.get_resource)
        return view_class(self._connection, message)


def log_notes[R: (Dataset, Fingerprint)](resource: R) -> R:
    """Log the notes of `resource` as warnings, as they are easy to overlook, and return it."""
    log_warnings(resource.notes)
    return resource


def log_warnings(notes: Iterable[str]) -> None:
    """Log each of `notes` as a warning."""
    for note in notes:
        _log.warning("%s", note)


@dataclass(frozen=True)
class _Match:
    kind: str
    is_by_name: bool
    message: Any = None
    ambiguity: InvalidInputError | None = None  # replaces `message` if several resources match


def _resolve_reference(reference: str, fetch: Callable[[str, str], Any]) -> tuple[str, Any]:
    """Resolve a name, an id or an id prefix that may refer to a resource of any kind.

    A match by name takes precedence over a match by id prefix.

    Args:
        reference: The string to resolve.
        fetch: A function of (kind, reference) that gets a resource's message from the server.

    Returns:
        The resource's kind and message.

    Raises:
        NotFoundError: Nothing matches.
        InvalidInputError: Several resources match.
    """
    if kind := get_id_kind(reference):
        return kind, fetch(kind, reference)
    matches, not_found_messages = [], []
    for kind, candidate in _list_candidates(reference):
        try:
            message = fetch(kind, candidate)
            matches.append(_Match(kind, reference in _get_names(kind, message), message))
        except InvalidInputError as error:
            matches.append(_Match(kind, not parse_id_prefix(reference, kind), ambiguity=error))
        except NotFoundError as error:
            not_found_messages.append(str(error))
        except AccessError as error:
            if error.status != "PERMISSION_DENIED":  # an auditor finds only what it may read
                raise
    # The server also resolves a dataset to its fingerprint, which is not a match here.
    with suppress(InvalidInputError, NotFoundError):
        if reference and (message := fetch("fingerprint", reference)).name == reference:
            matches.append(_Match("fingerprint", True, message))
    if any(match.kind == "monitor" and match.is_by_name for match in matches):
        matches = [match for match in matches if match.kind != "audit"]  # They have its name.
    if not matches:
        suggestion = next(
            (hint[0] for text in not_found_messages if (hint := _SUGGESTION_PATTERN.search(text))),
            "",
        )
        raise NotFoundError(f"Nothing has the name or id {reference!r}.{suggestion}")
    return _get_single_match([match for match in matches if match.is_by_name] or matches, reference)


def _list_candidates(reference: str) -> Iterator[tuple[str, str]]:
    """Yield each (kind, reference) pair that `reference` could denote."""
    for kind in RESOURCE_KINDS:
        if kind in _KINDS_WITH_NAMES:
            yield kind, reference
        elif digits := parse_id_prefix(reference, kind):
            yield kind, f"{kind}_{digits}"  # so that a dataset does not match as its fingerprint


def _get_names(kind: str, message: Any) -> list[str]:
    if kind == "dataset":
        return [message.name, *message.other_names]
    return [message.suspect] if kind == "audit" else [getattr(message, "name", "")]


def _get_single_match(matches: list[_Match], reference: str) -> tuple[str, Any]:
    if len(matches) > 1:
        candidates = (
            f"several {match.kind}s" if match.ambiguity else match.message.id for match in matches
        )
        raise InvalidInputError(f"{reference!r} could be {' or '.join(candidates)}. Give an id.")
    if matches[0].ambiguity:
        raise matches[0].ambiguity
    return matches[0].kind, matches[0].message
