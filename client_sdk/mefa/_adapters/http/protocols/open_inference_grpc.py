"""Encode the requests and decode the responses of the Open Inference Protocol as protobuf."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from mefa._adapters.grpc.messages import InferRequest, InferResponse
from mefa._adapters.http.protocols.base import RequestBody
from mefa._adapters.http.protocols.open_inference import InputTensor, OpenInference
from mefa._adapters.interface import TransientError
from mefa._adapters.tensors.binary import pack_tensor, to_byte_strings, unpack_tensor

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class GrpcOpenInference(OpenInference):
    """Sends the same tensors as `OpenInference`. `GrpcSender` adds the model's name."""

    def decode_response(self, content: bytes, query_count: int) -> list[Any]:
        try:
            response = InferResponse.FromString(content)
            raw_contents = response.raw_output_contents or [None] * len(response.outputs)
            outputs = [
                _decode_output(*item) for item in zip(response.outputs, raw_contents, strict=True)
            ]
        except DecodeError, LookupError, ValueError:
            raise TransientError("its answer is not a valid ModelInferResponse") from None
        return self.extract_answers({"outputs": outputs}, query_count)

    def _serialize_request(
        self, tensors: Sequence[InputTensor], parameters: Mapping[str, Any], output: str
    ) -> RequestBody:
        request = InferRequest(
            parameters=_encode_parameters(parameters), outputs=[{"name": output}] if output else []
        )
        # KServe builds a table only from typed contents, and a request cannot mix the two forms.
        is_raw = any(tensor.datatype not in _CONTENTS_FIELDS for tensor in tensors)
        for tensor in tensors:
            is_bytes = tensor.datatype == "BYTES"
            content_type = {"content_type": "str"} if is_bytes and not tensor.has_files else {}
            message = request.inputs.add(
                **tensor.header, parameters=_encode_parameters(content_type)
            )
            if is_raw:
                request.raw_input_contents.append(pack_tensor(tensor.datatype, tensor.values))
            else:
                getattr(message.contents, _CONTENTS_FIELDS[tensor.datatype]).extend(
                    to_byte_strings(tensor.values) if is_bytes else tensor.values.ravel().tolist()
                )
        return RequestBody(request.SerializeToString(), {})


def _encode_parameters(parameters: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"string_param": value}} for key, value in parameters.items()]


def _decode_output(tensor: Any, raw_content: bytes | None) -> dict[str, Any]:
    """Return the output `tensor` in the form that it has in a JSON response."""
    if raw_content is not None:
        data = unpack_tensor(tensor.datatype, raw_content)
    elif tensor.datatype == "BYTES":
        data = [cell.decode(errors="replace") for cell in tensor.contents.bytes_contents]
    else:
        data = list(getattr(tensor.contents, _CONTENTS_FIELDS[tensor.datatype]))
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "data": data,
    }
