"""JSON Lines, Arrow's files and archives as tools write them, and formats that are not read."""

import bz2
import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mefa._common import decompression
from mefa_server import limits
from mefa_server.data.readers import json_lines
from mefa_server.data.readers.base import ReadOptions
from mefa_server.data.reading import read_table, read_with_controls
from mefa_server.errors import InvalidInputError, LimitError
from tests.support.data import build_zip

RECORDS = [
    {"n": n, "score": n / 4, "day": "2024-01-31", "code": "007", "label": "ny"[n % 2]}
    for n in range(120)
]
FRAME = pd.DataFrame(RECORDS)
CSV = FRAME.to_csv(index=False).encode()


def read_contents(contents, file_format, **options):
    data = pa.BufferReader(contents.encode() if isinstance(contents, str) else contents)
    return read_table(data, ReadOptions(**{"format": file_format, "label": "label", **options}))


def to_json_lines(records=RECORDS):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def write_to_bytes(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def to_ipc(table, create_writer=pa.ipc.new_file, compression="zstd"):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with create_writer(buffer := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def to_tar(contents):
    entry, buffer = tarfile.TarInfo("a.csv"), io.BytesIO()
    entry.size = len(contents)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(contents))
    return buffer.getvalue()


@pytest.fixture(params=[2**19, 300], ids=["one batch", "many batches"])
def batch_size_variants(request, monkeypatch):
    monkeypatch.setattr(json_lines, "_BATCH_CHARACTERS", request.param)


@pytest.mark.usefixtures("batch_size_variants")
@pytest.mark.parametrize(
    "contents",
    [
        to_json_lines(),
        to_json_lines().rstrip(),
        to_json_lines().replace("\n", "\r\n\r\n"),
        "\ufeff" + to_json_lines(RECORDS[:60]) + "\ufeff" + to_json_lines(RECORDS[60:]),
        to_json_lines([RECORDS[0], *(dict(reversed(each.items())) for each in RECORDS[1:])]),
        to_json_lines().replace(".0,", ","),
        gzip.compress(to_json_lines().encode()),
        build_zip({"a.jsonl": to_json_lines()}),
    ],
    ids=range(8),
)
def test_json_lines_keep_their_values_and_types(contents):
    table = read_contents(contents, "json lines")
    assert table.arrow.to_pylist() == RECORDS
    assert (table.arrow["n"].type, table.arrow["score"].type) == (pa.int64(), pa.float64())
    assert not table.notes


@pytest.mark.usefixtures("batch_size_variants")
@pytest.mark.parametrize(
    ("first", "last", "expected", "note"),
    [
        (1.5, float("nan"), [1.5, None], ""),
        (None, True, [None, True], ""),
        ("a", "b\u2028c", ["a", "b\u2028c"], ""),
        (1, "NA", [1, None], "no one type"),
        (1, "2", [1, 2], "no one type"),
        (2, True, ["2", "true"], "no one type"),
        (1, 10**25 + 1, ["1", str(10**25 + 1)], "no one type"),
        (0.5, 10**17 + 1, ["0.5", str(10**17 + 1)], "no one type"),
        ("1", "2.5", ["1", "2.5"], "numbers in quotes"),
    ],
)
def test_no_json_value_is_altered_to_fit_its_column(first, last, expected, note):
    records = [each | {"odd": first if each["n"] < 60 else last} for each in RECORDS]
    table = read_contents(to_json_lines(records), "json lines")
    assert table.arrow["odd"].to_pylist() == [expected[0]] * 60 + [expected[1]] * 60
    assert [note in each for each in table.notes] == [True] * bool(note)


@pytest.mark.usefixtures("batch_size_variants")
def test_a_key_that_few_records_have_is_missing_in_the_others():
    records = [each | ({"rare": 7} if each["n"] == 100 else {}) for each in RECORDS]
    rare = read_contents(to_json_lines(records), "json lines").arrow["rare"]
    assert rare.to_pylist() == [None] * 100 + [7] + [None] * 19


@pytest.mark.usefixtures("batch_size_variants")
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (to_json_lines()[:-9], "Line 120 is not JSON"),
        (to_json_lines() + "\n[1]", "Line 122 is not a JSON object"),
        (to_json_lines() + '{"n": 1, "n": 2}', "Line 121 has the key 'n' twice"),
        (to_json_lines() + '{"code": "\\ud800"}', "Column 'code'"),
        (to_json_lines() + '{"meta": {"a": 1}}', "Column 'meta' holds lists or structures"),
        (to_json_lines() + '{"label": ["n", "y"]}', "'label' holds lists.*Multi-label"),
        (to_json_lines().encode("utf-16"), "not utf-8 text"),
        (FRAME.to_json(orient="records"), "a JSON document"),
        (FRAME.to_json(), "a JSON document"),
        (FRAME.to_json(orient="table", indent=2), "a JSON document"),
        ("\n", "no records"),
    ],
    ids=range(11),
)
def test_invalid_json_lines_are_refused_with_the_cause(contents, message):
    with pytest.raises(InvalidInputError, match=f"^a.jsonl: .*{message}"):
        read_contents(contents, "json lines", file_name="a.jsonl")


@pytest.mark.parametrize(
    "contents",
    [
        write_to_bytes(FRAME.to_feather),
        write_to_bytes(pl.DataFrame(RECORDS).write_ipc),
        write_to_bytes(
            lambda file: pl.DataFrame(RECORDS).write_ipc_stream(file, compression="lz4")
        ),
        to_ipc(pa.Table.from_pylist(RECORDS), compression=None),
    ],
    ids=range(4),
)
def test_arrows_files_and_streams_are_read(contents):
    assert read_contents(contents, "feather").arrow.to_pylist() == RECORDS


def test_members_and_controls_may_come_in_different_formats():
    records = [each | {"score": each["n"] / 100} for each in RECORDS]
    members = pl.DataFrame(records).cast({"code": pl.Categorical, "score": pl.Decimal(10, 4)})
    files = {
        "feather": write_to_bytes(members.write_ipc),
        "json lines": to_json_lines(records).encode(),
    }
    table, count = read_with_controls(
        *((pa.BufferReader(files[name]), ReadOptions(format=name, label="label")) for name in files)
    )
    assert (table.arrow.to_pylist(), count) == (records * 2, 120)


def test_a_zipped_csv_may_have_documents_beside_it():
    files = {"d/": "", "d/a.csv": CSV, "__MACOSX/d/._a.csv": b"\0\5", "d/README.txt": "Hello"}
    assert read_contents(build_zip(files), "delimited").arrow.to_pylist() == RECORDS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (build_zip({"train.csv": CSV, "test.csv": CSV}), "2 files .'train.csv', 'test.csv'"),
        (build_zip({}), "0 files"),
        (build_zip({"a.csv": CSV}, zipfile.ZIP_BZIP2), "other than Deflate"),
        (build_zip({"a.csv": CSV})[:-30], "cannot be read"),
        (build_zip({"a.xlsx": write_to_bytes(FRAME.to_excel)}), "an archive within an archive"),
        (
            write_to_bytes(FRAME.to_excel),
            "is an Excel workbook, not delimited. Give it the extension .xlsx",
        ),
        (FRAME.to_parquet(), "is Parquet, not delimited. Give it the extension .parquet"),
        (to_tar(CSV), "a tar archive, which is not read"),
        (bz2.compress(CSV), "bzip2, which is not read"),
        (pickle.dumps(FRAME), "a pickle, which is not read"),
        (write_to_bytes(lambda file: np.save(file, np.eye(3))), "NumPy array, which is not read"),
        (write_to_bytes(FRAME.to_stata), "a Stata file, which is not read"),
        (b"% A comment\n@RELATION r\n@attribute n real\n@data\n" + CSV, "ARFF, which is not read"),
        ("1 1:0.5 2:7\n0 1:0.25 2:8\n" * 60, "LIBSVM text, which is not read"),
        ("| n | label |\n|--:|:---|\n" + "| 1 | y |\n" * 120, "Markdown table, which is not read"),
        ("-- A dump\n" + "INSERT INTO t VALUES (1, 'y');\n" * 120, "SQL script, which is not read"),
    ],
    ids=range(16),
)
def test_a_file_that_is_not_delimited_text_is_refused_with_its_format(contents, message):
    with pytest.raises(InvalidInputError, match=message):
        read_contents(contents, "delimited")


@pytest.mark.parametrize("name", ["PAR1", "ORCID", "FEA1", "BZh", "set size"])
def test_a_column_may_start_as_another_format_does(name):
    assert read_contents(name.encode() + CSV[1:], "delimited").arrow.column_names[0] == name


def test_partition_directories_become_columns():
    partitions = ["zip=007/rate=0.5/to=a%2Fb", "zip=12/rate=__HIVE_DEFAULT_PARTITION__/to=c"]
    files = {f"{partition}/0.parquet": FRAME.to_parquet() for partition in partitions}
    rows = (
        read_contents(build_zip(files), "parquet folder")
        .arrow.select(["zip", "rate", "to"])
        .to_pylist()
    )
    assert [list(row.values()) for row in rows[119:121]] == [["007", 0.5, "a/b"], ["12", None, "c"]]


def test_parts_may_have_different_inferred_types():
    second = FRAME.assign(n=FRAME["n"] + 0.5, code=np.nan).iloc[::-1, ::-1]
    parts = [FRAME, second, FRAME[:0].astype(str)]
    table = read_contents(
        build_zip({f"{n}.pq": p.to_parquet() for n, p in enumerate(parts)}), "parquet folder"
    )
    assert table.arrow["n"].to_pylist()[119:121] == [119, 119.5]
    assert table.arrow["code"].to_pylist()[119:121] == ["007", None]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (
            "b.parquet",
            FRAME.drop(columns="n").to_parquet(),
            "'b.parquet' differ in the columns 'n'",
        ),
        ("k=1/b.parquet", FRAME.to_parquet(), "differ in the columns 'k'"),
        ("b.parquet", FRAME.astype(str).to_parquet(), "'n' is int64 in 'a.parquet', and .*string"),
        ("b.parquet", FRAME.to_parquet()[:-9], "'b.parquet' cannot be read"),
        ("_delta_log/0.json", "{}", "a Delta Lake table, which is not read"),
    ],
    ids=range(5),
)
def test_inconsistent_parquet_parts_are_refused_with_the_cause(name, contents, message):
    with pytest.raises(InvalidInputError, match=message):
        read_contents(
            build_zip({"a.parquet": FRAME.to_parquet(), name: contents}), "parquet folder"
        )


def test_the_index_of_a_larger_table_is_not_given_to_a_part():
    part = pa.Table.from_pandas(pd.concat([FRAME] * 2, ignore_index=True).rename_axis("id"))[120:]
    assert (
        "id"
        not in read_contents(
            write_to_bytes(lambda f: pq.write_table(part, f)), "parquet"
        ).arrow.column_names
    )


def build_bombs():
    """Return (format, contents) pairs that each decompress to over 2 MiB."""
    zeros = pa.table({"n": np.zeros(2**19)})
    repeated = pa.table({"text": ["x" * 2**12] * 2**10})
    dictionary_encoded = pa.table({"text": pa.array(["x" * 2**22]).dictionary_encode()})
    string_views = pl.DataFrame({"text": ["x" * 2**12]})[[0] * 2**10]
    part = write_to_bytes(lambda file: pq.write_table(repeated[:200], file))
    return [
        ("delimited", build_zip({"a.csv": CSV * 2_000})),
        ("json lines", gzip.compress(to_json_lines().encode() * 500, 1)),
        ("feather", to_ipc(zeros)),
        ("feather", to_ipc(zeros, pa.ipc.new_stream, "lz4")),
        ("feather", to_ipc(dictionary_encoded)),
        ("feather", to_ipc(pa.table({"text": repeated["text"].dictionary_encode()}))),
        ("feather", to_ipc(pa.table(string_views))),
        ("parquet", write_to_bytes(lambda file: pq.write_table(repeated, file))),
        ("parquet folder", build_zip({f"{n}.parquet": part for n in range(4)})),
    ]


@pytest.mark.parametrize(("file_format", "contents"), build_bombs(), ids=range(9))
def test_a_file_that_decompresses_past_the_limit_is_refused(monkeypatch, file_format, contents):
    monkeypatch.setattr(decompression, "MAX_UNPACKED_BYTES", 2**21)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**21)
    assert len(contents) < 2**18
    with pytest.raises(LimitError, match="unpacks to more than 2,097,152 bytes"):
        read_contents(contents, file_format)


@pytest.mark.parametrize(
    ("file_format", "contents"),
    [("feather", to_ipc(pa.table({"n": pa.nulls(2_000)}))), ("json lines", to_json_lines() * 2)],
    ids=range(2),
)
def test_too_many_cells_are_refused(monkeypatch, file_format, contents):
    monkeypatch.setattr(limits, "MAX_CELLS", 1_000)
    with pytest.raises(LimitError, match="1,000 cells"):
        read_contents(contents, file_format)
