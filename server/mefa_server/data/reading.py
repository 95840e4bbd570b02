"""Reads an uploaded file of any format, appends any supplied controls, and checks the labels."""

import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

import mefa.errors
from mefa._common.conventions import MULTI_LABEL_HINT, fold_name
from mefa_server.data.cells import MISSING_TEXTS, TypedTable, check_unique_names, infer_column_types
from mefa_server.data.readers.base import ReadOptions, check_file_signature, check_zip_archive
from mefa_server.data.readers.registry import READERS
from mefa_server.data.record_kinds import strip_photo_metadata
from mefa_server.data.table import (
    CONVERSION_ERRORS,
    NO_LABEL,
    Table,
    cast_to_floats,
    find_column,
    format_values,
    get_index_columns,
    get_value_type,
    make_table,
)
from mefa_server.errors import InvalidInputError, LimitError, require_valid_input

# The indices are wide enough for members and controls together.
_ORIGINAL_TEXT_TYPE = pa.dictionary(pa.int32(), pa.large_string())

_MAX_TYPICAL_CLASSES = 30  # with more, numbers are as likely to be counts or ages

_NULL_LIKE_LABELS = set(MISSING_TEXTS) - {"none", "-"}  # those two are ordinary names for a class

_PARSE_ERRORS = (
    *(pa.ArrowException, CalamineError, zipfile.BadZipFile, zlib.error, struct.error),
    *(OSError, EOFError, LookupError, ValueError, TypeError, MemoryError, RuntimeError),
    *(OverflowError, SyntaxError, tokenize.TokenError),  # NumPy parses a header as Python
)


def _align_controls(controls: pa.Table, members: pa.Table, description: str) -> pa.Table:
    """Return `controls` with the column names and column order of `members`.

    Raises:
        InvalidInputError: The columns differ. The message refers to the controls as `description`.
    """
    member_names, control_names = _get_data_columns(members), _get_data_columns(controls)
    if member_names == [str(n) for n in range(len(control_names))] or control_names == [
        str(n) for n in range(len(member_names))
    ]:
        return controls.select(control_names).rename_columns(member_names)  # one side has no header
    missing = [
        name for name in member_names if fold_name(name) not in map(fold_name, control_names)
    ]
    extra = [name for name in control_names if fold_name(name) not in map(fold_name, member_names)]
    if missing or extra:
        raise InvalidInputError(
            f"The {description} need the members' columns. They lack [{format_values(missing)}] "
            f"and add [{format_values(extra)}]."
        )
    return controls.select(
        [find_column(control_names, n, "column") for n in member_names]
    ).rename_columns(member_names)


def _get_data_columns(arrow: pa.Table) -> list[str]:
    index = get_index_columns(arrow)
    return [name for name in arrow.column_names if name not in index]


def _append_controls(members: TypedTable, controls: TypedTable, description: str) -> TypedTable:
    """Return `members` followed by `controls`, which must come from `_align_controls`."""
    arrow, original_text = _concat_values(members.arrow, controls.arrow, description), {}
    for name in controls.arrow.column_names:
        parts = [_get_original_text(side, name, arrow[name].type) for side in (members, controls)]
        if any(part.null_count < len(part) for part in parts):
            original_text[name] = pa.chunked_array(parts)
    return TypedTable(arrow, original_text, (*members.notes, *controls.notes))


def _get_original_text(
    table: TypedTable, name: str, joined_type: pa.DataType
) -> pa.DictionaryArray:
    column = table.arrow[name]
    original_text = table.original_text.get(name, pa.nulls(len(column), _ORIGINAL_TEXT_TYPE)).cast(
        _ORIGINAL_TEXT_TYPE
    )
    if pa.types.is_integer(column.type) and pa.types.is_floating(joined_type):
        # As floats, long integers would be written with an exponent.
        digits = column.cast(_ORIGINAL_TEXT_TYPE.value_type).combine_chunks()
        return pc.coalesce(original_text.dictionary_decode(), digits).dictionary_encode()
    return original_text


def _concat_values(members: pa.Table, controls: pa.Table, description: str) -> pa.Table:
    members, controls = (
        _cast_decimals_to_floats(members, controls),
        _cast_decimals_to_floats(controls, members),
    )
    for index, control_field in enumerate(controls.schema):
        member_field, column = members.field(control_field.name), controls[control_field.name]
        if member_field.type != control_field.type and any(
            map(pa.types.is_dictionary, (member_field.type, control_field.type))
        ):
            value_type = getattr(member_field.type, "value_type", member_field.type)
            column = column.cast(value_type) if _can_cast(column, value_type) else column
            if value_type != member_field.type and column.type == value_type:
                column = column.dictionary_encode().cast(
                    pa.dictionary(pa.int32(), value_type, member_field.type.ordered)
                )
            controls = controls.set_column(index, control_field.name, column)
    try:
        # Index columns, which only the members have, are filled with nulls.
        combined = pa.concat_tables([members, controls], promote_options="permissive")
    except pa.ArrowException as error:
        raise InvalidInputError(
            f"The {description}' values are of another type than the members': {error}. "
            "Save both the same way."
        ) from None
    return combined.replace_schema_metadata(members.schema.metadata)


def _cast_decimals_to_floats(table: pa.Table, other: pa.Table) -> pa.Table:
    """Cast the decimal columns of `table` to floats where `other` has floats.

    Arrow's own cast is inexact, so the last digits would reveal which side a record is from.
    """
    floats = {field.name for field in other.schema if pa.types.is_floating(field.type)}
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type) and field.name in floats:
            table = table.set_column(index, field.name, cast_to_floats(table[index]))
    return table


def _can_cast(column: pa.ChunkedArray, target_type: pa.DataType) -> bool:
    try:
        column.cast(target_type)
    except CONVERSION_ERRORS:
        return False
    return True


def _check_label_spellings(table: Table, member_count: int, others_name: str) -> None:
    """Raise `InvalidInputError` if the members and the other records spell labels differently.

    Args:
        table: The members, followed by the other records.
        member_count: The number of members.
        others_name: The name of the other records in the error message.
    """
    if not table.classes:
        return
    member_labels, other_labels = ({table.classes[n] for n in np.unique(y) if n != NO_LABEL}
                    for y in (table.y[:member_count], table.y[member_count:]))  # fmt: skip
    normalized = {_normalize_label(name) for name in member_labels - other_labels}
    if other_labels and (
        not member_labels & other_labels
        or any(_normalize_label(name) in normalized for name in other_labels - member_labels)
    ):
        raise InvalidInputError(
            f"The members' labels are spelt {format_values(sorted(member_labels - other_labels))} "
            f"and the {others_name}' {format_values(sorted(other_labels - member_labels))}. "
            "Spell them alike, and change nothing else."
        )


def collect_label_notes(table: Table) -> list[str]:
    """Return notes for the owner on labels that are missing or may be misinterpreted."""
    notes = []
    if table.label and (unlabelled := int((table.y == NO_LABEL).sum())):
        notes.append(f"{unlabelled:,} records have no label. They are kept, but never queried.")
    if (
        len(table.classes) > _MAX_TYPICAL_CLASSES
        and get_value_type(table.arrow[table.label].type) != "TEXT"
    ):
        notes.append(
            f"The label's {len(table.classes):,} whole numbers are read as classes. If it is a "
            "quantity, fingerprint with task='regression'."
        )
    normalized = [_normalize_label(name) for name in table.classes]
    if similar := [name for name in table.classes if normalized.count(_normalize_label(name)) > 1]:
        notes.append(
            f"The labels {format_values(similar)} are spelt alike but count as different classes."
        )
    if null_like := [name for name in table.classes if fold_name(name) in _NULL_LIKE_LABELS]:
        notes.append(
            f"The label {format_values(null_like)} counts as a class. If it means that a record "
            "has none, leave those cells empty and store the data again."
        )
    if lists := [name for name in table.classes if _is_class_list(name, set(table.classes))]:
        notes.append(
            f"Labels such as {format_values(lists[:2])} each count as one class. {MULTI_LABEL_HINT}"
        )
    return notes


def _is_class_list(name: str, classes: set[str]) -> bool:
    """Return whether `name` is a list of other classes.

    Examples are "a|b" with the classes "a" and "b", and "['a', 'b']" with "['a']" and "['b']".
    """
    start, end = (name[0], name[-1]) if name[:1] + name[-1:] in ("[]", "{}") else ("", "")
    parts = re.split(r"\s*[|;,]\s*", name.removeprefix(start).removesuffix(end))
    return len(parts) > 1 and all(f"{start}{part}{end}" in classes for part in parts)


def _normalize_label(name: str) -> str:
    return fold_name(name).strip(".'\"")


@dataclass
class _ParsedFile:
    """The contents of one file, before type inference."""

    arrow: pa.Table
    options: ReadOptions
    is_text: bool
    notes: tuple[str, ...]

    def concat_rows(self, other: _ParsedFile) -> _ParsedFile:
        arrow = pa.concat_tables([self.arrow, other.arrow])
        return replace(self, arrow=arrow, notes=(*self.notes, *other.notes))

    def infer_types(self, *, keep_codes: bool = True) -> TypedTable:
        """Return the table with inferred types. Set `arrow` to None, so its text can be freed."""
        arrow, self.arrow = self.arrow, None
        if not self.is_text:
            return TypedTable(arrow, notes=self.notes)
        text = dict(zip(arrow.column_names, arrow.columns, strict=True))
        del arrow
        requested, parse_dates = self.options.label, self.options.format == "excel"
        label = None if requested is None else find_column(list(text), requested, "label column")
        typed = infer_column_types(
            text, self.options.decimal, parse_dates=parse_dates, keep_codes=keep_codes, label=label
        )
        return replace(typed, notes=(*self.notes, *typed.notes))


def read_uploads(uploads: Sequence[tuple[pa.NativeFile, ReadOptions]]) -> tuple[Table, int]:
    """Read one upload, or two if the second has controls.

    Returns:
        A table of the members followed by any controls, and the number of members.
    """
    if len(uploads) > 1:
        return read_with_controls(*uploads)
    table = read_table(*uploads[0])
    return table, len(table.arrow)


def read_table(data: pa.NativeFile, options: ReadOptions) -> Table:
    """Read the file `data` as a table.

    Raises:
        InvalidInputError: The file is malformed, or does not match `options`.
        LimitError: The file exceeds a size limit.
    """
    parsed = _parse_file(data, options)
    typed = parsed.infer_types()
    return _attach_original_text(
        make_table(typed.arrow, parsed.options.label, options.exclude, options.min_records), typed
    )


def read_with_controls(
    members: tuple[pa.NativeFile, ReadOptions], controls: tuple[pa.NativeFile, ReadOptions]
) -> tuple[Table, int]:
    """Return a table of `members` followed by `controls`, and the number of members."""
    member_file, control_file = _parse_file(*members), _parse_file(*controls)
    member_count, description = len(member_file.arrow), control_file.options.others_name
    control_file.arrow = _align_controls(control_file.arrow, member_file.arrow, description)
    control_file.options = replace(control_file.options, label=member_file.options.label)
    if (
        member_file.is_text
        and control_file.is_text
        and _have_same_decimal_mark(member_file, control_file)
    ):
        # The types are inferred jointly, so that a value is parsed identically in both files.
        member_file = member_file.concat_rows(control_file)
        del control_file
        typed = member_file.infer_types()
    else:
        typed = _append_controls(member_file.infer_types(), control_file.infer_types(), description)
    table = make_table(typed.arrow, member_file.options.label, member_file.options.exclude)
    _check_label_spellings(table, member_count, description)
    return _attach_original_text(table, typed), member_count


def _attach_original_text(table: Table, typed: TypedTable) -> Table:
    original_text = pa.table(typed.original_text) if typed.original_text else None
    return replace(table, original_text=original_text, notes=tuple(dict.fromkeys(typed.notes)))


def _have_same_decimal_mark(first: _ParsedFile, second: _ParsedFile) -> bool:
    samples = [replace(parsed, arrow=parsed.arrow.slice(0, 1000)) for parsed in (first, second)]
    both = samples[0].concat_rows(samples[1])
    separate_types = [sample.infer_types(keep_codes=False).arrow.schema.types for sample in samples]
    joint_types = both.infer_types(keep_codes=False).arrow.schema.types
    return all(a != b or a == c for a, b, c in zip(*separate_types, joint_types, strict=True))


def _parse_file(data: pa.NativeFile, options: ReadOptions) -> _ParsedFile:
    with _translate_read_errors(options):
        check_zip_archive(data)
        check_file_signature(data, options.format)
        contents = READERS[options.format](data, options)
        require_valid_input(contents.arrow.num_columns, "The data has no columns.")
        check_unique_names(contents.arrow.column_names)
    options = replace(options, label=contents.label) if contents.label else options
    return _ParsedFile(
        strip_photo_metadata(contents.arrow), options, contents.is_text, contents.notes
    )


@contextmanager
def _translate_read_errors(options: ReadOptions) -> Iterator[None]:
    """Convert library and SDK exceptions to service errors that start with the file name."""
    name = f"{options.file_name}: " if options.file_name else ""
    try:
        yield
    except (LimitError, mefa.errors.LimitError) as error:
        raise LimitError(f"{name}{error}") from None
    except (InvalidInputError, mefa.errors.InvalidInputError) as error:
        raise InvalidInputError(f"{name}{error}") from None
    except _PARSE_ERRORS as error:
        raise InvalidInputError(
            f"{name}The file cannot be read as {options.format}: {str(error)[:200]}. "
            "Check that it is complete, and that it has this format."
        ) from None
