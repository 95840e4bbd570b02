"""Reads and writes the catalogue's resources and attachments.

`Catalogue` is scoped to one tenant. The functions after it find resources by name or id prefix, and
save audits in batches.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Protocol

import numpy as np
import sqlalchemy as sa

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.jobs_pb2 import Job
from mefa_server import limits
from mefa_server.errors import ConflictError, InvalidInputError, NotFoundError
from mefa_server.formats.cohorts import pack_flags, unpack_flags
from mefa_server.formats.evidence import ANSWERS_ATTACHMENT_PREFIX
from mefa_server.formats.store import ROW_KINDS, attachments, garbage, resources
from mefa_server.stats.arrays import Bools
from mefa_server.storage.credentials import Caller
from mefa_server.storage.database import Database

_ID_PATTERN = re.compile(r"[a-z]+_[0-9a-f]{20}")
_DEFAULT_PAGE_SIZE = 100
_MAX_SQL_PARAMETERS = 999  # per statement

# These statements are built once, because audits run them for every batch of answers.
_SELECT_RESOURCE = sa.select(resources.c.body, resources.c.version).where(
    resources.c.id == sa.bindparam("key"),
    resources.c.tenant == sa.bindparam("owner"),
    resources.c.kind == sa.bindparam("row_kind"),
)
_SELECT_RESOURCE_FOR_UPDATE = _SELECT_RESOURCE.with_for_update(key_share=True)
_UPDATE_RESOURCE = (
    resources.update()
    .where(resources.c.id == sa.bindparam("key"))
    .values(body=sa.bindparam("new_body"), version=resources.c.version + 1)
)
_INSERT_ATTACHMENT = attachments.insert()

_SELECT_VERSIONS = (
    sa.select(resources.c.id, resources.c.version)
    .where(resources.c.id.in_(sa.bindparam("keys", expanding=True)))
    .order_by(resources.c.id)  # All replicas acquire row locks in the same order.
)
_SELECT_VERSIONS_FOR_UPDATE = _SELECT_VERSIONS.with_for_update(key_share=True)


class Resource(Protocol):
    """A message that the catalogue can store, with protobuf's serialization interface."""

    id: str
    create_time: str

    def SerializeToString(self) -> bytes: ...  # noqa: N802

    def ParseFromString(self, serialized: bytes, /) -> int: ...  # noqa: N802


class PageRequest(Protocol):
    """The pagination fields of a list request."""

    page_size: int
    page_token: str


@dataclass(frozen=True)
class IdempotencyKey:
    """The identity of a create request, by which a retry finds the first attempt's resource."""

    id: str
    content: bytes
    # An auditor's token id, which isolates its request ids from other callers'.
    scope: str = ""

    def compute_digest(self, tenant: str, kind: type[Resource]) -> str | None:
        """Return the value for the `request_key` column, or None if the request has no id.

        Raises:
            InvalidInputError: If `id` is longer than `limits.MAX_REQUEST_ID_CHARACTERS`.
        """
        if len(self.id) > limits.MAX_REQUEST_ID_CHARACTERS:
            raise InvalidInputError(
                f"`request_id` must have at most {limits.MAX_REQUEST_ID_CHARACTERS} characters, "
                f"got {len(self.id):,}."
            )
        return (
            _compute_digest(f"{tenant}{self.scope}/{ROW_KINDS[kind]}/{self.id}".encode())
            if self.id
            else None
        )


def generate_id(kind: type[Resource]) -> str:
    """Return a random resource id, prefixed with the name of `kind`."""
    return f"{ROW_KINDS[kind]}_{secrets.token_hex(10)}"


@dataclass(frozen=True)
class Catalogue:
    """One tenant's view of the catalogue, valid for one connection or transaction."""

    connection: sa.Connection
    tenant: str
    added_ids: list[str] = field(default_factory=list)  # in this transaction
    discarded_paths: set[str] = field(default_factory=set)  # in this transaction

    def add(
        self,
        resource: Resource,
        *,
        parent_id: str | None = None,
        request: IdempotencyKey | None = None,
    ) -> None:
        """Insert `resource`, set its `create_time`, and take its directory off the garbage list.

        Args:
            resource: The new resource.
            parent_id: The resource whose deletion cascades to this one.
            request: The key by which a retry of the create request finds this resource.
        """
        resource.create_time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.connection.execute(
            resources.insert(),
            {
                "id": resource.id,
                "kind": ROW_KINDS[type(resource)],
                "tenant": self.tenant,
                "created": time.time_ns(),
                "dataset_id": getattr(resource, "dataset_id", resource.id),
                "parent_id": parent_id,
                "request_key": request and request.compute_digest(self.tenant, type(resource)),
                "request_digest": request and _compute_digest(request.content),
                "token_id": getattr(resource, "token_id", None),
                "version": 0,
                "body": resource.SerializeToString(),
            },
        )
        self.unmark_as_garbage(resource.id)
        self.added_ids.append(resource.id)

    def get[R: Resource](self, kind: type[R], resource_id: str, *, lock: bool = False) -> R:
        """Return a resource, or raise NotFoundError. With `lock`, also lock its row."""
        return self.get_with_version(kind, resource_id, lock=lock)[0]

    def get_with_version[R: Resource](
        self, kind: type[R], resource_id: str, *, lock: bool = False
    ) -> tuple[R, int]:
        """Return a resource as `get` does, and its version, which each update increments."""
        row = None
        if _ID_PATTERN.fullmatch(resource_id):
            values = {"key": resource_id, "owner": self.tenant, "row_kind": ROW_KINDS[kind]}
            row = self.connection.execute(
                _SELECT_RESOURCE_FOR_UPDATE if lock else _SELECT_RESOURCE, values
            ).first()
        if row is None:
            raise NotFoundError(
                f"There is no {ROW_KINDS[kind]} {resource_id[:80]!r}. List them to see what exists."
            )
        return _parse_resource(kind, row.body), row.version

    def list_resources[R: Resource](self, kind: type[R], **where: str) -> list[R]:
        """Return the resources of `kind` whose columns equal `where`, oldest first."""
        query = sa.select(resources.c.body).filter_by(
            tenant=self.tenant, kind=ROW_KINDS[kind], **where
        )
        bodies = self.connection.scalars(query.order_by(resources.c.created, resources.c.id))
        return [_parse_resource(kind, body) for body in bodies]

    def lock_tenant(self) -> None:
        """Lock the tenant until the transaction ends.

        Acquire this lock before locking the row of any dataset or cohort.
        """
        # SQLite already serializes all writers.
        if self.connection.dialect.name == "postgresql":
            self.connection.execute(
                sa.select(sa.func.pg_advisory_xact_lock(_get_advisory_lock_id(self.tenant)))
            )

    def find_by_idempotency_key[R: Resource](
        self, kind: type[R], request: IdempotencyKey
    ) -> R | None:
        """Return the resource that `request` has already created, if any.

        Raises:
            ConflictError: If the request id was used with different content.
        """
        if (key := request.compute_digest(self.tenant, kind)) is None:
            return None
        row = self.connection.execute(resources.select().filter_by(request_key=key)).first()
        if row and row.request_digest != _compute_digest(request.content):
            raise ConflictError("This request id was used for a different request. Use a new one.")
        return _parse_resource(kind, row.body) if row else None

    def list_page[R: Resource](
        self,
        kind: type[R],
        page: PageRequest,
        dataset_id: str = "",
        *,
        token_id: str | None = None,
        redact: Callable[[R], None] = lambda resource: None,
    ) -> tuple[list[R], str]:
        """Return one page of resources, oldest first, and the token of the next page.

        Args:
            kind: The type of the resources.
            page: The request's page size and page token.
            dataset_id: Unless empty, only this dataset's resources are listed.
            token_id: Unless None, only the resources that this token created are listed.
            redact: Clears the fields that the caller may not see, before they count towards the
                page's size in bytes.
        """
        size = min(page.page_size or _DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)
        query = resources.select().filter_by(tenant=self.tenant, kind=ROW_KINDS[kind])
        if token_id is not None:
            query = query.filter_by(token_id=token_id)
        if dataset_id:
            query = query.filter_by(
                dataset_id=dataset_id if _ID_PATTERN.fullmatch(dataset_id) else ""
            )
        sort_key = sa.tuple_(resources.c.created, resources.c.id)
        if page.page_token:
            token = re.fullmatch(
                rf"([0-8]\d{{18}})-({_ID_PATTERN.pattern})", page.page_token, re.ASCII
            )
            if not token:
                raise InvalidInputError(
                    "`page_token` must be a page token that this server returned in "
                    "`next_page_token`."
                )
            after = sa.literal(int(token[1]), sa.BigInteger), sa.literal(token[2])
            query = query.where(sort_key > sa.tuple_(*after))
        rows = self.connection.execute(query.order_by(*sort_key.clauses).limit(size + 1)).all()
        page_items: list[R] = []
        # This is within a gRPC client's default message limit.
        remaining_bytes = limits.MAX_MESSAGE_BYTES // 5
        for row in rows[:size]:
            redact(resource := _parse_resource(kind, row.body))
            if (
                remaining_bytes := remaining_bytes - len(resource.SerializeToString())
            ) < 0 and page_items:
                break
            page_items.append(resource)
        last = rows[len(page_items) - 1] if len(page_items) < len(rows) else None
        return page_items, f"{last.created}-{last.id}" if last else ""

    def update(self, resource: Resource) -> None:
        """Overwrite the stored body of `resource`, and increment its version."""
        values = {"key": resource.id, "new_body": resource.SerializeToString()}
        self.connection.execute(_UPDATE_RESOURCE, values)

    def set_parent_dataset(self, child_id: str, dataset_id: str) -> None:
        """Make the resource `child_id` a child of the dataset `dataset_id`."""
        values = {"parent_id": dataset_id, "dataset_id": dataset_id}
        self.connection.execute(resources.update().filter_by(id=child_id), values)

    def delete(self, kind: type[Resource], resource_id: str) -> None:
        """Delete a resource and its descendants, and mark their files as garbage."""
        self.get(kind, resource_id, lock=True)
        pending_ids = [resource_id]
        while pending_ids:
            for parent_id in pending_ids:
                self.mark_as_garbage(parent_id)
            query = resources.select().where(
                resources.c.parent_id.in_(pending_ids[:_MAX_SQL_PARAMETERS])
            )
            children = self.connection.execute(query).all()
            for child in children:
                self.mark_as_garbage(get_resource_directory(child))
            pending_ids = pending_ids[_MAX_SQL_PARAMETERS:] + [child.id for child in children]
        self.connection.execute(resources.delete().filter_by(id=resource_id))

    def add_attachment(
        self, resource_id: str, name: str, body: bytes, *, replace: bool = False
    ) -> None:
        """Store `body` as the attachment `name`. With `replace`, overwrite an existing one."""
        if replace:
            self.delete_attachment(resource_id, name)
        self.connection.execute(
            _INSERT_ATTACHMENT, {"resource_id": resource_id, "name": name, "body": body}
        )

    def delete_attachment(self, resource_id: str, name: str) -> None:
        """Delete the attachment `name`, if it exists."""
        self.connection.execute(attachments.delete().filter_by(resource_id=resource_id, name=name))

    def list_attachments(
        self, resource_id: str, prefix: str, limit: int | None = None
    ) -> list[bytes]:
        """Return up to `limit` attachments whose names start with `prefix`, ordered by name."""
        query = sa.select(attachments.c.body).filter_by(resource_id=resource_id)
        query = query.where(attachments.c.name.startswith(prefix)).order_by(attachments.c.name)
        return list(self.connection.scalars(query.limit(limit)))

    def get_flags(self, resource_id: str, name: str, count: int) -> Bools:
        """Return the attachment `name` as `count` flags, all false if it does not exist."""
        stored = self.list_attachments(resource_id, name)
        return unpack_flags(stored[0], count) if stored else np.zeros(count, bool)

    def add_flags(self, resource_id: str, name: str, flags: Bools) -> int:
        """Set `flags` in the attachment `name`, and return how many were not yet set."""
        stored = self.get_flags(resource_id, name, len(flags))
        if new_count := int(np.count_nonzero(flags & ~stored)):
            self.add_attachment(resource_id, name, pack_flags(stored | flags), replace=True)
        return new_count

    def mark_as_garbage(self, directory: str, name: str = "") -> None:
        """Mark the file `name` for removal, or all of `directory` if `name` is empty."""
        self.unmark_as_garbage(path := f"{directory}/{name}" if name else directory)
        self.connection.execute(garbage.insert(), {"folder": path, "due": time.time()})
        self.discarded_paths.add(path)

    def unmark_as_garbage(self, directory: str) -> None:
        """Cancel any scheduled removal of `directory`."""
        self.connection.execute(garbage.delete().filter_by(folder=directory))


def get_resource_directory(row: sa.Row[Any]) -> str:
    """Return the directory of a resource's files. A job uses that of the resource it creates."""
    return str(Job.FromString(row.body).resource_id if row.kind == ROW_KINDS[Job] else row.id)


def _get_advisory_lock_id(tenant: str) -> int:
    return int.from_bytes(hashlib.sha256(tenant.encode()).digest()[:8], signed=True)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _parse_resource[R: Resource](kind: type[R], body: bytes) -> R:
    resource = kind()
    resource.ParseFromString(body)
    return resource


def find_ids_by_prefix(catalogue: Catalogue, caller: Caller, kind: str, digits: str) -> list[str]:
    """Return the ids of `kind` that start with `digits` and that `caller` can see, newest first."""
    has_prefix = resources.c.id.startswith(f"{kind}_{digits}", autoescape=True)
    query = _select_newest_first(catalogue, kind, resources.c.id).where(
        has_prefix, _build_visibility_filter(caller, kind)
    )
    return list(catalogue.connection.scalars(query))


def get_versions(connection: sa.Connection, ids: Collection[str]) -> dict[str, int]:
    """Return the catalogue version of each of `ids` that exists, in any tenant."""
    query = sa.select(resources.c.id, resources.c.version).where(resources.c.id.in_(ids))
    return {row.id: row.version for row in connection.execute(query)}


def list_all_tenants_resources[R: Resource](connection: sa.Connection, kind: type[R]) -> list[R]:
    """Return the resources of `kind`, in any tenant."""
    bodies = connection.scalars(sa.select(resources.c.body).filter_by(kind=ROW_KINDS[kind]))
    return [_parse_resource(kind, body) for body in bodies]


def find_attachments(
    connection: sa.Connection, prefix: str
) -> Sequence[sa.Row[Any, Any, Any, Any]]:
    """Return the attachments whose names start with `prefix`, in any tenant.

    Each row has the resource's `id`, `tenant` and `kind`, and the attachment's `name`. The oldest
    resource comes first.
    """
    query = (
        sa.select(resources.c.id, resources.c.tenant, resources.c.kind, attachments.c.name)
        .join(attachments, attachments.c.resource_id == resources.c.id)
        .where(attachments.c.name.startswith(prefix))
    )
    return connection.execute(query.order_by(resources.c.created)).all()


def get_latest_dataset_ids(catalogue: Catalogue, caller: Caller) -> dict[str, str]:
    """Return, for each name, the id of the newest dataset of that name that `caller` can see."""
    latest: dict[str, str] = {}
    bodies = _select_bodies(catalogue, "dataset", _build_visibility_filter(caller, "dataset"))
    for dataset in map(Dataset.FromString, bodies):
        for name in filter(None, (dataset.name, *dataset.other_names)):
            latest.setdefault(name, dataset.id)
    return latest


def group_ids_by_field(
    catalogue: Catalogue, caller: Caller, kind: type[Resource], field_name: str
) -> dict[str, list[str]]:
    """Return the ids of `kind` that `caller` can see, by the value of a field and newest first."""
    ids: dict[str, list[str]] = {}
    row_kind = ROW_KINDS[kind]
    for body in _select_bodies(catalogue, row_kind, _build_visibility_filter(caller, row_kind)):
        resource = _parse_resource(kind, body)
        ids.setdefault(getattr(resource, field_name), []).append(resource.id)
    return ids


def list_dataset_fingerprints(catalogue: Catalogue, dataset_id: str) -> list[Fingerprint]:
    """Return the fingerprints of the dataset `dataset_id`, newest first."""
    bodies = _select_bodies(catalogue, "fingerprint", resources.c.dataset_id == dataset_id)
    return list(map(Fingerprint.FromString, bodies))


def _build_visibility_filter(caller: Caller, kind: str) -> sa.ColumnElement[bool]:
    """Return the SQL condition for the resources of `kind` that `caller` can see.

    An auditor sees all fingerprints, the datasets that have any, and its own token's audits
    and monitors.
    """
    if caller.is_owner or kind == "fingerprint":
        return sa.true()
    if kind == "dataset":
        child = resources.alias()
        return sa.exists().where(
            child.c.dataset_id == resources.c.id, child.c.kind == "fingerprint"
        )
    return resources.c.token_id == caller.token_id


def _select_bodies(
    catalogue: Catalogue, kind: str, *filters: sa.ColumnElement[bool]
) -> Iterator[bytes]:
    query = _select_newest_first(catalogue, kind, resources.c.body).where(*filters)
    return iter(catalogue.connection.scalars(query))


def _select_newest_first(
    catalogue: Catalogue, kind: str, column: sa.ColumnElement[Any]
) -> sa.Select[Any]:
    return (
        sa.select(column)
        .where(resources.c.tenant == catalogue.tenant, resources.c.kind == kind)
        .order_by(resources.c.created.desc(), resources.c.id.desc())
    )


@dataclass(frozen=True)
class AuditUpdate:
    """A pending update of an audit, with the answers to append to it."""

    audit: Audit
    base_version: int  # The catalogue version from which `audit` was derived.
    is_changed: bool
    answers: bytes  # Only the answers that are not yet stored.


def load_audit(catalogue: Catalogue, audit_id: str) -> tuple[Audit, int, list[bytes]]:
    """Return an audit, its catalogue version and its serialized batches of answers.

    The last batches can be newer than the audit, because they are read after it.
    """
    audit, version = catalogue.get_with_version(Audit, audit_id)
    return (
        audit,
        version,
        catalogue.list_attachments(audit_id, ANSWERS_ATTACHMENT_PREFIX) if audit.answered else [],
    )


def save_audit_updates(database: Database, updates: Sequence[AuditUpdate]) -> list[bool]:
    """Save, in one transaction, each update that is based on its audit's latest version.

    Many updates thus share one fsync.

    Returns:
        For each of `updates`, whether it was based on the latest version.
    """
    is_current, audits, answers = [], [], []
    # New answers imply a change, because the audit counts them.
    has_changes = any(update.is_changed for update in updates)
    with database.write() if has_changes else database.read() as connection:
        keys = {"keys": [update.audit.id for update in updates]}
        result = connection.execute(
            _SELECT_VERSIONS_FOR_UPDATE if has_changes else _SELECT_VERSIONS, keys
        )
        versions = dict(result.tuples().all())
        for update in updates:
            key = update.audit.id
            is_current.append(versions.get(key) == update.base_version)
            if is_current[-1] and update.is_changed:
                versions[key] += 1
                audits.append({"key": key, "new_body": update.audit.SerializeToString()})
            if is_current[-1] and update.answers:
                name = f"{ANSWERS_ATTACHMENT_PREFIX}{update.base_version:08}"
                answers.append({"resource_id": key, "name": name, "body": update.answers})
        for statement, rows in ((_UPDATE_RESOURCE, audits), (_INSERT_ATTACHMENT, answers)):
            if rows:
                connection.execute(statement, rows)
    return is_current
