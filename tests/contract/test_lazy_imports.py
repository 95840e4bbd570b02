"""Training libraries are imported only when a model is trained."""

import pickle
import subprocess
import sys

from mefa_server.models.families import FAMILIES


def test_the_registries_load_training_libraries_only_when_asked():
    script = """
import pickle, sys
import mefa_server.privacy.design, mefa_server.methods.paper
from mefa_server.models.families import import_training_libraries

libraries = {"torch", "sklearn", "xgboost", "onnx", "opacus"}
assert not libraries & set(sys.modules)
pickle.load(sys.stdin.buffer)
assert "xgboost" in sys.modules
import_training_libraries()
assert libraries <= set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(FAMILIES["xgboost"]), check=True
    )
