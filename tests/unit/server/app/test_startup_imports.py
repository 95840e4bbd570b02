"""The libraries that the serving process must not load."""

import subprocess
import sys


def test_importing_the_server_loads_no_training_library():
    program = "import sys, mefa_server.app.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "sklearn", "xgboost", "scipy.stats"} & set(loaded)
