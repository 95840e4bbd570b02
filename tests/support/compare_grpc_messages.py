"""Compares the SDK's gRPC messages with a vendor's, in the peer's own environment.

The arguments are the vendor's module and the SDK's file. It prints the number of matching fields.
"""

import importlib
import runpy
import sys

VENDOR_NAMES = {
    "ModelRequest": "ModelMetadataRequest",
    "MetadataResponse": "ModelMetadataResponse",
    "InferRequest": "ModelInferRequest",
    "InferResponse": "ModelInferResponse",
    "ConfigResponse": "ModelConfigResponse",  # Only Triton has this one.
}


def count_matching_fields(actual, expected):
    field_count = 0
    for field in actual.fields:
        expected_field = expected.fields_by_name[field.name]
        assert (field.number, field.type) == (expected_field.number, expected_field.type), (
            field.name
        )
        field_count += 1
        if field.message_type:
            field_count += count_matching_fields(field.message_type, expected_field.message_type)
    return field_count


if __name__ == "__main__":
    messages, vendor = runpy.run_path(sys.argv[2]), importlib.import_module(sys.argv[1])
    print(
        sum(
            count_matching_fields(messages[name].DESCRIPTOR, getattr(vendor, other).DESCRIPTOR)
            for name, other in VENDOR_NAMES.items()
            if hasattr(vendor, other)
        )
    )
