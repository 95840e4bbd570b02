"""An uploaded file loses the metadata that marks photos, and keeps all other metadata."""

import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mefa._common.conventions import JSON_METADATA_KEY
from mefa_server.data.readers.base import ReadOptions
from mefa_server.data.reading import read_table
from mefa_server.data.record_kinds import (
    PHOTO_DIRECTORY_METADATA_KEY,
    PHOTO_METADATA_KEY,
    find_photo_column,
    is_json_field,
)
from mefa_server.data.table import get_index_columns

ROW_COUNT = 200


def read_marked_table(field_metadata):
    """Read a Parquet file that has a named index, a marked column and the directory mark."""
    frame = pd.DataFrame(
        {"width": range(ROW_COUNT), "label": ["cat", "dog"] * (ROW_COUNT // 2)},
        index=pd.Index([f"r{index}" for index in range(ROW_COUNT)], name="id"),
    )
    field = pa.field("photo", pa.large_string(), metadata=field_metadata)
    table = pa.Table.from_pandas(frame).append_column(
        field, pa.repeat("1", ROW_COUNT).cast(field.type)
    )
    metadata = table.schema.metadata | {PHOTO_DIRECTORY_METADATA_KEY: b"1"}
    pq.write_table(table.replace_schema_metadata(metadata), file := io.BytesIO())
    return read_table(
        pa.BufferReader(file.getvalue()), ReadOptions(format="parquet", label="label")
    )


@pytest.mark.parametrize("is_json", [False, True])
def test_only_photo_metadata_is_removed(is_json):
    other_metadata = {JSON_METADATA_KEY: b"1"} if is_json else {}
    arrow = read_marked_table({PHOTO_METADATA_KEY: b"1"} | other_metadata).arrow
    assert not find_photo_column(arrow.schema)
    assert get_index_columns(arrow) == ["id"]
    assert is_json_field(arrow.field("photo")) == is_json
    assert PHOTO_DIRECTORY_METADATA_KEY not in arrow.schema.metadata
