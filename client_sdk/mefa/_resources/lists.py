"""Defines the lists of resources that the client returns."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex, overload

from mefa._resources.base import Resource, get_listing_row, render_listing
from mefa._transport.connection import Connection
from mefa.v1 import authentication_pb2, evaluation_pb2, fingerprints_pb2, jobs_pb2, monitors_pb2

# Each collection maps to the stub attribute of `Connection` and the request type that list it.
_LIST_RPCS: dict[str, tuple[str, Callable[..., Any]]] = {
    "datasets": ("fingerprints", fingerprints_pb2.ListDatasetsRequest),
    "deliveries": ("fingerprints", fingerprints_pb2.ListDeliveriesRequest),
    "fingerprints": ("fingerprints", fingerprints_pb2.ListFingerprintsRequest),
    "audits": ("audits", authentication_pb2.ListAuditsRequest),
    "evaluations": ("evaluations", evaluation_pb2.ListEvaluationsRequest),
    "jobs": ("jobs", jobs_pb2.ListJobsRequest),
    "monitors": ("monitors", monitors_pb2.ListMonitorsRequest),
}


class Page[T](NamedTuple):
    """Consecutive items of a list, and the token of the next page, which is empty at the end."""

    items: list[T]
    next_token: str


class PagedList[T](Sequence[T]):
    """A read-only list that fetches its pages from the server on demand, and caches them.

    It supports indexing, slicing, `len`, `in`, `+` and `==` as a list does. `list(...)` returns a
    mutable copy. Iteration and non-negative indices fetch only the pages that they need.

    The client fetches the remaining pages before it modifies anything on the server, and when it
    is closed. Only other clients and running jobs can therefore affect the later pages. An
    operation that fetches a page raises `MefaError` if the request fails, and can be repeated.
    """

    def __init__(self, fetch_page: Callable[[str], Page[T]]) -> None:
        """Fetch the first page. `fetch_page` takes a page token, which is empty for that page."""
        self._fetch_page: Callable[[str], Page[T]] = fetch_page
        self._fetched: Page[T] = fetch_page("")

    def fetch_all(self) -> None:
        """Fetch the remaining pages now."""
        self._fetch_items()

    def _fetch_items(self, min_count: int | None = None) -> list[T]:
        """Return the cached items, after fetching at least `min_count`, or by default all."""
        while (fetched := self._fetched).next_token and (
            min_count is None or len(fetched.items) < min_count
        ):
            page = self._fetch_page(fetched.next_token)
            # One assignment updates the items and the token, so that neither an interrupt nor
            # another thread can cause a page to be skipped or repeated.
            extended = Page(fetched.items + page.items, page.next_token)
            if self._fetched is fetched:
                self._fetched = extended
        return fetched.items

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        return self._fetch_items(_get_required_count(index))[index]

    def __iter__(self) -> Iterator[T]:
        for index in itertools.count():
            if index >= len(items := self._fetch_items(index + 1)):
                return
            yield items[index]

    def __len__(self) -> int:
        return len(self._fetch_items())

    def __bool__(self) -> bool:
        return bool(self._fetch_items(1))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PagedList):
            return NotImplemented
        return self._fetch_items() == list(other)

    def __add__[U](self, other: list[U] | PagedList[U]) -> list[T | U]:
        return [*self, *other] if isinstance(other, list | PagedList) else NotImplemented

    def __radd__[U](self, other: list[U]) -> list[T | U]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as a plain list, which has no connection."""
        return list, (self._fetch_items(),)

    def __repr__(self) -> str:
        return repr(self._fetch_items())

    def _repr_html_(self) -> str | None:
        if self and not isinstance(self[0], Resource):
            return None  # A notebook then shows the repr.
        return render_listing(self, get_listing_row)


def _get_required_count(index: SupportsIndex | slice) -> int | None:
    """Return the number of leading items that `index` depends on, or None if it needs them all."""
    if not isinstance(index, slice):
        return position + 1 if (position := operator.index(index)) >= 0 else None
    is_forward = (index.start or 0) >= 0 and (index.step or 1) > 0
    return index.stop if is_forward and index.stop is not None and index.stop >= 0 else None


class ResourceList[T](list[T]):
    """A list of resources and errors, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return render_listing(self, get_listing_row)


def list_collection[T](
    connection: Connection, collection: str, convert: Callable[[Any], T], dataset_id: str = ""
) -> PagedList[T]:
    """List a collection, oldest first. The first page is fetched immediately.

    Args:
        connection: The connection to the server.
        collection: A key of `_LIST_RPCS`, such as "datasets".
        convert: A function that converts each protobuf message to an item.
        dataset_id: The name or id of a dataset to filter by, or "" for no filter.
    """
    stub_name, request_type = _LIST_RPCS[collection]
    method = getattr(getattr(connection, stub_name), f"List{collection.title()}")
    filters = {"dataset_id": dataset_id} if dataset_id else {}

    def fetch_page(token: str) -> Page[T]:
        response = connection.call(method, request_type(page_token=token, **filters))
        messages = getattr(response, collection)
        if filters and messages and messages[0].dataset_id:
            # By the next page, a name could refer to a newer version.
            filters["dataset_id"] = messages[0].dataset_id
        return Page(list(map(convert, messages)), response.next_page_token)

    items = PagedList(fetch_page)
    connection.track_list(items)
    return items


def list_messages(connection: Connection, collection: str) -> list[Any]:
    """Return every protobuf message of `collection`, oldest first."""
    return list(list_collection(connection, collection, lambda message: message))
