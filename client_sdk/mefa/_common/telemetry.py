"""Disables the usage telemetry of every dependency.

docs/reference/network-connections.md lists the connections.
"""

import os
import sys


def disable_telemetry() -> None:
    """Set the variables that the libraries read on import, and switch off those already loaded."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # also that of transformers, kernels and hf_xet
    # Otherwise transformers asks a service to open a public pull request on a model that has no
    # safetensors, which would tell a suspect's maker about the audit.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
