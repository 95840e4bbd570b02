"""No dependency reports usage. Most read a variable once, when they are imported."""

import os
import platform
import subprocess
import sys

import pytest

# Prints the variable at the moment of the import, and then exits.
IMPORT_HOOK = """
import os, sys

def report_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(report_import)
"""


@pytest.mark.parametrize(
    "program",
    ["import mefa_server.models.inference", "import mefa; mefa.OnnxFile('model.onnx')"],
)
def test_telemetry_is_disabled_before_onnx_runtime_is_imported(program):
    environment = {name: value for name, value in os.environ.items() if "ORT_DIS" not in name}
    command = [sys.executable, "-c", IMPORT_HOOK + program]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"


HUB_SCRIPT = """
import huggingface_hub.utils, mefa, os
print(huggingface_hub.utils.build_hf_headers(token=False)["user-agent"].split(";")[-1])
print(os.environ["DISABLE_SAFETENSORS_CONVERSION"])
"""


def test_the_hub_gets_no_usage_data_even_if_it_was_imported_first():
    environment = {name: value for name, value in os.environ.items() if "DISABLE_" not in name}
    output = subprocess.check_output([sys.executable, "-c", HUB_SCRIPT], env=environment, text=True)
    assert output.split() == [f"python/{platform.python_version()}", "1"]
