"""Defines the base class of resource views, and their display in terminals and notebooks."""

import enum
import html
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToDict
from tqdm import tqdm

from mefa._transport.connection import Connection
from mefa.errors import InvalidInputError, MefaError
from mefa.v1 import datasets_pb2
from mefa.v1.datasets_pb2 import Column, Schema, ValueType

_MAX_LISTED_VALUES = 20  # keeps a list, such as the classes, within a few lines
_HEAD_AND_TAIL_ROW_COUNT = 10  # of a long list, so that both the oldest and the newest fit a screen
_NO_MATHJAX_CLASSES = "tex2jax_ignore mathjax_ignore"  # prevents typesetting between $ signs

type SummaryField = tuple[str, object]


class Summary(NamedTuple):
    """The (name, value) pairs that describe a resource.

    Attributes:
        headline: The main fields. They are also the columns of a listing, so every resource of
            one kind has the same names.
        details: The fields that are shown only for a single resource.
    """

    headline: list[SummaryField]
    details: list[SummaryField]


def create_progress_bar(show: bool | None, description: str, total: int | None = None) -> Any:
    """Return a tqdm progress bar. With `show=None`, it appears only in a terminal or notebook."""
    if show is None:
        show = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=description, total=total, disable=not show, leave=False, dynamic_ncols=True)


def format_features(schema: Schema) -> str:
    """Return the names, types and shapes of the features of `schema`."""
    return format_list([_format_column(column) for column in schema.features])


def _format_column(column: Column) -> str:
    kind = ValueType.Name(column.type).removeprefix("VALUE_TYPE_").lower()
    return f"{column.name} ({' '.join(filter(None, [kind, '×'.join(map(str, column.shape))]))})"


def format_list(values: Sequence[object]) -> str:
    """Join the first `_MAX_LISTED_VALUES` of `values`, and append the count of the rest."""
    omitted_count = len(values) - _MAX_LISTED_VALUES
    overflow_text = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(str, values[:_MAX_LISTED_VALUES])) + overflow_text


def render_fields(fields: Iterable[SummaryField]) -> str:
    """Return an HTML table with one row for each of `fields`."""
    return _render_table(
        f"<tr>{_render_cell(name, 'th')}{_render_cell(value)}</tr>" for name, value in fields
    )


def render_listing(entries: Sequence[Any], get_row: Callable[[Any], Mapping[str, object]]) -> str:
    """Return an HTML table of `entries`, omitting the middle of a long list.

    Args:
        entries: Resources of one kind. A `MefaError` can take the place of any of them.
        get_row: A function that returns a resource's cells, keyed by column heading.
    """
    if not entries:
        return _render_table([_render_row(["none"])])
    resources = [entry for entry in entries if not isinstance(entry, MefaError)]
    headings = list(get_row(resources[0])) if resources else ["error"]

    def render_rows(selected_entries: Iterable[Any]) -> list[str]:
        return [
            _render_spanning_row(f"Error: {entry}", len(headings))
            if isinstance(entry, MefaError)
            else _render_row(get_row(entry).values())
            for entry in selected_entries
        ]

    if (omitted_count := len(entries) - 2 * _HEAD_AND_TAIL_ROW_COUNT) > 0:
        body = [
            *render_rows(entries[:_HEAD_AND_TAIL_ROW_COUNT]),
            _render_spanning_row(f"… {omitted_count:,} more", len(headings)),
            *render_rows(entries[-_HEAD_AND_TAIL_ROW_COUNT:]),
        ]
    else:
        body = render_rows(entries)
    return _render_table([_render_row(headings, "th"), *body])


def _render_table(rows: Iterable[str]) -> str:
    return f'<table class="{_NO_MATHJAX_CLASSES}">{"".join(rows)}</table>'


def _render_row(values: Iterable[object], tag: str = "td") -> str:
    return f"<tr>{''.join(_render_cell(value, tag) for value in values)}</tr>"


def _render_spanning_row(text: str, column_count: int) -> str:
    return f"<tr>{_render_cell(text, column_count=column_count)}</tr>"


def _render_cell(value: object, tag: str = "td", column_count: int = 1) -> str:
    """Render a cell. Every value is escaped here, because names come from files and suspects."""
    span = f' colspan="{column_count}"' if column_count > 1 else ""
    text = html.escape("-" if value is None else str(value))
    return f'<{tag}{span} style="text-align: left">{text}</{tag}>'


class NamedEnum(enum.Enum):
    """An enum whose members equal their names. Comparison with any other string raises an error."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return super().__eq__(other)
        if other not in (names := type(self).__members__):
            raise InvalidInputError(
                f"{other!r} is not a {type(self).__name__}. Compare with one of {', '.join(names)}."
            )
        return other == self.name

    def __hash__(self) -> int:
        return hash(self._name_)


class Basis(NamedEnum):
    """The evidence on which a verdict is based. Only SEALED, DECLARED and RECIPIENTS allow TRAINED.

    Like a `Verdict`, it equals its own name, and other text is an `InvalidInputError`.

    Attributes:
        SEALED: Controls that the service withheld at random.
        DECLARED: The owner's controls, checked and declared to be a random split.
        UNDECLARED: The owner's controls, checked but with no such declaration.
        NO_CONTROLS: The members alone.
        PAPER_METHOD: The published method's threshold on confidence.
        OWN_MODEL: Similarity to the owner's own model.
        RECIPIENTS: Records that the service withheld at random from each recipient's copy.
        SHOWN_MEMBERS: Controls, but earlier queries have shown which records are members, as an
            audit of them with no controls does. A suspect that remembers can tell the two apart.
        LATE_COLUMNS: Controls, but a column of the fingerprint was added after the release, and
            is not declared `independent` of it.
        UNMASKED: Controls, but queries carry rare values, as `mask_rare_values=False` asks.
    """

    SEALED = datasets_pb2.BASIS_SEALED
    DECLARED = datasets_pb2.BASIS_DECLARED
    UNDECLARED = datasets_pb2.BASIS_UNDECLARED
    NO_CONTROLS = datasets_pb2.BASIS_NO_CONTROLS
    PAPER_METHOD = datasets_pb2.BASIS_PAPER_METHOD
    OWN_MODEL = datasets_pb2.BASIS_OWN_MODEL
    RECIPIENTS = datasets_pb2.BASIS_RECIPIENTS
    SHOWN_MEMBERS = datasets_pb2.BASIS_SHOWN_MEMBERS
    LATE_COLUMNS = datasets_pb2.BASIS_LATE_COLUMNS
    UNMASKED = datasets_pb2.BASIS_UNMASKED


def get_optional_field(message: Any, field: str) -> Any:
    """Return the value of `field` in `message`, or None if it is unset."""
    return getattr(message, field) if message.HasField(field) else None


def convert_message(message: Any) -> dict[str, Any]:
    """Return the fields of `message` in protobuf's JSON form, under their names in the protos."""
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


class Resource[M: Any]:
    """A snapshot of a stored resource. `message` is the protobuf message, with every field."""

    _repr_fields: tuple[str, ...] = ("id",)

    def __init__(self, connection: Connection, message: M) -> None:
        """Wrap a `message` that a `Client` received on `connection`."""
        self._connection, self.message = connection, message

    @property
    def id(self) -> str:
        """The id that the server assigned. Any call accepts it in place of the resource."""
        return str(self.message.id)

    def to_dict(self) -> dict[str, Any]:
        """Convert `message` to plain values.

        Returns:
            Its fields in protobuf's JSON form, under their names in the protos.
        """
        return convert_message(self.message)

    def to_json(self) -> str:
        """Serialize the resource.

        Returns:
            `to_dict()` as a JSON document.
        """
        return json.dumps(self.to_dict())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resource) and bool(self.message == other.message)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._repr_fields)
        return f"{type(self).__name__}({fields})"

    def _repr_html_(self) -> str:
        return render_fields([("id", self.id), *summarize_resource(self)])

    def _summarize(self) -> Summary:
        """Return the fields that the CLI and notebooks show. Each subclass implements this."""
        raise NotImplementedError


Ref = Resource[Any] | str  # a resource, its name, its id or an id prefix


def get_id(resource: Ref) -> str:
    """Return the id of `resource`, or `resource` itself if it is a string."""
    if not isinstance(resource, Resource | str):
        raise InvalidInputError(
            f"Expected a resource, a name or an id, not {type(resource).__name__}."
        )
    return resource if isinstance(resource, str) else resource.id


def summarize_resource(resource: Resource[Any]) -> list[SummaryField]:
    """Return the (name, value) pairs that describe `resource`, including its notes."""
    headline, details = resource._summarize()
    return [*headline, *details, *(("note", note) for note in getattr(resource, "notes", ()))]


def get_listing_row(resource: Resource[Any]) -> dict[str, object]:
    """Return the row of `resource` in a listing, keyed by column heading."""
    headline = dict(resource._summarize().headline)
    return {"id": resource.id, "created": resource.message.create_time} | headline


def parse_classes(schema: datasets_pb2.Schema) -> list[Any]:
    """Return the classes of `schema`, parsed to the type of its label column."""
    parsers: dict[int, Any] = {
        datasets_pb2.VALUE_TYPE_INTEGER: int,
        datasets_pb2.VALUE_TYPE_NUMBER: float,
        datasets_pb2.VALUE_TYPE_BOOLEAN: "true".__eq__,
    }
    return list(map(parsers.get(schema.label.type, str), schema.classes))


class SchemaResource[M: Any](Resource[M]):
    """A resource with a schema and a basis."""

    @property
    def label(self) -> str | None:
        """The name of the label column. A dataset's is its fingerprints' default, or None."""
        return self.message.schema.label.name or None

    @property
    def task(self) -> str | None:
        """The prediction task: "classification", "regression" or "language".

        It is None for a dataset with no label.
        """
        task = self.message.schema.task or (self.label and datasets_pb2.TASK_CLASSIFICATION)
        return datasets_pb2.Task.Name(task).removeprefix("TASK_").lower() if task else None

    @property
    def classes(self) -> list[Any]:
        """The class labels in scikit-learn's sort order, which is that of a suspect's columns.

        The list is empty for regression, and if there is no label.
        """
        return parse_classes(self.message.schema)

    @property
    def columns(self) -> list[str]:
        """The feature names, in the order in which a suspect receives them."""
        return [column.name for column in self.message.schema.features]

    @property
    def is_array(self) -> bool:
        """Whether the records are arrays, not the rows of a table."""
        return bool(self.message.schema.features[0].shape)

    @property
    def basis(self) -> Basis:
        """The basis of verdicts, which determines the strongest possible verdict."""
        return Basis(self.message.basis)

    @property
    def notes(self) -> list[str]:
        """Notes for the owner, such as how columns were parsed or what cannot be detected."""
        return list(self.message.notes)
