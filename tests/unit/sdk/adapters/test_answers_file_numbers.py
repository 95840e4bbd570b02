"""Parsing numbers in the answers file of an offline audit."""

import pandas as pd
import pytest

import mefa
from mefa._adapters.answers_file import read_answers_file


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234", "987.5"], "", [1234, 987.5]),
        (["1,234", "0,5"], "", [1.234, 0.5]),
        (["1.234,5", "987"], "", [1234.5, 987]),
        (["1,234,567", "1,234"], "", [1234567, 1234]),
        (["1,234", "987"], ".", [1234, 987]),
        (["1,234", "987"], ",", [1.234, 987]),
        (["1,234", "987"], "", None),
    ],
)
def test_numbers_in_an_answers_file_are_parsed_like_table_cells(tmp_path, cells, decimal, expected):
    pd.DataFrame({"query_id": [0, 1], "answer": cells}).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    if expected is None:
        with pytest.raises(mefa.InvalidInputError, match=r"'1,234' could have .* decimal="):
            read_answers_file(path, [], ["a"], decimal)
    else:
        assert read_answers_file(path, [], ["a"], decimal).answers["answer"].tolist() == expected
