"""Define the subset of the Open Inference Protocol's messages that the SDK reads or writes.

tritonclient, MLServer and KServe each register the package `inference` in protobuf's default
descriptor pool, so these messages have a private pool. Only field numbers and types are on the
wire, and a map is encoded as its repeated entries.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "mefa.open_inference"
# Each field has a number and a scalar or message type, which is in a list if the field repeats.
_MESSAGE_FIELDS: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "ModelRequest": {"name": (1, "string"), "version": (2, "string")},
    "MetadataResponse": {"inputs": (4, ["TensorMetadata"]), "outputs": (5, ["TensorMetadata"])},
    "InferRequest": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "parameters": (4, ["ParameterEntry"]),
        "inputs": (5, ["Tensor"]),
        "outputs": (6, ["RequestedOutput"]),
        "raw_input_contents": (7, ["bytes"]),
    },
    "InferResponse": {"outputs": (5, ["Tensor"]), "raw_output_contents": (6, ["bytes"])},
    "RequestedOutput": {"name": (1, "string")},
    "TensorMetadata": {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, ["int64"])},
    "Tensor": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, ["int64"]),
        "parameters": (4, ["ParameterEntry"]),
        "contents": (5, "TensorContents"),
    },
    "TensorContents": {
        "bool_contents": (1, ["bool"]),
        "int_contents": (2, ["int32"]),
        "int64_contents": (3, ["int64"]),
        "uint_contents": (4, ["uint32"]),
        "uint64_contents": (5, ["uint64"]),
        "fp32_contents": (6, ["float"]),
        "fp64_contents": (7, ["double"]),
        "bytes_contents": (8, ["bytes"]),
    },
    "ParameterEntry": {"key": (1, "string"), "value": (2, "Parameter")},
    "Parameter": {"string_param": (3, "string")},
    # These belong to Triton's model configuration extension.
    "ConfigResponse": {"config": (1, "Config")},
    "Config": {"max_batch_size": (4, "int32"), "input": (5, ["ConfigInput"])},
    "ConfigInput": {"name": (1, "string"), "optional": (8, "bool")},
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(
        name="open_inference.proto", package=_PACKAGE, syntax="proto3"
    )
    for message_name, fields in _MESSAGE_FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            field = message.field.add(name=name, number=number)
            is_repeated = isinstance(declaration, list)
            field.label = field.LABEL_REPEATED if is_repeated else field.LABEL_OPTIONAL
            type_name = declaration[0] if isinstance(declaration, list) else declaration
            if type_name in _MESSAGE_FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
            else:
                field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def _get_message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


_POOL = _build_pool()
ModelRequest = _get_message_class("ModelRequest")
MetadataResponse = _get_message_class("MetadataResponse")
ConfigResponse = _get_message_class("ConfigResponse")
InferRequest = _get_message_class("InferRequest")
InferResponse = _get_message_class("InferResponse")
