"""Implement the Open Inference protocol of MLServer, KServe v2 and Triton."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mefa._adapters.http.protocols.base import (
    HttpProtocol,
    JsonFetcher,
    ProtocolOptions,
    RequestBody,
    RequestEncoder,
    build_response_error,
    encode_json_body,
    get_column_names,
    to_json_rows,
    to_rows_without_null,
)
from mefa._adapters.interface import TransientError
from mefa._adapters.options import PredictionSpec
from mefa._adapters.tensors.binary import HALF_DATATYPES, pack_tensor, unpack_tensor
from mefa._adapters.tensors.feeders import BatchLimit, TensorFeeder, TokenFeeder, create_feeder
from mefa._adapters.tensors.input_specs import INTEGRAL_DTYPES, TEXT_DTYPE, InputSpec, parse_shape
from mefa._adapters.tensors.model_outputs import OutputReader
from mefa._io.decoding import Records
from mefa.errors import SuspectError

_NUMPY_TYPES = {
    **{name.upper(): name for name in INTEGRAL_DTYPES},
    # JSON has only one floating-point type.
    **dict.fromkeys(("BF16", "FP16", "FP32", "FP64"), "float64"),
    "BYTES": TEXT_DTYPE,
}

# The keys are NumPy's dtype kinds.
_DATATYPES_BY_KIND = {"b": "BOOL", "i": "INT64", "f": "FP64", "O": "BYTES"}
_PROBABILITY_OUTPUT = "predict_proba"  # MLServer returns labels unless this is requested.
_TRITON_MAX_REQUEST_BYTES = 64 * 2**20  # This is the default of its --http-max-input-size.
_MAX_JSON_ELEMENTS = 4_096  # A larger numeric tensor is sent to Triton as binary data.


@dataclass(frozen=True)
class ModelMetadata:
    """The inputs, outputs and batch limit that an Open Inference server declares for a model."""

    inputs: Sequence[InputSpec] = ()
    datatypes: Mapping[str, str | None] = field(default_factory=dict)  # The keys are input names.
    outputs: Sequence[str] = ()
    has_half_precision_output: bool = False
    is_triton: bool = False
    max_batch_size: int | None = None


def fetch_metadata(model_path: str, fetch: JsonFetcher) -> ModelMetadata:
    """Fetch the metadata of the model at `model_path`. It is empty if the server has none.

    Raises:
        SuspectError: The metadata is malformed.
    """
    metadata = _to_dict_or_empty(fetch(model_path))
    # Triton always declares its inputs, and only Triton has a configuration.
    config = _to_dict_or_empty(fetch(f"{model_path}/config")) if metadata.get("inputs") else {}
    try:
        inputs, outputs = metadata.get("inputs") or [], metadata.get("outputs") or []
        optional = {tensor["name"] for tensor in config.get("input", []) if tensor.get("optional")}
        return ModelMetadata(
            inputs=[_parse_input_spec(tensor, tensor["name"] in optional) for tensor in inputs],
            datatypes={tensor["name"]: tensor.get("datatype") for tensor in inputs},
            outputs=[tensor["name"] for tensor in outputs],
            has_half_precision_output=any(
                tensor.get("datatype") in HALF_DATATYPES for tensor in outputs
            ),
            is_triton="max_batch_size" in config,
            max_batch_size=int(config.get("max_batch_size", 0)) or None,
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SuspectError(
            f"The model's metadata is malformed ({error!r}). To ignore it, set metadata=False."
        ) from None


def _parse_input_spec(tensor: dict[str, Any], is_optional: bool) -> InputSpec:
    dtype = _NUMPY_TYPES.get(tensor.get("datatype", ""))
    return InputSpec(tensor["name"], dtype, parse_shape(tensor.get("shape")), is_optional)


def _to_dict_or_empty(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class InputTensor(NamedTuple):
    """An input of an inference request, independent of its encoding."""

    name: str
    datatype: str
    values: NDArray[Any]

    @property
    def has_files(self) -> bool:
        """Whether the elements are the bytes of files instead of texts or numbers."""
        return self.datatype == "BYTES" and any(isinstance(c, bytes) for c in self.values.flat)

    @property
    def header(self) -> dict[str, Any]:
        """The fields that describe the tensor in every encoding."""
        return {"name": self.name, "shape": self.values.shape, "datatype": self.datatype}


def _needs_binary_data(tensor: InputTensor) -> bool:
    """Return whether `tensor` is sent with Triton's binary tensor extension.

    Triton reads neither base64 nor half precision from JSON, which is also five times as large.
    """
    if tensor.datatype == "BYTES":
        return tensor.has_files
    return tensor.datatype in HALF_DATATYPES or tensor.values.size > _MAX_JSON_ELEMENTS


class OpenInference(HttpProtocol):
    """Sends the tensors that the model's metadata declares, or by default one per column."""

    def __init__(self, options: ProtocolOptions, spec: PredictionSpec) -> None:
        super().__init__(options, spec)
        self._metadata = ModelMetadata()
        self._reader = OutputReader(options.output, spec)

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return {"template", "answer_path"}

    def read_metadata(self, path: str, fetch: JsonFetcher) -> None:
        self._metadata = fetch_metadata(path.removesuffix("/infer"), fetch)

    def get_batch_limit(self, records: Records) -> BatchLimit:
        input_limit = (
            self._create_feeder(records).get_batch_limit(records)
            if self._metadata.inputs
            else BatchLimit()
        )
        limits = [limit for limit in (input_limit.max_size, self._metadata.max_batch_size) if limit]
        return input_limit if input_limit.is_fixed else BatchLimit(min(limits, default=None))

    def get_max_request_bytes(self) -> int | None:
        return _TRITON_MAX_REQUEST_BYTES if self._metadata.is_triton else None

    def encode_request(self, records: Records) -> RequestBody:
        default_output = _PROBABILITY_OUTPUT if self._should_request_probabilities else ""
        return self._encode_for_output(self._options.output or default_output, records)

    def get_fallback_encoder(self, records: Records) -> RequestEncoder | None:
        return partial(self._encode_for_output, "") if self._should_request_probabilities else None

    def decode_response(self, content: bytes, query_count: int) -> list[Any]:
        if not self._requests_binary_output:
            return super().decode_response(content, query_count)
        try:
            body = _decode_binary_response(content)
        except LookupError, TypeError, ValueError, RecursionError:
            raise TransientError("its binary tensor data are malformed") from None
        return self.extract_answers(body, query_count)

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        try:
            outputs = {str(item["name"]): _decode_tensor(item) for item in body["outputs"]}
        except LookupError, TypeError, ValueError:
            outputs = {}
        if not outputs:
            raise build_response_error(body, "no usable output")
        return self._reader.extract_answers(outputs, query_count)

    @property
    def _requests_binary_output(self) -> bool:
        """Whether the server is Triton and has an output that it cannot write as JSON."""
        return self._metadata.is_triton and self._metadata.has_half_precision_output

    @property
    def _should_request_probabilities(self) -> bool:
        """Whether to request the "predict_proba" output although the user named no output."""
        may_exist = _PROBABILITY_OUTPUT in (self._metadata.outputs or [_PROBABILITY_OUTPUT])
        return may_exist and not self._options.output and self._spec.output_kind == "probabilities"

    def _create_feeder(self, records: Records) -> TensorFeeder | TokenFeeder:
        default_names = get_column_names(records) if isinstance(records, pd.DataFrame) else ["x"]
        undeclared = [InputSpec(name) for name in self._options.inputs.columns or default_names]
        return create_feeder(records, self._metadata.inputs or undeclared, self._options.inputs)

    def _encode_for_output(self, output: str, records: Records) -> RequestBody:
        tensors = [
            InputTensor(name, self._get_datatype(name, values), values)
            for name, values in self._create_feeder(records).build_inputs(records).items()
        ]
        is_by_column = all(tensor.values.size == len(records) for tensor in tensors)
        is_table = isinstance(records, pd.DataFrame) and is_by_column
        return self._serialize_request(tensors, {"content_type": "pd"} if is_table else {}, output)

    def _get_datatype(self, name: str, values: NDArray[Any]) -> str:
        return self._metadata.datatypes.get(name) or _DATATYPES_BY_KIND[values.dtype.kind]

    def _serialize_request(
        self, tensors: Sequence[InputTensor], parameters: Mapping[str, Any], output: str
    ) -> RequestBody:
        """Return the request for `output`, or for the default outputs if that is empty."""
        inputs, payloads = [], []
        for tensor in tensors:
            if self._metadata.is_triton and _needs_binary_data(tensor):
                payloads.append(pack_tensor(tensor.datatype, tensor.values))
                size = len(payloads[-1])
                inputs.append({**tensor.header, "parameters": {"binary_data_size": size}})
            else:
                inputs.append(self._encode_json_tensor(tensor))
        body: dict[str, Any] = {"inputs": inputs}
        if self._requests_binary_output:
            parameters = {**parameters, "binary_data_output": True}
        if parameters:
            body["parameters"] = parameters
        if output:
            body["outputs"] = [{"name": output}]
        json_part = encode_json_body(body)
        if not payloads:
            return json_part
        headers = {
            "Content-Type": "application/octet-stream",
            "Inference-Header-Content-Length": str(len(json_part.content)),
        }
        return RequestBody(b"".join([json_part.content, *payloads]), headers)

    def _encode_json_tensor(self, tensor: InputTensor) -> dict[str, Any]:
        to_rows = to_rows_without_null if self._metadata.is_triton else to_json_rows
        encoded = {**tensor.header, "data": to_rows(tensor.values.reshape(1, -1))[0]}
        if tensor.datatype == "BYTES":
            encoded["parameters"] = {"content_type": "base64" if tensor.has_files else "str"}
        return encoded


def _decode_binary_response(content: bytes) -> Any:
    """Parse the JSON at the start of `content`, and add the data of the tensors that follow it."""
    _, offset = json.JSONDecoder().raw_decode(content.decode("latin-1"))  # A byte is a character.
    body = json.loads(content[:offset])
    for output in body["outputs"]:
        if "data" not in output:
            start, offset = offset, offset + output["parameters"]["binary_data_size"]
            output["data"] = unpack_tensor(output["datatype"], content[start:offset])
    return body


def _decode_tensor(output: dict[str, Any]) -> NDArray[Any]:
    """Return an output tensor as an array.

    The array is empty if the data do not fill the shape, so the response counts as incomplete.
    """
    data = np.array(output["data"], object).ravel()
    if output["datatype"].startswith(("FP", "BF")):
        data = data.astype(float)
    elif output["datatype"] != "BYTES" and None not in data:
        data = np.array(data.tolist())
    try:
        return data.reshape(output["shape"])
    except ValueError:
        return data[:0]
