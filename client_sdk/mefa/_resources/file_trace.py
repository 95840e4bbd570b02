"""Defines the result of tracing a leaked file."""

import json
from typing import Any

from mefa._resources.base import SummaryField, convert_message, format_list, render_fields
from mefa.v1 import file_traces_pb2


class FileTrace:
    """The result of `Client.trace_file`. It is not stored, and `message` has every field."""

    def __init__(self, message: file_traces_pb2.FileTrace) -> None:
        """Wrap a `message` that a `Client` received."""
        self.message = message

    @property
    def recipients(self) -> list[str]:
        """The recipients whose copies the file was made from."""
        return sorted(self.p_values)

    @property
    def p_values(self) -> dict[str, float]:
        """The p-value of each named recipient, corrected so that it can be compared with alpha."""
        return {each.name: each.p_value for each in self.message.recipients}

    @property
    def rows(self) -> int:
        """The number of rows in the file."""
        return self.message.rows

    @property
    def matched_rows(self) -> int:
        """The number of rows that match exactly one stored record or group."""
        return self.message.matched_rows

    @property
    def matched_columns(self) -> dict[str, str]:
        """The stored name of each of the file's columns on which rows were matched exactly."""
        return dict(sorted(self.message.matched_columns.items()))

    @property
    def has_controls(self) -> bool:
        """Whether the file has controls, and so is not only a copy. It needs 100 matched rows."""
        return self.message.has_controls

    @property
    def is_too_small(self) -> bool:
        """Whether the matched rows are too few to name anyone, whichever copy they come from."""
        return self.message.is_too_small

    @property
    def rows_needed(self) -> int | None:
        """About how many matched rows are needed, if these are too few and a whole copy is not."""
        return self.message.rows_needed or None

    @property
    def explanation(self) -> str:
        """The result in plain words."""
        return self.message.explanation

    @property
    def notes(self) -> list[str]:
        """Notes on controls, ignored rows and deleted records."""
        return list(self.message.notes)

    def to_dict(self) -> dict[str, Any]:
        """Convert `message` to plain values.

        Returns:
            Its fields in protobuf's JSON form, under their names in the protos.
        """
        return convert_message(self.message)

    def to_json(self) -> str:
        """Serialize the result.

        Returns:
            `to_dict()` as a JSON document.
        """
        return json.dumps(self.to_dict())

    def __repr__(self) -> str:
        return (
            f"FileTrace(recipients={self.recipients!r}, matched_rows={self.matched_rows!r}, "
            f"explanation={self.explanation!r})"
        )

    def _repr_html_(self) -> str:
        return render_fields(summarize_file_trace(self))


def summarize_file_trace(trace: FileTrace) -> list[SummaryField]:
    """Return the (name, value) pairs that the CLI and notebooks show."""
    recipients = [f"{name} (p ≤ {p_value:.2g})" for name, p_value in trace.p_values.items()]
    columns = [
        name if name == stored_name else f"{name} as {stored_name}"
        for name, stored_name in trace.matched_columns.items()
    ]
    return [
        ("recipients", format_list(recipients) or "none"),
        ("matched", f"{trace.matched_rows:,} of {trace.rows:,} rows"),
        *([("columns", format_list(columns))] if columns else []),
        ("explanation", trace.explanation),
        *(("note", note) for note in trace.notes),
    ]
