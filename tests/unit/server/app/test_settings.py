"""Process configuration runs before the native libraries load, and restores garbage collection."""

import subprocess
import sys

PROGRAM = """
import gc, sys
default_thresholds = gc.get_threshold()
from mefa_server.app import settings

assert not {"numpy", "pyarrow", "psutil", "torch"} & set(sys.modules)
settings.configure_process()
assert gc.get_threshold()[0] > default_thresholds[0]
settings.resume_garbage_collection()
assert gc.isenabled() and gc.get_threshold() == default_thresholds and gc.get_freeze_count()
"""


def test_configuration_imports_no_native_library_and_defers_garbage_collection():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
