"""Third-party model servers, run from the environments that .ci/install-peers creates."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tests.support import REPOSITORY_ROOT
from tests.support.servers import find_free_port, wait_until

PEERS = REPOSITORY_ROOT / ".peers"
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# The peer trains the model itself, as its scikit-learn may be another version than ours.
_TRAINING_SCRIPT = """
import sys, pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
x = pd.read_csv("train.csv")
y = x.pop(x.columns[-1])
texts = [name for name in x if x[name].dtype.kind not in "biuf"]
columns = make_column_transformer((OneHotEncoder(), texts), remainder="passthrough")
model = eval(sys.argv[1])
model = make_pipeline(columns, model).fit(x, y) if texts else model.fit(x.to_numpy(), y)
"""
_SAVING_SCRIPTS = {
    "mlserver": "import joblib; joblib.dump(model, 'model.joblib')",
    "mlflow": "import mlflow.sklearn; mlflow.sklearn.save_model(model, 'model',"
    " pip_requirements=[], pyfunc_predict_fn='predict_proba', serialization_format='cloudpickle')",
    "kserve": "import joblib; joblib.dump(model, 'model.joblib')",
}
FOREST = "RandomForestClassifier(30, random_state=0)"


def _train(peer, directory, frame, estimator):
    directory.mkdir(parents=True)
    frame.to_csv(directory / "train.csv", index=False)
    command = [
        PEERS / peer / "bin/python",
        "-c",
        _TRAINING_SCRIPT + _SAVING_SCRIPTS[peer],
        estimator,
    ]
    subprocess.run(command, cwd=directory, check=True, env=os.environ | _NO_TELEMETRY)


def _is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _run_server(peer, command, directory, ready_url):
    def is_ready():
        assert process.poll() is None, (directory / "log").read_text()
        with suppress(OSError):
            return urllib.request.urlopen(ready_url, timeout=5).status == 200

    environment = (
        os.environ | _NO_TELEMETRY | {"PATH": f"{PEERS / peer / 'bin'}:{os.environ['PATH']}"}
    )
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_until(is_ready, 120)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve_mlserver(directory, frame, estimator=FOREST):
    """Serves a model trained on `frame`. Yields its REST URL and its gRPC address."""
    _train("mlserver", directory, frame, estimator)
    ports = {name: find_free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports}
    model = {
        "name": "m",
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": "model.joblib", "version": "v1"},
    }
    (directory / "settings.json").write_text(json.dumps(settings))
    (directory / "model-settings.json").write_text(json.dumps(model))
    url = f"http://127.0.0.1:{ports['http_port']}/v2/models/m"
    with _run_server("mlserver", ["mlserver", "start", "."], directory, f"{url}/ready"):
        wait_until(partial(_is_listening, ports["grpc_port"]), 60)
        yield f"{url}/infer", f"127.0.0.1:{ports['grpc_port']}"


@contextmanager
def serve_mlflow(directory, frame):
    _train("mlflow", directory, frame, FOREST)
    port = find_free_port()
    arguments = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "model",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    with _run_server("mlflow", arguments, directory, f"http://127.0.0.1:{port}/ping"):
        yield f"http://127.0.0.1:{port}/invocations", None


@contextmanager
def serve_kserve(directory, frame):
    """Yields the REST URL and the gRPC URL of a server with the models of kserve_models.py."""
    _train("kserve", directory, frame, FOREST)
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    grpc_port = find_free_port()
    script = Path(__file__).with_name("kserve_models.py")
    # -P keeps this directory's modules from shadowing the peer's own.
    command = ["python", "-P", script, "--http_port", str(port), "--grpc_port", str(grpc_port)]
    with _run_server("kserve", command, directory, f"{url}/v2/models/frame/ready"):
        wait_until(partial(_is_listening, grpc_port), 60)
        yield url, f"grpc://127.0.0.1:{grpc_port}"


@contextmanager
def serve_llama_cpp(model_file):
    """Yields the URL of llama-cpp-python's server."""
    url = f"http://127.0.0.1:{(port := find_free_port())}/v1"
    options = {"model": model_file, "host": "127.0.0.1", "port": port, "n_ctx": 256, "n_batch": 256}
    options |= {"n_threads": 1, "n_threads_batch": 1, "verbose": False}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = ["python", "-m", "llama_cpp.server", *flags]
    with _run_server("llama", command, model_file.parent, f"{url}/models"):
        yield url
