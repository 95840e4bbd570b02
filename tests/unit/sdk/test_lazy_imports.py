"""The libraries that importing the SDK and the CLI must not load."""

import subprocess
import sys


def test_importing_the_cli_loads_no_large_library():
    program = "import sys, mefa.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"grpc", "google.protobuf", "numpy", "pandas"} & set(loaded)


def test_importing_the_sdk_loads_no_training_library():
    program = "import sys, mefa, mefa.cli; mefa.Client, mefa.Endpoint; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "sklearn", "xgboost", "scipy", "mefa_server"} & set(loaded)
