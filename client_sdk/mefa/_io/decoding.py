"""Decodes downloaded records to the owner's types, and writes offline queries to files."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mefa._common.conventions import JSON_METADATA_KEY, drop_null_fields
from mefa._common.delimited import get_formula_notes
from mefa._common.photos import PHOTO_SUFFIXES, decode_pixels
from mefa._io.destinations import get_photo_column, save_directory
from mefa._io.files import FilePath, log_file_notes, save_file
from mefa._io.serialization import format_interval_columns, parse_intervals
from mefa.v1.datasets_pb2 import Column, Schema
from mefa.v1.predictions_pb2 import Queries

Records = Any  # a DataFrame, PhotoFiles, or an array of shape [record, ...]

QUERY_ID = "query_id"
_PHOTO_TABLE_FILE_NAME = "queries.csv"


@dataclass(frozen=True)
class PhotoFiles:
    """The owner's photo files, byte for byte. Like an array, it supports slice and list indices."""

    contents: Sequence[bytes]

    def __len__(self) -> int:
        return len(self.contents)

    def __getitem__(self, rows: Any) -> PhotoFiles:
        return PhotoFiles([self.contents[row] for row in np.arange(len(self))[rows]])

    def decode_arrays(self) -> Any:
        """Decode the photos for a callable: one stacked array if their sizes match, else a list."""
        photos = [decode_pixels(file) for file in self.contents]
        return np.stack(photos) if len({photo.shape for photo in photos}) == 1 else photos


def decode_records(stream: bytes, schema: Schema) -> Records:
    """Decode one Arrow IPC `stream` to a DataFrame, an array or `PhotoFiles`."""
    return decode_pages([stream], schema)


def decode_pages(streams: Sequence[bytes], schema: Schema) -> Records:
    """Concatenate Arrow IPC `streams`, and decode them to a DataFrame, an array or `PhotoFiles`."""
    table = pa.concat_tables(pa.ipc.open_stream(stream).read_all() for stream in streams)
    if shape := schema.features[0].shape:
        values = table[0].combine_chunks().flatten().to_numpy(zero_copy_only=False, writable=True)
        return values.reshape(-1, *shape)
    if get_photo_column(schema) and table.num_columns == 1:
        return PhotoFiles(table[0].to_pylist())
    frame = _convert_to_frame(table)
    return frame.to_numpy() if _was_array(table) else frame


def decode_release(contents: bytes, schema: Schema) -> Any:
    """Decode a release to a DataFrame, or to `(x, y)` for arrays and photo directories."""
    if schema.features[0].shape:
        with np.load(io.BytesIO(contents)) as arrays:
            return arrays["x"], arrays["y"]
    table = pq.read_table(pa.BufferReader(contents))
    if b"mefa_photo_folder" in (table.schema.metadata or {}):
        return PhotoFiles(table[0].to_pylist()).decode_arrays(), np.array(table[1].to_pylist())
    frame = _convert_to_frame(table)
    return (
        (frame.iloc[:, :-1].to_numpy(), frame.iloc[:, -1].to_numpy())
        if _was_array(table)
        else frame
    )


def take_rows(records: Records, rows: Any) -> Records:
    """Return the records at the indices or slice `rows`. A DataFrame's index is reset."""
    if isinstance(records, pd.DataFrame):
        return records.iloc[rows].reset_index(drop=True)
    return records[rows]


def _was_array(table: pa.Table) -> bool:
    return bool((table.schema.metadata or {}).get(b"mefa_array"))


def _convert_to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to pandas, restoring nullable, nested, categorical and interval types."""
    frame: pd.DataFrame = table.to_pandas(use_threads=False)
    if table.schema.pandas_metadata is None:
        # With a null, pandas would convert integers to floats, and round large values.
        nullable_dtypes = {
            pa.int64(): pd.Int64Dtype(),
            pa.uint64(): pd.UInt64Dtype(),
            pa.bool_(): pd.BooleanDtype(),
        }
        for field in table.schema:
            if field.nullable and field.type in nullable_dtypes:
                frame[field.name] = table[field.name].to_pandas(types_mapper=nullable_dtypes.get)
    for field in table.schema:  # such as chat messages, which pandas would convert to arrays
        if JSON_METADATA_KEY in (field.metadata or {}):
            cells = (cell and json.loads(cell) for cell in table[field.name].to_pylist())
            frame[field.name] = np.fromiter(cells, object)
        elif pa.types.is_list(field.type) or pa.types.is_struct(field.type):
            frame[field.name] = np.fromiter(drop_null_fields(table[field.name].to_pylist()), object)
    categories = json.loads((table.schema.metadata or {}).get(b"mefa_categories", "{}"))
    for name in (name for name in frame.columns if str(name) in categories):
        frame[name] = frame[name].astype(pd.CategoricalDtype(*categories[str(name)]))
    intervals = json.loads((table.schema.metadata or {}).get(b"mefa_intervals", "{}"))
    for name in (name for name in frame.columns if str(name) in intervals):
        frame[name] = parse_intervals(frame[name], intervals[str(name)])
    return frame


def save_queries(path: FilePath, pages: Iterable[Queries], schema: Schema) -> None:
    """Write the queries in `pages` to `path`, in the format of its suffix or as photo files."""
    if name := get_photo_column(schema):
        save_directory(path, _generate_photo_files(pages, name))
    else:
        save_file(path, _serialize_queries(Path(path).suffix.lower(), list(pages), schema))


def _serialize_queries(suffix: str, pages: list[Queries], schema: Schema) -> bytes:
    ids = [query_id for page in pages for query_id in page.ids]
    parts, buffer = [decode_records(page.arrow, schema) for page in pages], io.BytesIO()
    if schema.features[0].shape:
        np.savez(buffer, query_id=ids, x=np.concatenate(parts))
    else:
        frame = pd.concat(map(pd.DataFrame, parts), ignore_index=True).rename(columns=str)
        frame.insert(0, QUERY_ID, ids, allow_duplicates=True)
        if suffix == ".jsonl":
            frame["messages"] = frame["messages"].map(json.loads)
            frame.to_json(buffer, orient="records", lines=True, force_ascii=False)
        elif suffix == ".csv":
            # A carriage return in a cell is quoted only if the line terminator contains one.
            frame.to_csv(buffer, index=False, lineterminator="\r\n")
            records = pa.concat_tables(pa.ipc.open_stream(page.arrow).read_all() for page in pages)
            log_file_notes(get_formula_notes(records, safe_suffix=".parquet"))
        else:
            format_interval_columns(frame)[0].to_parquet(buffer, index=False)
    return buffer.getvalue()


def _generate_photo_files(pages: Iterable[Queries], name: str) -> Iterator[tuple[str, bytes]]:
    """Yield (file name, contents) for each photo, and then for the table that lists them.

    Each photo is named after its query id, because its original name could reveal its label.
    """
    table_pages = []
    for page in pages:
        table, names = pa.ipc.open_stream(page.arrow).read_all(), []
        for query_id, contents in zip(page.ids, table[name].to_pylist(), strict=True):
            names.append(f"{query_id}{_detect_photo_suffix(contents)}")
            yield names[-1], contents
        table = table.set_column(table.column_names.index(name), name, pa.array(names, pa.string()))
        with pa.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        table_pages.append(Queries(ids=page.ids, arrow=stream.getvalue()))
    yield (
        _PHOTO_TABLE_FILE_NAME,
        _serialize_queries(".csv", table_pages, Schema(features=[Column(name=name)])),
    )


def _detect_photo_suffix(photo: bytes) -> str:
    image_format = Image.open(io.BytesIO(photo)).format or ""
    # Pillow reports a JPEG with several frames as "MPO".
    return PHOTO_SUFFIXES.get(image_format, PHOTO_SUFFIXES["JPEG"])[0]
