"""Validates a caller's arguments, and converts them to protobuf request messages."""

import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from mefa._common.conventions import MULTI_LABEL_HINT
from mefa._io import uploads
from mefa._io.files import Payload
from mefa._io.uploads import Data, Label
from mefa.errors import InvalidInputError
from mefa.v1.datasets_pb2 import Source

type ColumnName = str | int  # a DataFrame's column names can be integers


def create_request_id() -> str:
    """Return a new idempotency key, by which the server recognises a retried request."""
    return uuid.uuid4().hex


def build_message[T](message_type: Callable[..., T], **fields: Any) -> T:
    """Build a `message_type` from unvalidated `fields`.

    None leaves a field unset. A scalar for a repeated field becomes a list of one element.

    Raises:
        InvalidInputError: A value has the wrong type or range for its field.
    """
    descriptors = message_type().DESCRIPTOR.fields_by_name  # type: ignore[attr-defined]
    for name, value in fields.items():
        if descriptors[name].is_repeated and isinstance(value, str | int | float):
            fields[name] = [value]
        try:
            message_type(**{name: fields[name]})
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"`{name}` cannot be {value!r}: {error}.") from None
    return message_type(**fields)


def parse_enum_choice(enum: Any, keyword: str, choice: str | None) -> int | None:
    """Return the number in `enum` of a `choice` such as "paper" (METHOD_PAPER), or None for None.

    Raises:
        InvalidInputError: `choice` is unknown. The message names the argument as `keyword`.
    """
    if choice is None:
        return None
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    value_by_choice = {
        name.removeprefix(prefix).lower(): value for name, value in enum.items() if value
    }
    if choice not in value_by_choice:
        raise InvalidInputError(
            f"`{keyword}` must be one of {', '.join(value_by_choice)}, got {choice!r}."
        )
    return int(value_by_choice[choice])


def parse_column_name(keyword: str, column: object) -> str | None:
    """Return `column` as a string, or None for None. Errors name the argument as `keyword`."""
    return None if column is None else _validate_column_name(keyword, column)


def parse_column_names(keyword: str, columns: object) -> list[str]:
    """Return one or several `columns` as a list of strings. Errors name the argument `keyword`."""
    if columns is None:
        return []
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        return [_validate_column_name(keyword, columns)]
    return [_validate_column_name(keyword, column) for column in columns]


def resolve_label_name(label: ColumnName | None, columns: Sequence[str]) -> str | None:
    """Return the name of the column that `label` denotes, or None for None.

    As in `Client.seal`, an integer is a name if `columns` has it, and otherwise a position.
    """
    name = parse_column_name("label", label)
    if name is None or isinstance(label, str) or name in columns:
        return name
    if not -len(columns) <= int(name) < len(columns):
        raise InvalidInputError(
            f"There is no column at position {name}: the dataset has {len(columns)}. "
            "Its `all_columns` lists them."
        )
    return columns[int(name)]


def _validate_column_name(keyword: str, column: object) -> str:
    # On the wire, an empty name would select the default.
    if isinstance(column, bool) or not isinstance(column, str | Integral) or column == "":
        description = repr(column) if isinstance(column, str) else f"a {type(column).__name__}"
        raise InvalidInputError(f"`{keyword}` must be a column name, got {description}.")
    return str(column)


@dataclass(frozen=True)
class ReadOptions:
    """The options of `Client.seal` that tell the server how to read the data."""

    label: Label
    exclude: Sequence[str | int]
    photos: str | None
    header: bool | None
    names: Sequence[str] | None
    separator: str | None
    decimal: str | None
    encoding: str | None
    sheet: str | None


def prepare_upload(data: Data, options: ReadOptions) -> tuple[Source, Payload]:
    """Return the `Source` that tells the server how to read `data`, and the payload to send."""
    label, exclude = options.label, options.exclude
    if isinstance(label, list | set) and 1 < len(set(map(str, label))) == len(label):
        raise InvalidInputError(f"`label` names {len(label)} columns. {MULTI_LABEL_HINT}")
    if not isinstance(label, Hashable):
        raise InvalidInputError(
            f"`label` must be a column name or position, got {type(label).__name__}. "
            "To pass the label values, give the data as (x, y)."
        )
    is_collection = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    excluded = [str(name) for name in (exclude if is_collection else [exclude]) if name is not None]
    source = build_message(
        Source,
        exclude=excluded,
        photos=options.photos,
        header=options.header,
        names=options.names,
        separator=options.separator,
        decimal=options.decimal,
        encoding=options.encoding,
        sheet=options.sheet,
    )
    source.format, payload, label = uploads.create_upload(data, label, source)
    field = "label_name" if isinstance(label, str) else "label_position"
    source.MergeFrom(build_message(Source, **{field: label}))
    source.MergeFrom(uploads.describe_origin(data))
    return source, payload
