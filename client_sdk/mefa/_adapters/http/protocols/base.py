"""Define the interface of a wire protocol, and the JSON conversions that protocols share.

A protocol only encodes requests and decodes responses. A `RequestSender` does the sending, the rate
limiting and the retrying.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mefa._adapters.interface import TransientError
from mefa._adapters.options import InputOptions, Layout, PredictionSpec
from mefa._adapters.tensors.feeders import BatchLimit
from mefa._adapters.tensors.input_specs import TEXT_DTYPE, fit_to_shape, format_as_text
from mefa._io.decoding import PhotoFiles, Records
from mefa.errors import InvalidInputError, SuspectError

_MAX_KEYS_SHOWN = 10  # This many keys are enough to recognize a response in an error message.
# This returns the JSON at a path on the endpoint's host, or None if there is none.
type JsonFetcher = Callable[[str], Any]


def to_object_array(records: Records) -> NDArray[Any]:
    """Return `records` as an array of objects, or raise InvalidInputError for photo files."""
    if isinstance(records, PhotoFiles):
        raise InvalidInputError(
            'Photos are files, not rows. Give protocol="image" or "hugging-face", or a template '
            'with "{{image}}" or "{{images}}"; or wrap the endpoint in a function that makes rows.'
        )
    return np.asarray(records.astype(object))


def to_json_rows(records: Records, layout: Layout | None = None) -> Any:
    """Return `records` as nested lists, with None for each missing value."""
    values = fit_to_shape(to_object_array(records), None, layout)
    return np.where(pd.isna(values), None, values).tolist()  # type: ignore[call-overload]


def to_rows_without_null(tensor: NDArray[Any]) -> Any:
    """Return `tensor` as nested lists for Triton and TF Serving, which accept no null.

    A missing number stays NaN, and missing text becomes an empty string.
    """
    return (
        np.where(pd.isna(tensor), "", tensor) if tensor.dtype == TEXT_DTYPE else tensor
    ).tolist()


def get_column_names(records: Records) -> list[str]:
    """Return the column names of a DataFrame, or the column indices of an array, as strings."""
    names = (
        records.columns
        if isinstance(records, pd.DataFrame)
        else range(to_object_array(records[:1]).shape[1])
    )
    return [str(name) for name in names]


def to_json_value(value: Any) -> Any:
    """Convert a value that `json.dumps` cannot serialize to a number, a Boolean or a string."""
    if isinstance(value, Decimal):
        return float(value)
    return value.item() if isinstance(value, np.number | np.bool_) else format_as_text(value)


def decode_nested_json(value: Any) -> Any:
    """Decode `value` if it is a JSON list or object in a string; otherwise return it unchanged.

    Azure ML's scoring scripts often encode their response twice.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


class RequestBody(NamedTuple):
    """The content and the content headers of a POST request."""

    content: bytes
    headers: Mapping[str, str]  # These describe `content`.
    path: str = ""  # If set, this replaces the path of the endpoint's URL.


type RequestEncoder = Callable[[Records], RequestBody]


@dataclass(frozen=True)
class ProtocolOptions:
    """The arguments of `Endpoint` that shape a request or select its answers.

    Its repr is part of the endpoint's identity, of which audits store a hash.
    """

    template: Any
    answer_path: str
    output: str
    inputs: InputOptions
    model: str = ""
    prompt_format: str | None = None

    def get_specified_names(self) -> set[str]:
        """Return the names of the options that the user set."""
        values = {**vars(self), **vars(self.inputs), "inputs": self.inputs.columns}
        return {name for name, value in values.items() if value}


class HttpProtocol(ABC):
    """One format of requests and responses.

    A subclass must implement only `encode_request` and `extract_answers`. Its class name is part of
    the endpoint's identity, of which audits store a hash.
    """

    is_single_query = False  # If true, a request holds a single query.
    is_for_language = False  # If true, it serves language audits and no others.
    rejection_hint = ""  # This is appended to the error for a rejected request.

    def __init__(self, options: ProtocolOptions, spec: PredictionSpec) -> None:
        self._options, self._spec = options, spec

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        """Return the `Endpoint` arguments that this protocol does not support, and so rejects."""
        return {"template", "inputs", "preprocessor"}

    def read_metadata(self, path: str, fetch: JsonFetcher) -> None:
        """Read the model's metadata, before the first query.

        Args:
            path: The path of the endpoint's URL.
            fetch: A function that returns the JSON at a path on the same host, or None.
        """
        return

    def detect_capabilities(self, path: str, post: Callable[[RequestBody], bytes]) -> None:
        """Detect how to query the endpoint, with requests that contain no record.

        Args:
            path: The path of the endpoint's URL.
            post: A function that sends a request and returns the response body, or raises
                SuspectError.
        """
        return

    def get_batch_limit(self, records: Records) -> BatchLimit:
        """Return the limit on how many of `records` one request may hold."""
        return BatchLimit(1 if self.is_single_query else None)

    def get_max_request_bytes(self) -> int | None:
        """Return the size above which a batch is split before it is sent, or None for no limit."""
        return None

    @abstractmethod
    def encode_request(self, records: Records) -> RequestBody:
        """Return the request body that queries `records`."""

    def get_fallback_encoder(self, records: Records) -> RequestEncoder | None:
        """Return an alternative encoder, or None if the protocol has none for `records`.

        It is used if the server rejects the result of `encode_request` regardless of the record.
        """
        return None

    def decode_response(self, content: bytes, query_count: int) -> list[Any]:
        """Parse the response body `content`, and return its answers to `query_count` queries.

        Raises:
            TransientError: `content` is not JSON.
        """
        try:
            body = json.loads(content)  # Unlike some parsers, this accepts NaN.
        except ValueError, RecursionError:
            raise TransientError("its answer is not JSON") from None
        return self.extract_answers(decode_nested_json(body), query_count)

    @abstractmethod
    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        """Return one answer for each of `query_count` queries from the parsed response `body`.

        If the list has any other length, the request is retried.
        """


def encode_json_body(value: Any) -> RequestBody:
    """Return a request body that holds `value` as JSON."""
    content = json.dumps(value, default=to_json_value).encode()
    return RequestBody(content, {"Content-Type": "application/json"})


def build_response_error(body: Any, problem: str) -> SuspectError:
    """Return the error for a response `body` that has `problem`, listing its keys or its type."""
    summary = (
        f"the keys {list(body)[:_MAX_KEYS_SHOWN]}"
        if isinstance(body, dict)
        else type(body).__name__
    )
    return SuspectError(
        f"The endpoint's response has {problem}; it holds {summary}. Set `answer_path` or `output`."
    )


def extract_rows(body: Any, path: str, output: str, *, is_single_query: bool) -> list[Any]:
    """Return the list of answers at `path` in the JSON value `body`.

    Args:
        body: The parsed response.
        path: Keys and list indices separated by dots, where "*" selects every item.
        output: The key to keep from each answer that is an object, or "" to keep the object.
        is_single_query: Whether the response answers a single query.

    Raises:
        SuspectError: There is no list of answers at `path`, or an answer lacks `output`.
    """
    try:
        value = _follow_path(body, path.split(".") if path else [])
    except LookupError, TypeError, ValueError:
        raise build_response_error(body, f"nothing at {path!r}") from None
    if is_single_query:
        is_wrapped = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
        value = value if is_wrapped else [value]
    if not isinstance(rows := decode_nested_json(value), list):
        raise build_response_error(body, "no list of answers")
    return [
        _get_output_field(row, output) if output and isinstance(row, dict) else row for row in rows
    ]


def _follow_path(body: Any, steps: list[str]) -> Any:
    if not steps:
        return body
    body = decode_nested_json(body)
    if steps[0] == "*":
        return [_follow_path(item, steps[1:]) for item in body]
    if not isinstance(body, list | dict):
        raise TypeError(type(body).__name__)
    return _follow_path(
        body[int(steps[0])] if isinstance(body, list) else body[steps[0]], steps[1:]
    )


def _get_output_field(row: dict[str, Any], output: str) -> Any:
    if output not in row:
        raise build_response_error(row, f"an answer without {output!r}")
    return row[output]
