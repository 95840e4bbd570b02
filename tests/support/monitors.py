"""Suspects that change, webhook receivers and `mefa monitor` processes."""

import base64
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from standardwebhooks import Webhook

WEBHOOK_SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class SwitchableSuspect:
    """Answers with `model`, fails while that is None, and counts the queries that it answers."""

    def __init__(self, model, transform=lambda probabilities: probabilities):
        self.model, self.transform, self.query_count = model, transform, 0

    def __call__(self, rows):
        if self.model is None:
            raise ConnectionError
        self.query_count += len(rows)
        return self.transform(self.model.predict_proba(rows))


def add_noise(probabilities, rng, scale=0.3):
    """Return `probabilities` with Gaussian noise of deviation `scale` on their logarithms."""
    noisy = (probabilities + 1e-3) * np.exp(rng.normal(0, scale, probabilities.shape))
    return noisy / noisy.sum(axis=1, keepdims=True)


def randomize_labels(probabilities, rng, rate=0.1):
    """Return one-hot predictions, of which the fraction `rate` are of a random class."""
    count, class_count = probabilities.shape
    random_labels = rng.integers(class_count, size=count)
    labels = np.where(rng.random(count) < rate, random_labels, probabilities.argmax(axis=1))
    return np.eye(class_count)[labels]


@contextmanager
def receive_webhooks(is_available=lambda: True):
    """Yield a URL, and the list of (webhook id, payload) whose signatures it has verified."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(length := int(self.headers["Content-Length"]))
            if is_accepted := len(body) == length and is_available():
                payload = Webhook(WEBHOOK_SECRET).verify(body, dict(self.headers))
                received.append((self.headers["webhook-id"], payload))
            with suppress(ConnectionError):  # The runner has been killed.
                self.send_response(204 if is_accepted else 503)
                self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/alerts", received
        finally:
            server.shutdown()


def write_fleet_file(path, entries, webhook_url=None):
    """Write `entries` as TOML, in which JSON's strings, numbers and arrays are also valid."""

    def format_value(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{" + ", ".join(f'"{k}" = {format_value(v)}' for k, v in value.items()) + "}"

    lines = ["[webhook]", f'url = "{webhook_url}"', 'secret = "${WEBHOOK_SECRET}"']
    lines = lines if webhook_url else []
    for entry in entries:
        lines += ["[[monitor]]", *(f"{k} = {format_value(v)}" for k, v in entry.items())]
    path.write_text("\n".join(lines))
    return path


class Runner:
    """A `mefa monitor` process, whose log continues across restarts."""

    def __init__(self, fleet_file, address, token, *flags, name="runner"):
        self.command = [sys.executable, "-m", "mefa", "monitor", str(fleet_file), *flags]
        self.environment = os.environ | {
            "MEFA_SERVER": address,
            "MEFA_TOKEN": token,
            "WEBHOOK_SECRET": WEBHOOK_SECRET,
        }
        self.log = fleet_file.with_name(f"{name}.log")
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def list_events(self, *names):
        lines = self.log.read_text().split("\n")[:-1]  # The last line may be incomplete.
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [each for each in events if each["event"] in names]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
