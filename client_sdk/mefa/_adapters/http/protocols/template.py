"""Implement the protocols whose request is a JSON template or CSV rows."""

import csv
import io
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import pandas as pd

from mefa._adapters.http.protocols.base import (
    HttpProtocol,
    ProtocolOptions,
    RequestBody,
    encode_json_body,
    extract_rows,
    get_column_names,
    to_json_rows,
    to_object_array,
)
from mefa._adapters.options import InputOptions, Layout, PredictionSpec
from mefa._adapters.record_formats import IMAGE_INPUT, extract_image_files, extract_texts
from mefa._adapters.tensors.input_specs import fit_to_shape, format_as_text
from mefa._io.decoding import Records
from mefa.errors import InvalidInputError


def to_json_records(records: Records, layout: Layout | None = None) -> list[dict[str, Any]]:
    """Return one {column name: value} dict per record."""
    rows, columns = to_json_rows(records, layout), get_column_names(records)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _filter_inputs(role: str, options: InputOptions) -> dict[str, list[str]]:
    return {name: columns for name, columns in options.columns.items() if name == role}


_BATCH_PLACEHOLDERS: dict[str, Callable[[Records, InputOptions], Any]] = {
    "{{rows}}": lambda records, options: to_json_rows(records, options.layout),
    "{{records}}": lambda records, options: to_json_records(records, options.layout),
    "{{texts}}": lambda records, options: extract_texts(records, _filter_inputs("text", options)),
    "{{images}}": lambda records, options: extract_image_files(
        records, _filter_inputs(IMAGE_INPUT, options)
    ),
}
_SINGLE_PLACEHOLDERS = {
    batch.replace("s}}", "}}"): fill for batch, fill in _BATCH_PLACEHOLDERS.items()
}


class TemplateProtocol(HttpProtocol):
    """A protocol whose request is a JSON template with placeholders.

    Values are substituted into the parsed template, so a record's text cannot inject JSON.
    """

    default_template: ClassVar[Any] = None
    default_answer_path = ""

    def __init__(self, options: ProtocolOptions, spec: PredictionSpec) -> None:
        super().__init__(options, spec)
        template = self.default_template if options.template is None else options.template
        try:
            self._template = json.loads(template) if isinstance(template, str) else template
            text = json.dumps(self._template)
        except (ValueError, TypeError) as error:
            raise InvalidInputError(f"The template is not JSON: {error}.") from None
        placeholders = [*_BATCH_PLACEHOLDERS, *_SINGLE_PLACEHOLDERS]
        if not any(f'"{placeholder}"' in text for placeholder in placeholders):
            raise InvalidInputError(f"The template needs one of {', '.join(placeholders)}.")
        self.is_single_query = any(
            f'"{placeholder}"' in text for placeholder in _SINGLE_PLACEHOLDERS
        )
        self._path = options.answer_path or self.default_answer_path

    def encode_request(self, records: Records) -> RequestBody:
        options = self._options.inputs

        def fill_placeholders(node: Any) -> Any:
            if isinstance(node, dict):
                return {key: fill_placeholders(value) for key, value in node.items()}
            if isinstance(node, list | tuple):
                return [fill_placeholders(value) for value in node]
            if node in _BATCH_PLACEHOLDERS:
                return _BATCH_PLACEHOLDERS[node](records, options)
            if node in _SINGLE_PLACEHOLDERS:
                return _SINGLE_PLACEHOLDERS[node](records, options)[0]
            return get_column_names(records) if node == "{{columns}}" else node

        return encode_json_body(fill_placeholders(self._template))

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        return extract_rows(
            body, self._path, self._options.output, is_single_query=self.is_single_query
        )


class OwnTemplate(TemplateProtocol):
    """The protocol for any JSON API, with a template that the user provides."""

    def __init__(self, options: ProtocolOptions, spec: PredictionSpec) -> None:
        super().__init__(options, spec)
        text = json.dumps(self._template)
        for name in options.inputs.columns:
            if name not in ("text", IMAGE_INPUT) or '"{{' + name not in text:
                raise InvalidInputError(
                    f"This template takes no `inputs` named {name!r}. They choose the column for "
                    '"{{text}}" or "{{image}}", as in inputs={"text": "review"}.'
                )

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return super().get_unsupported_options() - {"template", "inputs"}


class Mlflow(TemplateProtocol):
    """The protocol of MLflow's scoring server."""

    default_template = '{"dataframe_split": {"columns": "{{columns}}", "data": "{{rows}}"}}'
    default_answer_path = "predictions"

    def encode_request(self, records: Records) -> RequestBody:
        if isinstance(records, pd.DataFrame):
            return super().encode_request(records)
        return encode_json_body({"inputs": to_json_rows(records, self._options.inputs.layout)})


class VertexAutoMl(TemplateProtocol):
    """The protocol of Vertex AI's AutoML tables, in which a record is an object of strings."""

    default_template = '{"instances": "{{records}}"}'
    default_answer_path = "predictions"

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return super().get_unsupported_options() | {"layout"}

    def encode_request(self, records: Records) -> RequestBody:
        instances = [
            {
                name: None if value is None else format_as_text(value)
                for name, value in record.items()
            }
            for record in to_json_records(records)
        ]
        return encode_json_body({"instances": instances})

    def extract_answers(self, body: object, query_count: int) -> list[object]:
        rows = super().extract_answers(body, query_count)
        # A regressor's row also has the bounds of an interval.
        return [
            row["value"] if isinstance(row, dict) and "lower_bound" in row else row for row in rows
        ]


class CsvRows(HttpProtocol):
    """Sends CSV rows. It requests a JSON response if `answer_path` is set, and otherwise CSV."""

    def encode_request(self, records: Records) -> RequestBody:
        flat = fit_to_shape(to_object_array(records), (None,), self._options.inputs.layout)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(_format_cell, row) for row in to_json_rows(flat)
        )
        accepted = "application/json" if self._options.answer_path else "text/csv"
        return RequestBody(
            text.getvalue().encode(), {"Content-Type": "text/csv", "Accept": accepted}
        )

    def decode_response(self, content: bytes, query_count: int) -> list[Any]:
        if self._options.answer_path or content.lstrip().startswith(b"{"):
            return super().decode_response(content, query_count)
        rows = [_parse_row(line) for line in content.decode(errors="replace").strip().splitlines()]
        if len(rows) == 1 and query_count > 1:  # Older containers return a batch on one line.
            return rows[0]
        return [row[0] if len(row) == 1 else row for row in rows]

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        return extract_rows(
            body, self._options.answer_path, self._options.output, is_single_query=False
        )


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    # These models accept only numbers.
    return format_as_text(int(value) if isinstance(value, bool) else value)


def _parse_row(line: str) -> list[Any]:
    with suppress(ValueError, RecursionError):  # The line may hold numbers, or a list in brackets.
        return list(json.loads(f"[{line}]"))
    return next(csv.reader([line]))
