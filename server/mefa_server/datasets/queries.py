"""This module serializes records as queries, which contain only their features."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa.v1.predictions_pb2 import Queries, Values
from mefa_server.data.encoding import to_seconds
from mefa_server.data.record_kinds import embed_photo_files, is_photo
from mefa_server.data.table import cast_to_floats, decode_dictionary, get_value_type
from mefa_server.data.writing import render_iso_times
from mefa_server.datasets.files import serialize_arrow
from mefa_server.errors import require_valid_input
from mefa_server.stats.arrays import Ints

_PAGE_BYTES = 3 * 2**20  # This is within the 4 MiB that gRPC clients accept by default.
_BYTES_PER_VALUE = 10


class PhotoSource(Protocol):
    """A source of photo files, which are addressed by their SHA-256."""

    def get_size(self, digest: str) -> int:
        """Return the size in bytes of the photo `digest`."""
        ...

    def read(self, digest: str) -> bytes:
        """Return the contents of the photo `digest`."""
        ...


class QueryWriter:
    """A serializer of rows of `features` as `Queries` messages of bounded size.

    Each method's `arrow` parameter selects an Arrow stream instead of typed values.
    """

    def __init__(self, features: pa.Table, photos: PhotoSource) -> None:
        self._features, self._photos = features, photos
        # An upper bound on each record's bytes in a message: as typed values, and as Arrow.
        self._sizes = np.zeros((2, len(features)))
        for field, column in zip(
            features.schema, map(decode_dictionary, features.columns), strict=True
        ):
            if is_photo(field):
                self._sizes += (
                    np.array(list(map(photos.get_size, column.to_pylist()))) + _BYTES_PER_VALUE
                )
            elif pa.types.is_fixed_size_list(column.type):
                widths = [[_BYTES_PER_VALUE], [column.type.value_type.bit_width / 8]]
                self._sizes += column.type.list_size * np.array(widths)
            elif get_value_type(column.type) == "TEXT" and column.null_count < len(column):
                self._sizes += pc.binary_length(column).fill_null(0).to_numpy() + _BYTES_PER_VALUE
            else:
                self._sizes += _BYTES_PER_VALUE * (
                    4 if get_value_type(column.type) == "TIME" else 1
                )

    def count_fitting_records(self, records: Ints, arrow: bool) -> int:
        """Return how many of the first `records` fit in one message, which is at least 1."""
        return max(int(np.searchsorted(self._sizes[int(arrow), records].cumsum(), _PAGE_BYTES)), 1)

    def iter_pages(self, records: Ints, arrow: bool) -> Iterator[Queries]:
        """Yield all of `records` as messages. A query's id is its index in `records`."""
        ids = np.arange(len(records))
        while len(ids):
            page, ids = np.split(ids, [self.count_fitting_records(records[ids], arrow)])
            yield self.write(page, records[page], arrow)

    def write(self, ids: Ints, records: Ints, arrow: bool) -> Queries:
        """Return one message with the features of `records`, under the query ids `ids`."""
        selected = embed_photo_files(self._features.take(records), self._photos.read)
        if arrow:
            return Queries(ids=ids.tolist(), arrow=serialize_arrow(selected))
        columns = [
            _to_values_message(n, decode_dictionary(selected[n]).combine_chunks())
            for n in selected.column_names
        ]
        return Queries(ids=ids.tolist(), columns=columns)


def _to_values_message(name: str, column: pa.Array) -> Values:
    if pa.types.is_large_binary(column.type):
        return Values(name=name, photos=column.to_pylist())
    column = column.flatten() if pa.types.is_fixed_size_list(column.type) else column
    missing = pc.indices_nonzero(pc.is_null(column, nan_is_null=True)).to_pylist()
    values = Values(name=name, missing=missing)
    match get_value_type(column.type):
        case "NUMBER":
            column = to_seconds(column) if pa.types.is_duration(column.type) else column
            numbers = cast_to_floats(column).to_numpy(zero_copy_only=False)
            values.numbers.extend(np.where(np.isnan(numbers), 0, numbers).tolist())
        case "INTEGER":
            require_valid_input(
                (pc.max(column).as_py() or 0) < 2**63, f"Column {name!r} needs `arrow` queries."
            )
            values.integers.extend(
                column.fill_null(0).cast(pa.int64(), safe=False).to_numpy().tolist()
            )
        case "BOOLEAN":
            values.booleans.extend(column.fill_null(False).to_pylist())
        case "TIME":
            values.texts.extend(_format_iso_times(column))
        case _:
            values.texts.extend(text or "" for text in column.to_pylist())
    return values


def _format_iso_times(column: pa.Array) -> list[str]:
    try:
        return [time.isoformat() if time else "" for time in column.to_pylist()]
    except OverflowError, ValueError:  # Python's `datetime` ends at the year 9999.
        return list(render_iso_times(column).fill_null("").to_pylist())
