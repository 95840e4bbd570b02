"""Deciding whether a column of strings is text, a category or an identifier."""

import pyarrow as pa
import pytest

from mefa_server.data.encoding import fit_encoding


@pytest.mark.parametrize(
    ("format_cell", "kind_alone", "kind_with_number"),
    [
        ("where is parcel {}".format, "text", "text"),
        ("私の荷物はどこですか{}".format, "text", "text"),
        ("ORD-{}x".format, "text", "ignored"),
        (lambda number: f"one of a few stock replies {number % 5}", "category", "category"),
    ],
)
def test_a_columns_kind_depends_on_its_values_and_the_other_columns(
    format_cell, kind_alone, kind_with_number
):
    table = pa.table(
        {"cell": [format_cell(number) for number in range(400)], "number": [0.5] * 400}
    )
    kinds = [fit_encoding(each)[0].columns[0].kind for each in (table.select([0]), table)]
    assert kinds == [kind_alone, kind_with_number]
