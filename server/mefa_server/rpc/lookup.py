"""Resolves the names and id prefixes in requests, so that servicers receive only ids."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mefa._common.conventions import (
    MIN_ID_PREFIX_DIGITS,
    RESOURCE_KINDS,
    get_id_kind,
    parse_id_prefix,
)
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.fingerprints_pb2 import Fingerprint, Method
from mefa.v1.monitors_pb2 import Monitor
from mefa_server import limits
from mefa_server.audits.auditors import redact_message
from mefa_server.errors import InvalidInputError, NotFoundError
from mefa_server.storage.catalogue import (
    Catalogue,
    find_ids_by_prefix,
    get_latest_dataset_ids,
    group_ids_by_field,
    list_dataset_fingerprints,
)
from mefa_server.storage.credentials import Caller
from mefa_server.storage.store import Store

_MAX_LISTED_CANDIDATES = 10  # keeps an error message within gRPC's size limit
_MAX_QUOTED_CHARACTERS = 80  # of a reference or a name, for the same reason
_SHORT_PREFIX = re.compile(rf"([a-z]+_)?[0-9a-f]{{1,{MIN_ID_PREFIX_DIGITS - 1}}}")

# For all other requests, the message name contains the kind of its `id`, as in GetDatasetRequest.
_KIND_BY_REQUEST = {"RaiseBudgetRequest": "audit"}


class _Reference(NamedTuple):
    message: Any  # the request, or a message within it
    field: str
    kind: str
    text: str


class ReferenceResolver:
    """Resolves the references in the requests of one call.

    A reference keeps its first resolution for the whole call, even if the store changes.
    """

    def __init__(self, store: Store, caller: Caller) -> None:
        self._store, self._caller = store, caller
        self._resolved_ids: dict[tuple[str, str], str] = {}

    def resolve(self, request: Any) -> Any:
        """Replace each name or id prefix in `request` with an id, and return `request`."""
        for message, field, kind, text in _find_unresolved_references(request, self._caller):
            if (kind, text) not in self._resolved_ids:
                self._resolved_ids[kind, text] = self._look_up_id(kind, text)
            setattr(message, field, resource_id := self._resolved_ids[kind, text])
            self._resolved_ids[kind, resource_id] = resource_id
        return request

    def needs_lookup(self, request: Any) -> bool:
        """Return whether resolving `request` requires a blocking catalogue lookup."""
        return any(
            (reference.kind, reference.text) not in self._resolved_ids
            for reference in _find_unresolved_references(request, self._caller)
        )

    def _look_up_id(self, kind: str, text: str) -> str:
        with self._store.read(self._caller.tenant) as catalogue:
            return _ResourceFinder(catalogue, self._caller).find_id(kind, text)


def find_resource_ids(message: Any) -> list[str]:
    """Return the full ids in a request or resource. Names are user input, and are omitted."""
    return [
        reference.text for reference in _find_references(message) if get_id_kind(reference.text)
    ]


def _find_unresolved_references(message: Any, caller: Caller) -> Iterator[_Reference]:
    return (
        reference for reference in _find_references(message) if _needs_lookup(reference, caller)
    )


def _find_references(message: Any) -> Iterator[_Reference]:
    for field, kind in _get_id_fields(message.DESCRIPTOR):
        if text := getattr(message, field):
            yield _Reference(message, field, kind, text)
    for nested in _get_nested_id_fields(message.DESCRIPTOR):
        value = getattr(message, nested.name)
        for part in value if nested.is_repeated else [value]:
            yield from _find_references(part)


def _needs_lookup(reference: _Reference, caller: Caller) -> bool:
    if reference.kind in ("audit", "monitor") and not caller.is_owner:
        return True  # It may belong to another token.
    actual_kind = get_id_kind(reference.text)
    return actual_kind is None or (actual_kind, reference.kind) == ("dataset", "fingerprint")


@functools.cache
def _get_id_fields(descriptor: Any) -> tuple[tuple[str, str], ...]:
    """Return the name and the expected resource kind of each field that contains an id."""
    kinds = (
        (field.name, _get_expected_kind(descriptor.name, field.name)) for field in descriptor.fields
    )
    return tuple((name, kind) for name, kind in kinds if kind)


@functools.cache
def _get_nested_id_fields(descriptor: Any) -> tuple[Any, ...]:
    return tuple(
        field
        for field in descriptor.fields
        if (nested_type := field.message_type)
        and (_get_id_fields(nested_type) or _get_nested_id_fields(nested_type))
    )


def _get_expected_kind(message_name: str, field_name: str) -> str | None:
    if field_name == "id":
        words = [
            _KIND_BY_REQUEST.get(message_name),
            *map(str.lower, re.findall("[A-Z][a-z]+", message_name)),
        ]
        return next((word for word in words if word in RESOURCE_KINDS), None)
    return next((kind for kind in RESOURCE_KINDS if field_name.endswith(f"{kind}_id")), None)


class _ResourceFinder:
    """Finds resources among those that are visible to one caller.

    An auditor sees no other token's audits or monitors, and no dataset without a fingerprint.
    """

    def __init__(self, catalogue: Catalogue, caller: Caller) -> None:
        self._catalogue, self._caller, self._is_owner = catalogue, caller, caller.is_owner

    def find_id(self, kind: str, reference: str) -> str:
        """Return the id of the single resource of `kind` that `reference` identifies.

        A reference to a dataset also identifies that dataset's only fingerprint, unless a
        fingerprint has that name.

        Raises:
            NotFoundError: No resource matches `reference`.
            InvalidInputError: Several resources match `reference`.
        """
        ids_by_name = {} if get_id_kind(reference) else self._get_ids_by_name(kind)
        matches = ids_by_name.get(reference) or self._find_ids_by_prefix(kind, reference)
        if not matches:
            raise NotFoundError(self._format_not_found_message(kind, reference, ids_by_name))
        if len(matches) > 1:
            raise InvalidInputError(
                f"{_quote_text(reference)} could be {_format_candidates(matches)}. "
                "Pass one of these ids."
            )
        if get_id_kind(matches[0]) != kind:
            return self._get_only_fingerprint_id(matches[0], reference)
        return matches[0]

    def _get_ids_by_name(self, kind: str) -> dict[str, list[str]]:
        group_ids = functools.partial(group_ids_by_field, self._catalogue, self._caller)
        if kind == "audit":
            return group_ids(Audit, "suspect")
        if kind == "monitor":
            return group_ids(Monitor, "name")
        if kind not in ("dataset", "fingerprint"):
            return {}
        latest = get_latest_dataset_ids(self._catalogue, self._caller)
        if kind == "fingerprint":
            latest |= {name: ids[0] for name, ids in group_ids(Fingerprint, "name").items() if name}
        return {name: [resource_id] for name, resource_id in latest.items()}

    def _find_ids_by_prefix(self, kind: str, reference: str) -> list[str]:
        digits = parse_id_prefix(reference, kind)
        matches = find_ids_by_prefix(self._catalogue, self._caller, kind, digits) if digits else []
        if kind == "fingerprint":
            return matches + self._find_ids_by_prefix("dataset", reference)
        return matches

    def _get_only_fingerprint_id(self, dataset_id: str, reference: str) -> str:
        fingerprints = list_dataset_fingerprints(self._catalogue, dataset_id)
        dataset = _quote_text(reference) + ("" if reference == dataset_id else f" ({dataset_id})")
        if not fingerprints:
            raise NotFoundError(
                f"The dataset {dataset} has no fingerprint. Build one with `client.fingerprint` "
                "or `mefa fingerprint`. Each version needs its own."
            )
        for fingerprint in () if self._is_owner else fingerprints:
            redact_message(fingerprint)
        if len(fingerprints) > 1:
            raise InvalidInputError(
                f"The dataset {dataset} has {len(fingerprints):,} fingerprints: "
                f"{_format_candidates([_describe_fingerprint(each) for each in fingerprints])}. "
                "Pass one of these ids."
            )
        return fingerprints[0].id

    def _format_not_found_message(self, kind: str, reference: str, names: Iterable[str]) -> str:
        missing = f"There is no {kind} {_quote_text(reference)}."
        if self._is_owner and (suggestion := _find_closest_name(reference, names)):
            return f"{missing} Did you mean {_quote_text(suggestion)}?"
        if _SHORT_PREFIX.fullmatch(reference):
            return f"{missing} The start of an id needs {MIN_ID_PREFIX_DIGITS} digits or more."
        return f"{missing} List them to see what exists."


def _find_closest_name(reference: str, names: Iterable[str]) -> str | None:
    if len(reference) > limits.MAX_NAME_CHARACTERS:
        return None
    names_by_casefold = {name.casefold(): name for name in names}
    close_matches = difflib.get_close_matches(reference.casefold(), names_by_casefold, n=1)
    return names_by_casefold[close_matches[0]] if close_matches else None


def _describe_fingerprint(fingerprint: Fingerprint) -> str:
    method = Method.Name(fingerprint.method).removeprefix("METHOD_").lower()
    if label := fingerprint.schema.label.name:
        late = ", late columns" if fingerprint.late_columns else ""
        return f"{fingerprint.id} (label {_quote_text(label)}, {method}{late})"
    base = f", base {_quote_text(fingerprint.base.name)}" if fingerprint.HasField("base") else ""
    return f"{fingerprint.id} (language{base})"


def _format_candidates(candidates: Sequence[str]) -> str:
    omitted_count = len(candidates) - _MAX_LISTED_CANDIDATES
    more = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(candidates[:_MAX_LISTED_CANDIDATES]) + more


def _quote_text(text: str) -> str:
    return repr(text[:_MAX_QUOTED_CHARACTERS])
