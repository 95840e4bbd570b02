"""Implement TF Serving's REST API, which KServe v1 and Vertex AI also use, without metadata."""

from typing import Any

import numpy as np
import pandas as pd

from mefa._adapters.http.protocols.base import (
    JsonFetcher,
    ProtocolOptions,
    RequestBody,
    RequestEncoder,
    build_response_error,
    encode_json_body,
    to_json_rows,
    to_rows_without_null,
)
from mefa._adapters.http.protocols.template import TemplateProtocol, to_json_records
from mefa._adapters.options import PredictionSpec
from mefa._adapters.tensors.feeders import BatchLimit, create_feeder
from mefa._adapters.tensors.input_specs import INTEGRAL_DTYPES, TEXT_DTYPE, InputSpec, parse_shape
from mefa._adapters.tensors.model_outputs import OutputReader
from mefa._io.decoding import PhotoFiles, Records

_NUMPY_TYPES = {
    **{f"DT_{name.upper()}": name for name in INTEGRAL_DTYPES},
    **{"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_STRING": TEXT_DTYPE},
}


class TfServing(TemplateProtocol):
    """Sends the tensors that the model's signature declares, or rows if it has no signature."""

    default_template = '{"instances": "{{rows}}"}'
    default_answer_path = "predictions"
    rejection_hint = ' An AutoML table on Vertex AI may need protocol="vertex-automl".'

    def __init__(self, options: ProtocolOptions, spec: PredictionSpec) -> None:
        super().__init__(options, spec)
        self._inputs = [InputSpec(name) for name in options.inputs.columns]
        self._output_types: dict[str, str | None] = {}
        self._reader = OutputReader(options.output, spec)

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return {"template"}

    def read_metadata(self, path: str, fetch: JsonFetcher) -> None:
        if not path.endswith(":predict"):
            return
        metadata = fetch(f"{path.removesuffix(':predict')}/metadata")
        try:
            signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
            inputs = [_parse_tensor_spec(*item) for item in signature["inputs"].items()]
            outputs = [_parse_tensor_spec(*item) for item in signature.get("outputs", {}).items()]
        except LookupError, TypeError:  # The server is not TF Serving itself.
            return
        self._inputs, self.rejection_hint = inputs, ""
        self._output_types = {item.name: item.dtype for item in outputs}

    def get_batch_limit(self, records: Records) -> BatchLimit:
        return (
            create_feeder(records, self._inputs, self._options.inputs).get_batch_limit(records)
            if self._inputs
            else BatchLimit()
        )

    def encode_request(self, records: Records) -> RequestBody:
        if not self._inputs and isinstance(records, PhotoFiles):
            return encode_json_body({"instances": _wrap_binary_values(list(records.contents))})
        if not self._inputs:
            return super().encode_request(records)
        # Without a signature it may be another server, which accepts null but not NaN.
        to_rows = to_rows_without_null if self._output_types else to_json_rows
        tensors = create_feeder(records, self._inputs, self._options.inputs).build_inputs(records)
        columns = {
            name: _wrap_binary_values(to_rows(tensor))
            if tensor.dtype == TEXT_DTYPE
            else to_rows(tensor)
            for name, tensor in tensors.items()
        }
        rows = zip(*columns.values(), strict=True)
        if len(columns) == 1:
            return encode_json_body({"instances": [value for [value] in rows]})
        return encode_json_body(
            {"instances": [dict(zip(columns, row, strict=True)) for row in rows]}
        )

    def get_fallback_encoder(self, records: Records) -> RequestEncoder | None:
        return (
            _encode_as_objects if isinstance(records, pd.DataFrame) and not self._inputs else None
        )

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        if len(self._output_types) < 2 or self._options.answer_path:
            return super().extract_answers(body, query_count)
        try:
            outputs = {
                name: np.array([row[name] for row in body["predictions"]], dtype)
                for name, dtype in self._output_types.items()
            }
        except LookupError, TypeError, ValueError:
            raise build_response_error(body, "other outputs than the model declares") from None
        return self._reader.extract_answers(outputs, query_count)


def _wrap_binary_values(value: Any) -> Any:
    """Wrap each bytes value in the nested lists `value` as {"b64": ...}."""
    if isinstance(value, list):
        return list(map(_wrap_binary_values, value))
    return {"b64": value} if isinstance(value, bytes) else value


def _encode_as_objects(records: Records) -> RequestBody:
    return encode_json_body({"instances": to_json_records(records)})


def _parse_tensor_spec(name: str, tensor: dict[str, Any]) -> InputSpec:
    sizes = [int(axis["size"]) for axis in tensor.get("tensor_shape", {}).get("dim", [])]
    return InputSpec(name, _NUMPY_TYPES.get(tensor["dtype"]), parse_shape(sizes))
