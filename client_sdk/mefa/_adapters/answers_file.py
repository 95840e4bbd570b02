"""Read the answers of an offline audit from a file."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mefa._adapters.language_messages import parse_continuation
from mefa._common import delimited
from mefa._common.delimited import find_decimal_marks, normalize_numbers
from mefa._io.decoding import QUERY_ID
from mefa._io.files import FilePath, read_file
from mefa.errors import InvalidInputError

_REFUSAL_TEXT = "no answer"

_FILE_FORMAT_HINT = (
    f'Give a .jsonl file. Each line has a "{QUERY_ID}", and "tokens" with "logprobs", or a '
    '"continuation", or "no_answer": true.'
)


class AnswersFileContents(NamedTuple):
    """The answered and the refused queries of an answers file."""

    answers: pd.DataFrame  # The index holds the query ids.
    refused_ids: list[int]


def read_answers_file(
    path: FilePath, classes: Sequence[Any], features: Sequence[str], decimal: str = ""
) -> AnswersFileContents:
    """Read a classifier's or a regressor's answers from a delimited, Parquet or .npz file.

    Args:
        path: The answers file.
        classes: The dataset's classes, used to distinguish labels from numbers.
        features: The queries' feature columns, which are dropped if the file has them all.
        decimal: The decimal mark. By default it is detected.

    Raises:
        InvalidInputError: The file is unreadable, holds only the queries, or has an incomplete or
            malformed answer.
    """
    frame = _read_answer_table(path)
    if set(features) == set(frame.columns):
        raise InvalidInputError(f"{path} contains only the queries. Add the answers as columns.")
    if set(features) < set(frame.columns):  # This is the queries file with answers added.
        frame = frame.drop(columns=list(features)).dropna(how="all")
    texts = frame.select_dtypes(exclude="number").astype(str)
    is_refused = texts.apply(lambda cells: cells.str.lower()).eq(_REFUSAL_TEXT).any(axis=1)
    answers = _parse_numeric_cells(frame[~is_refused], classes, decimal)
    for query_id in answers.index[answers.isna().any(axis=1)][:1]:
        raise InvalidInputError(
            f"The answer to query {query_id} in {path} has an empty cell. Fill it in, leave "
            f"the whole row blank to answer later, or write {_REFUSAL_TEXT!r}."
        )
    return AnswersFileContents(answers, frame.index[is_refused].tolist())


def _read_answer_table(path: FilePath) -> pd.DataFrame:
    """Return the answers indexed by query id. Blank rows are dropped, to be answered later."""
    contents, suffix = io.BytesIO(read_file(path)), Path(path).suffix.lower()
    try:
        if suffix == ".npz":
            with np.load(contents) as arrays:
                return pd.DataFrame(arrays["answers"], arrays[QUERY_ID])
        if suffix.startswith(".xls"):
            raise ValueError("save the workbook as CSV")
        frame = (
            pd.read_parquet(contents)
            if suffix == ".parquet"
            else _parse_delimited(contents.getvalue())
        )
        frame = frame.rename(columns=lambda name: QUERY_ID if name.lower() == QUERY_ID else name)
        frame = frame.dropna(how="all").set_index(QUERY_ID).dropna(how="all")
        frame = frame.loc[:, ~frame.columns.str.startswith("Unnamed: ")]
        if any(np.ndim(cell) or isinstance(cell, dict) for cell in frame[:1].to_numpy().ravel()):
            raise ValueError("its cells hold lists or structures")
        if ((ids := frame.index.astype(np.uint32)) != frame.index.astype(float)).any():
            raise ValueError(f"a {QUERY_ID} is not a valid id")
        return frame.set_axis(ids)
    except Exception as error:  # Each file reader raises its own exception types.
        raise InvalidInputError(
            f"Cannot read answers from {path} ({error}). It needs a {QUERY_ID} column, and either "
            "a column per class or one column of labels or numbers."
        ) from None


def _parse_delimited(contents: bytes) -> pd.DataFrame:
    columns = delimited.read_grid(pa.BufferReader(contents), allow_short_rows=True)
    delimited.trim_grid(columns)
    named_columns = [column for column in columns if column[0].as_py()]
    frame = pa.table(
        [c[1:] for c in named_columns], [c[0].as_py() for c in named_columns]
    ).to_pandas()
    return pd.DataFrame(frame.mask(frame == ""))


def _parse_numeric_cells(
    answers: pd.DataFrame, classes: Sequence[Any], decimal: str
) -> pd.DataFrame:
    """Parse text cells as floats, unless `answers` is a single column of labels."""
    if all(dtype.kind != "O" for dtype in answers.dtypes):
        return answers
    if answers.shape[1] == 1 and set(answers.iloc[:, 0]) <= set(map(str, classes)):
        return answers
    cells = {
        str(name): pa.array(column.astype(str), pa.string()) for name, column in answers.items()
    }
    numbers = {name: c.filter(pc.not_equal(pc.ascii_lower(c), "nan")) for name, c in cells.items()}
    for name, mark in find_decimal_marks(numbers, decimal).items():
        cells[name] = normalize_numbers(cells[name], mark)
    try:
        texts = (
            pa.table(cells).to_pandas().set_axis(answers.index).set_axis(answers.columns, axis=1)
        )
        return pd.DataFrame(texts.astype(float))
    except ValueError as error:
        if answers.shape[1] == 1:
            return answers
        raise InvalidInputError(
            f"Each column except {QUERY_ID} must hold one class's probabilities: {error}."
        ) from None


def read_language_answers(path: FilePath) -> list[tuple[int, Any]]:
    """Return the (query id, answer) pairs in a JSON Lines file, skipping unanswered lines.

    Raises:
        InvalidInputError: A line is malformed, or the file holds no answers.
    """
    answers: list[tuple[int, Any]] = []
    for line_number, line in enumerate(read_file(path).splitlines(), 1):
        try:
            row = json.loads(line) if line.strip() else {}
            if row.get("no_answer"):
                answers.append((int(row[QUERY_ID]), None))
            elif row.get("continuation") is not None:
                answers.append((int(row[QUERY_ID]), parse_continuation(row)))
            elif row.get("tokens") is not None:
                answers.append((int(row[QUERY_ID]), row))
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise InvalidInputError(
                f"Cannot read line {line_number} of {Path(path).name} ({error!r:.100}). "
                f"{_FILE_FORMAT_HINT}"
            ) from None
    if not answers:
        raise InvalidInputError(f"{path} holds no answers. {_FILE_FORMAT_HINT}")
    return answers
