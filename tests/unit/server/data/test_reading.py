"""Reading delimited files in the dialects that spreadsheets and databases export."""

import csv
import gzip
import io

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mefa._common import decompression
from mefa_server.data.encoding import fit_encoding
from mefa_server.data.readers.base import ReadOptions
from mefa_server.data.reading import collect_label_notes, read_table, read_with_controls
from mefa_server.errors import InvalidInputError, LimitError, ServiceError

HEADER = ["age", "score", "city", "label"]
ROWS = [
    [str(20 + n % 50), f"{n / 4:.2f}", ["Oslo", "St. Ives, UK", "NA"][n % 3], "ny"[n % 2]]
    for n in range(120)
]


def to_csv(rows=ROWS, header=HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(
        [header, *rows] if header else rows
    )
    return buffer.getvalue()


def read_contents(contents, **options):
    data = pa.BufferReader(contents.encode() if isinstance(contents, str) else contents)
    return read_table(data, ReadOptions(**{"format": "delimited", "label": "label", **options}))


def use_decimal_commas(rows=ROWS):
    return [[row[0], row[1].replace(".", ","), *row[2:]] for row in rows]


VARIANTS = {
    "semicolons": to_csv(delimiter=";"),
    "tabs": to_csv(delimiter="\t"),
    "bars": to_csv(delimiter="|"),
    "spaces": to_csv(delimiter=" "),
    "decimal commas": to_csv(use_decimal_commas(), delimiter=";"),
    "quoted decimal commas": to_csv(use_decimal_commas()),
    "byte-order mark": "\ufeff" + to_csv(),
    "Windows lines": to_csv(lineterminator="\r\n"),
    "old Mac lines": to_csv(lineterminator="\r"),
    "all quoted": to_csv(quoting=csv.QUOTE_ALL),
    "padded": to_csv(
        [[f"  {cell} " for cell in row] for row in ROWS], [f" {name} " for name in HEADER]
    ),
    "empty rows": "\n" + to_csv().replace("\n", "\n,,,\n\n  \n", 5) + ",,,\n",
    "a title": "Customers, 2024\n\n" + to_csv(),
    "a padded title": "Customers,,,\nExported on,2024-01-01,,\n,,,\n" + to_csv(),
    "a separator hint": "sep=;\n" + to_csv(delimiter=";"),
    "trailing separators": to_csv().replace("\n", ",\n"),
    "gzip": gzip.compress(to_csv().encode()),
}


@pytest.mark.parametrize("label", ["label", "LABEL", -1])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_file_does(variant, label):
    table = read_contents(VARIANTS[variant], label=label).arrow
    assert table.column_names == HEADER
    assert table.to_pylist()[1:3] == [
        {"age": 21, "score": 0.25, "city": "St. Ives, UK", "label": "y"},
        {"age": 22, "score": 0.5, "city": "NA", "label": "n"},
    ]
    assert table.equals(read_contents(to_csv()).arrow)


def test_a_file_with_no_header_keeps_its_first_record():
    assert len(read_contents(to_csv(header=None), label=-1).y) == 120
    assert read_contents(to_csv(header=None), names=tuple(HEADER)).arrow.equals(
        read_contents(to_csv()).arrow
    )


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([["years", "m/s", "", ""]], []),
        ([["(a)", "", "-", ""], ["int", "float", "str", "str"]], []),
        ([], [["Total", "1785", "", ""], ["Mean:", "14.9", "", ""]]),
    ],
)
def test_unit_and_total_rows_are_not_records(above, below):
    table = read_contents(to_csv([*above, *ROWS, *below]))
    assert table.arrow.equals(read_contents(to_csv()).arrow)
    for row in [*above, *below]:
        assert any(note.startswith(f"The row {row[0]!r}") for note in table.notes)


@pytest.mark.parametrize(
    "rows",
    [
        [["unknown", "0.5", "Bath", "n"], *ROWS],
        [["unknown", "unknown", "Oslo", "n"], *ROWS],
        [["unknown", "", "Bath", ""], *ROWS],
        [["<18", ">99", "", ""], *ROWS],
        [*ROWS, ["", "", "Total", "n"]],
    ],
    ids=range(5),
)
def test_an_unusual_first_or_last_record_is_kept(rows):
    assert len(read_contents(to_csv(rows)).y) == 121


@pytest.mark.parametrize("marker", ["NULL", "\\N", "<NULL>", "(null)", "[NULL]", "<NA>"])
def test_a_null_marker_is_missing_in_any_column(marker):
    table = read_contents(to_csv([*ROWS[:5], [marker] * 4, *ROWS[5:]]))
    assert table.arrow.to_pylist()[5] == dict.fromkeys(HEADER)
    assert table.arrow.schema.types == read_contents(to_csv()).arrow.schema.types
    assert (table.classes, table.original_text["label"][5].as_py()) == (["n", "y"], marker)
    assert f"'label': {marker!r} is read as a missing value." in table.notes


@pytest.mark.parametrize(
    ("classes", "note"),
    [
        (["a", "b", "NA"], "'NA' counts as a class"),
        (["a", "b", "a|b"], "Multi-label"),
        (["['a']", "['b']", "['a', 'b']"], "Multi-label"),
        (["none", "[0, 1]", "St. Ives, UK"], ""),
    ],
)
def test_labels_that_may_be_missing_values_or_lists_get_a_note(classes, note):
    notes = collect_label_notes(read_contents(to_csv_with_scores(classes), label="score"))
    assert [note in each for each in notes] == [True] * bool(note)


def test_null_markers_among_numbers_are_missing_values():
    rows = [
        [missing_value, *row[1:]]
        for missing_value, row in zip(["", "NA", "?", "n/a"], ROWS, strict=False)
    ] + ROWS
    assert read_contents(to_csv(rows)).arrow["age"].to_pylist()[:5] == [None] * 4 + [20]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            to_csv([[f"1,{n + 100}", "1", *row[2:]] for n, row in enumerate(ROWS)]),
            "'1,100' could have a decimal comma",
        ),
        (to_csv() + "1,2\n", "Row 122 has 2 cells"),
        (to_csv() + to_csv(), "repeats the header"),
        (to_csv(header=["a", "a", "b", "label"]), "Several columns are named 'a'"),
        (to_csv().replace("Oslo", "Århus").encode("cp1252"), "not utf-8 text"),
        (to_csv().encode("utf-16"), "not utf-8 text"),
        (to_csv(header=None), "if the file has no header"),
        (gzip.compress(to_csv().encode())[:-40], "cannot be read"),
        ("", "no rows"),
    ],
    ids=range(9),
)
def test_an_ambiguous_or_invalid_file_is_refused_with_the_cause(contents, message):
    with pytest.raises(InvalidInputError, match=message):
        read_contents(contents)


def test_an_encoding_can_be_named():
    assert read_contents(to_csv().encode("utf-16"), encoding="utf-16").arrow.equals(
        read_contents(to_csv()).arrow
    )


def test_members_and_controls_may_be_saved_differently():
    options = ReadOptions(format="delimited", label="label")
    files = [
        (pa.BufferReader(VARIANTS[name].encode()), options) for name in ("tabs", "decimal commas")
    ]
    table, members = read_with_controls(*files)
    assert table.arrow.slice(members).equals(table.arrow.slice(0, members))


def to_csv_with_scores(values):
    return to_csv([[row[0], values[n % len(values)], *row[2:]] for n, row in enumerate(ROWS)])


@pytest.mark.parametrize(
    ("values", "label", "expected"),
    [
        (["1.1", "1.10", "2.1"], "label", ["1.1", "1.10", "2.1"]),
        (["1,1", "1,10", "2,1", "NA"], "label", ["1.1", "1.10", "2.1", None]),
        (["1.1", "1.10"], "SCORE", ["1.1", "1.10"]),
        (["1.1", "1.10"], 1, ["1.1", "1.10"]),
        (["1.1", "1.10"], "label", [1.1, 1.1]),
        (["1.1", "1.10", "2.5", "2.50", "3.5"], "label", [1.1, 1.1, 2.5, 2.5, 3.5]),
        (["1", "1.0", "2.5"], "score", [1.0, 1.0, 2.5]),
        (["1,000.5", "1000.5", "2.5"], "score", [1000.5, 1000.5, 2.5]),
        (["0.1", "0.10", *(f"{n}.5" for n in range(98))], "label", ["0.1", "0.10"]),
        (["0.1", "0.10", *(f"{n}.5" for n in range(99))], "label", [0.1, 0.1]),
    ],
)
def test_codes_that_a_number_would_merge_stay_text(values, label, expected):
    table = read_contents(to_csv_with_scores(values), label=label)
    assert table.arrow["score"].to_pylist()[: len(expected)] == expected
    assert [note.startswith("'score': read as text") for note in table.notes] == (
        [True] if isinstance(expected[0], str) else []
    )


def test_codes_are_told_apart_across_members_and_controls():
    options = ReadOptions(format="delimited", label="score")
    sides = to_csv_with_scores(["1.1", "2.1"]), to_csv_with_scores(["1.10", "2.1"])
    table, _ = read_with_controls(*((pa.BufferReader(each.encode()), options) for each in sides))
    assert table.classes == ["1.1", "1.10", "2.1"]


def test_only_spellings_that_their_value_would_not_give_are_kept():
    spelt = read_contents(to_csv_with_scores(["0.50", "0.25", "", "NA", "1e3", "+5"])).original_text
    assert (spelt.column_names, len(spelt)) == (["score"], 120)
    assert spelt["score"].to_pylist()[:6] == ["0.50", None, None, "NA", "1e3", "+5"]
    assert read_contents(to_csv_with_scores(["0.5", "7"])).original_text is None


@pytest.mark.parametrize("separator", ";|\t")
def test_another_separator_in_every_record_is_text(separator):
    rows = [[*row[:2], f"a{separator}b", row[3]] for row in ROWS]
    assert set(read_contents(to_csv(rows)).arrow["city"].to_pylist()) == {f"a{separator}b"}


def test_a_file_that_decompresses_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decompression, "MAX_UNPACKED_BYTES", 2**21)
    with pytest.raises(LimitError):
        read_contents(gzip.compress(to_csv().encode() * 2_000))


def test_a_workbook_with_one_far_cell_is_refused():
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"], book.active["XFD1000000"] = "label", 1
    book.save(buffer)
    with pytest.raises(LimitError):
        read_contents(buffer.getvalue(), format="excel")


def test_dates_are_modelled_as_times_unless_day_and_month_are_in_doubt():
    rows = [
        [f"2021-03-{1 + n % 28:02}", f"{1 + n % 28}/3/2021", f"{1 + n % 9}/3/2021", "ny"[n % 2]]
        for n in range(120)
    ]
    encoding, notes = fit_encoding(read_contents(to_csv(rows)).arrow.drop_columns("label"))
    assert [column.kind for column in encoding.columns] == ["time", "time", "category"]
    assert "day first or month first" in notes[0]


WORDS = st.text(
    st.characters(codec="utf-8", categories=["L", "P", "Zs"], include_characters="\n"), max_size=8
)


@given(
    st.lists(WORDS.map(lambda word: f"x{word}x"), min_size=1, max_size=5), st.sampled_from(",;\t|")
)
def test_any_text_survives_any_separator(values, separator):
    cities = [values[n % len(values)] for n in range(120)]
    rows = [[*row[:2], city, row[3]] for row, city in zip(ROWS, cities, strict=True)]
    assert read_contents(to_csv(rows, delimiter=separator)).arrow["city"].to_pylist() == cities


@given(
    st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=4)), max_size=6),
    st.sampled_from(["label", -1]),
)
def test_a_corrupted_file_gives_a_table_or_a_service_error(edits, label):
    contents = bytearray(to_csv().encode())
    for index, patch in edits:
        contents[index : index + 2] = patch
    try:
        table = read_contents(bytes(contents), label=label)
        encoding, _ = fit_encoding(table.arrow.select(table.features))
    except ServiceError:
        return
    assert len(encoding.encode(table.arrow)) == len(table.y)


@pytest.mark.parametrize(
    "corrupt", ["${}".format, "{}-".format, "{} kg".format, lambda v: v.replace("7.75", "#DIV/0!")]
)
def test_numbers_that_are_read_as_text_get_a_note(corrupt):
    table = read_contents(to_csv([[row[0], corrupt(row[1]), *row[2:]] for row in ROWS]))
    [note] = fit_encoding(table.arrow.select(table.features))[1]
    assert note.startswith("'score': looks like numbers")


def read_with_cell(cell, index):
    rows = [f"{n},{n % 2},some text\n" for n in range(1_000)]
    rows[index] = f"{index},1,{cell}\n"
    data = pa.BufferReader("".join(["a,y,text\n", *rows]).encode())
    return read_table(data, ReadOptions(format="delimited", label="y"))


@pytest.mark.parametrize("index", [0, 3, 500, 999])
def test_the_limit_on_a_cell_is_in_bytes_and_the_same_in_every_row(index):
    assert len(read_with_cell("é" * 1_000_000, index).arrow) == 1_000
    for characters, message in ((1_000_001, "2,000,000 bytes"), (5_000_000, "A row has over")):
        with pytest.raises(LimitError, match=message):
            read_with_cell("é" * characters, index)


@pytest.mark.parametrize("index", [5, 150, 500])
def test_an_unclosed_quote_is_refused(index):
    with pytest.raises(InvalidInputError, match=f"Row {index + 2} opens a quote"):
        read_with_cell('"oops', index)
    assert len(read_with_cell('"two\nlines"', 999).arrow) == 1_000
