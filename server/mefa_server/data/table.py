"""Defines `Table`, and the operations on the columns, pandas index and rows of Arrow tables."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa._common.conventions import fold_name
from mefa_server import limits
from mefa_server.errors import InvalidInputError, LimitError
from mefa_server.stats.arrays import Bools, Floats, Ints

# Arrow raises these for values of the wrong type. Their base class also covers out-of-memory.
CONVERSION_ERRORS = (
    pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, pa.ArrowCapacityError,
)  # fmt: skip
NO_LABEL = -1
_MAX_CLASSES_PER_RECORD = 0.6  # a class needs two records for a model to learn it
_MIN_LABEL_STD, _MAX_LABEL_STD = 1e-15, 1e15  # a quantity's variance must fit in a float32


def find_column(names: Sequence[str], requested: str | int, purpose: str) -> str:
    """Return the entry of `names` that `requested` refers to.

    Args:
        names: The column names.
        requested: An index, an exact name, or a name in another letter case.
        purpose: What the column is for, as shown in error messages.

    Raises:
        InvalidInputError: `requested` matches no column, or several.
    """
    if isinstance(requested, int):
        matches = [names[requested]] if -len(names) <= requested < len(names) else []
    else:
        matches = (
            [requested]
            if requested in names
            else [n for n in names if fold_name(n) == fold_name(requested)]
        )
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InvalidInputError(
            f"The {purpose} {requested!r} could be {format_values(matches)}. Use the exact name."
        )
    position_hint = " or, if the file has no header, a position such as -1"
    raise InvalidInputError(
        f"The {purpose} {requested!r} is not among the {len(names)} columns: "
        f"{format_values(names)}. Use one of these "
        f"names{position_hint if purpose == 'label column' else ''}."
    )


def format_values(values: Sequence[object], max_count: int = 15) -> str:
    """Format the first `max_count` of `values` for a message, with a count of the rest."""
    text = ", ".join(repr(value)[:60] for value in values[:max_count])
    return text + (f" and {len(values) - max_count} more" if len(values) > max_count else "")


def get_index_columns(arrow: pa.Table) -> list[str]:
    """Return the names of the columns in which pandas stores the index."""
    return [name for name in _get_index_entries(arrow) if isinstance(name, str)]


def get_unnamed_index_columns(arrow: pa.Table) -> list[str]:
    """Return the names of the columns that hold the index levels that have no name."""
    stored = set(arrow.column_names).intersection(get_index_columns(arrow))
    return [name for name in stored if name.startswith("__index_level_")]


def drop_unnamed_index(arrow: pa.Table) -> pa.Table:
    """Return `arrow` without the pandas index levels that have no name."""
    return arrow.drop_columns(get_unnamed_index_columns(arrow))


def materialize_range_index(arrow: pa.Table) -> pa.Table:
    """Convert a named range index to a column.

    pandas stores consecutive ids as a range, which becomes invalid when rows are withheld.
    """
    for entry in _get_index_entries(arrow):
        if isinstance(entry, dict) and isinstance(name := entry.get("name"), str):
            if len(range(entry["start"], entry["stop"], entry["step"])) != len(arrow):
                break  # the range describes a larger table, from which these rows were taken
            ids = entry["start"] + entry["step"] * np.arange(len(arrow))
            metadata_json = json.loads(arrow.schema.metadata[b"pandas"]) | {"index_columns": [name]}
            dtype = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            metadata_json["columns"].append({"name": name, "field_name": name, **dtype})
            metadata = arrow.schema.metadata | {b"pandas": json.dumps(metadata_json)}
            if name not in arrow.column_names:
                return arrow.append_column(name, [ids]).replace_schema_metadata(metadata)
    return arrow


def clear_pandas_types(arrow: pa.Table, names: Collection[str]) -> pa.Table:
    """Clear the pandas dtypes of the columns `names`, so that pandas does not restore old types."""
    if not names or not (metadata_json := arrow.schema.pandas_metadata):
        return arrow
    for column in metadata_json["columns"]:
        if column.get("field_name", column["name"]) in names:
            column |= {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    return arrow.replace_schema_metadata(
        arrow.schema.metadata | {b"pandas": json.dumps(metadata_json)}
    )


def _get_index_entries(arrow: pa.Table) -> list[object]:
    try:
        metadata_json = json.loads((arrow.schema.metadata or {}).get(b"pandas", b"{}"))
        return list(metadata_json.get("index_columns", []))
    except ValueError, TypeError, AttributeError:
        raise InvalidInputError("The file's pandas metadata is damaged. Save it again.") from None


def get_index_values(arrow: pa.Table) -> pa.ChunkedArray | None:
    """Return the values of a single-level index, or None. A range extends over appended rows."""
    match _get_index_entries(arrow):
        case [str(name)] if name in arrow.column_names:
            return arrow[name]
        case [{"start": int(start), "step": int(step)}] if abs(start) + abs(step) < 2**31:
            return pa.chunked_array([start + step * np.arange(len(arrow))])
    return None


@dataclass(frozen=True)
class Table:
    """A validated table of records, with its label, features and classes."""

    arrow: pa.Table  # every column, as the owner gave it
    label: str  # "" if none was chosen
    features: list[str]
    excluded: list[str]
    classes: list[str]  # empty if the label is a quantity
    y: Ints  # each record's index in `classes`, or 0 for a quantity, or NO_LABEL
    # The original text of each cell whose value renders differently, and null for other cells.
    original_text: pa.Table | None = None
    notes: tuple[str, ...] = ()  # on how the columns were read


def make_table(
    arrow: pa.Table,
    label: str | int | None,
    exclude: tuple[str, ...],
    min_records: int = limits.MIN_RECORDS,
) -> Table:
    """Validate `arrow`, and select its label and features.

    Args:
        arrow: Every column of the upload.
        label: The name or index of the label column, or None for no label.
        exclude: The names of the columns that are not features.
        min_records: The minimum number of rows.

    Raises:
        InvalidInputError: A column is unknown or unusable, or there are too few records.
        LimitError: The table exceeds a size limit.
    """
    arrow, index = _decode_large_dictionaries(arrow), get_index_columns(arrow)
    names = [name for name in arrow.column_names if name not in index]
    if len(names) > limits.MAX_COLUMNS:
        raise LimitError(
            f"The data has {len(names):,} columns; the limit is {limits.MAX_COLUMNS:,}."
        )
    label = "" if label is None else find_column(names, label, "label column")
    excluded = list(dict.fromkeys(find_column(names, n, "column to exclude") for n in exclude))
    features = [name for name in names if name != label and name not in excluded]
    if label in excluded or not features:
        raise InvalidInputError("`exclude` must leave the label and at least one feature column.")
    for field, column in zip(arrow.schema, arrow.columns, strict=True):
        if get_value_type(field.type) == "TIME":
            _check_times(field.name, column)
    for name in features:
        check_column_values(name, decode_dictionary(arrow[name]))
    classes, y = read_label(label, arrow[label]) if label else ([], np.full(len(arrow), NO_LABEL))
    if len(arrow) < min_records:
        raise _make_too_few_error(len(arrow), "records")
    return Table(_set_nullability(arrow), label, features, excluded, classes, y)


def read_label(
    label: str, column: pa.ChunkedArray, is_quantity: bool | None = None
) -> tuple[list[str], Ints]:
    """Return the classes of a label column and each record's class index, as in `Table`.

    If `is_quantity` is None, a numeric column is a quantity if it has fractions or too many
    distinct values.
    """
    check_column_values(label, column := decode_dictionary(column))
    if get_value_type(column.type) == "TIME" or pa.types.is_duration(column.type):
        raise InvalidInputError(
            f"The label column {label!r} holds times. Convert them to text or to numbers."
        )
    is_numeric = get_value_type(column.type) in ("INTEGER", "NUMBER")
    label_count = len(column) - pc.sum(pc.is_null(column, nan_is_null=True), min_count=0).as_py()
    if label_count < limits.MIN_RECORDS:
        raise _make_too_few_error(label_count, "labelled records")
    max_classes = int(min(limits.MAX_CLASSES, _MAX_CLASSES_PER_RECORD * label_count))
    if is_quantity is None and is_numeric:
        values = get_finite_values(column)
        distinct = np.unique(values[~np.isnan(values)])
        is_quantity = len(distinct) > max_classes or (
            len(distinct) > 1 and bool((distinct % 1).any())
        )
    if not is_quantity:
        return _encode_classes(label, column, max_classes)
    if not is_numeric:
        raise InvalidInputError(
            f"Regression needs a label of numbers, and {label!r} holds values such as "
            f"{column.drop_null()[0].as_py()!r:.60}."
        )
    values = get_finite_values(column)
    if not _MIN_LABEL_STD < np.nanstd(values) < _MAX_LABEL_STD:
        raise InvalidInputError(
            f"The label column {label!r} ranges from {np.nanmin(values):g} to "
            f"{np.nanmax(values):g}, and its standard deviation must be in ({_MIN_LABEL_STD:g}, "
            f"{_MAX_LABEL_STD:g}). Check that it is the right column, or convert its units."
        )
    return [], np.where(np.isnan(values), NO_LABEL, 0)


def cast_to_floats(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to float64.

    Decimals are converted through text, because a direct cast misses the nearest float for one
    value in eight.
    """
    exact = column.cast(pa.large_string()) if pa.types.is_decimal(column.type) else column
    return exact.cast(pa.float64(), safe=False)


def get_finite_values(column: pa.ChunkedArray) -> Floats:
    """Return a numeric column as floats, with NaN for missing and infinite values."""
    values: Floats = cast_to_floats(decode_dictionary(column)).to_numpy()
    return np.where(np.isinf(values), np.nan, values)


def _make_too_few_error(count: int, description: str) -> InvalidInputError:
    return InvalidInputError(
        f"There are {count} {description}; an audit needs at least {limits.MIN_RECORDS}."
    )


def decode_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values of a dictionary-encoded column, or any other column unchanged."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def get_value_type(column_type: pa.DataType) -> str:
    """Return the name of the `ValueType` for `column_type`, or "" if it cannot be modeled."""
    column_type = getattr(column_type, "value_type", column_type)
    predicates_by_type = {
        "BOOLEAN": [pa.types.is_boolean],
        "INTEGER": [pa.types.is_integer],
        "NUMBER": [pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration],
        "TIME": [pa.types.is_temporal],
        "TEXT": [pa.types.is_string, pa.types.is_large_string, pa.types.is_null],
    }
    return next(
        (
            value_type
            for value_type, predicates in predicates_by_type.items()
            if any(predicate(column_type) for predicate in predicates)
        ),
        "",
    )


def format_class_name(value: object) -> str:
    """Return the class name for the label `value`. Booleans are in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def check_column_values(name: str, column: pa.ChunkedArray) -> None:
    """Check that the column `name` can be modeled.

    Raises:
        InvalidInputError: Its type is unsupported.
        LimitError: A text cell is too long.
    """
    if not get_value_type(column.type):
        raise InvalidInputError(f"Column {name!r} is of type {column.type}. Convert or exclude it.")
    is_text = get_value_type(column.type) == "TEXT" and column.null_count < len(column)
    if is_text and pc.max(pc.binary_length(column)).as_py() > limits.MAX_CELL_BYTES:
        raise LimitError(
            f"Column {name!r} has a cell of over {limits.MAX_CELL_BYTES:,} bytes. "
            "Exclude it, or check for a stray quote."
        )


def _check_times(name: str, column: pa.ChunkedArray) -> None:
    """Raise `InvalidInputError` if a time cannot be rendered.

    This applies to every column, not only to features, because a release must render them all.
    """
    if not pa.types.is_temporal((column := decode_dictionary(column)).type):
        return  # a list of times
    try:
        for extreme in pc.min_max(column).values():
            text = extreme.cast(pa.string()) if pa.types.is_timestamp(column.type) else extreme
            if "out of range" in str(text.as_py()):
                raise OverflowError
    except OverflowError, ValueError, pa.ArrowException:
        raise InvalidInputError(
            f"Column {name!r} has a time that is out of range, such as infinity or a date after "
            "the year 9999, or an unknown time zone. Correct it, or make it missing."
        ) from None


def _encode_classes(
    label: str, column: pa.ChunkedArray, max_classes: int
) -> tuple[list[str], Ints]:
    if pa.types.is_floating(column.type):
        column = pc.add(column.cast(pa.float64()), 0.0)  # one class for both zeros
    values = pc.unique(column)
    values = values.filter(pc.invert(pc.is_null(values, nan_is_null=True)))
    if not 2 <= len(values) <= max_classes:
        raise InvalidInputError(
            f"The label column {label!r} has {len(values):,} distinct value(s), where these "
            f"records allow 2 to {max_classes:,} classes. Check that it is the right column. A "
            "measurement must be stored as numbers, for regression."
        )
    values = values.sort()
    classes = [format_class_name(value) for value in values.to_pylist()]
    if max(map(len, classes)) > limits.MAX_NAME_CHARACTERS:
        raise LimitError(f"A class name is over {limits.MAX_NAME_CHARACTERS:,} characters long.")
    return classes, pc.index_in(column, values).fill_null(NO_LABEL).to_numpy()


def _set_nullability(arrow: pa.Table) -> pa.Table:
    """Make exactly the columns with nulls nullable, so that every batch gets the same type."""
    fields = [field.with_nullable(arrow[field.name].null_count > 0) for field in arrow.schema]
    return pa.table(arrow.columns, schema=pa.schema(fields, arrow.schema.metadata))


def _decode_large_dictionaries(arrow: pa.Table) -> pa.Table:
    """Decode the dictionary columns that have many categories.

    Every release and query carries its column's whole dictionary, which could reveal the controls.
    """
    max_categories = np.clip(len(arrow) / 10, 100, 1_000)
    for index, column in enumerate(arrow.columns):
        is_categorical = pa.types.is_dictionary(column.type)
        if is_categorical and any(
            len(chunk.dictionary) > max_categories for chunk in column.chunks
        ):
            arrow = arrow.set_column(index, arrow.column_names[index], decode_dictionary(column))
    return arrow


def blank_rows(table: pa.Table, is_blank: Bools) -> pa.Table:
    """Return `table` with nulls in the rows `is_blank`, without categories that only they used."""
    batches, start = [], 0
    for batch in table.to_batches():
        mask = is_blank[start : (start := start + len(batch))]
        batches.append(batch.take(pa.array(np.arange(len(batch)), mask=mask)))
    blanked = pa.Table.from_batches(batches, table.schema)
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            removed = decode_dictionary(table[index].filter(is_blank)).combine_chunks()
            column = _drop_unused_categories(blanked[index], removed)
            blanked = blanked.set_column(index, field, column)
    return blanked


def drop_outdated_categories(table: pa.Table, current: pa.RecordBatch) -> pa.Table:
    """Return `table` without the categories that no cell has and that `current` does not list."""
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            known = table[index].chunk(0).dictionary
            outdated = known.filter(pc.invert(pc.is_in(known, current[field.name].dictionary)))
            table = table.set_column(index, field, _drop_unused_categories(table[index], outdated))
    return table


def _drop_unused_categories(column: pa.ChunkedArray, candidates: pa.Array) -> pa.ChunkedArray:
    """Return a categorical column without those of `candidates` that none of its cells has."""
    unused = candidates.filter(
        pc.invert(pc.is_in(candidates, pc.unique(decode_dictionary(column))))
    )
    chunks = []
    for chunk in column.chunks:
        kept = chunk.dictionary.filter(pc.invert(pc.is_in(chunk.dictionary, unused)))
        indices = pc.index_in(chunk.dictionary_decode(), kept).cast(column.type.index_type)
        chunks.append(pa.DictionaryArray.from_arrays(indices, kept, ordered=column.type.ordered))
    return pa.chunked_array(chunks, column.type)
