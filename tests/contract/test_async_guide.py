"""Runs the FastAPI application of docs/how-to/async.md against real servers."""

import asyncio
import re
import threading

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from tests.support import REPOSITORY_ROOT
from tests.support.asynchronous import MAX_WAIT_SECONDS
from tests.support.http_suspects import serve_http

pytestmark = pytest.mark.slow


def load_application():
    markdown = (REPOSITORY_ROOT / "docs" / "how-to" / "async.md").read_text(encoding="utf-8")
    [code] = re.findall(r"^```python\n(.*?)^```$", markdown, re.DOTALL | re.MULTILINE)
    exec(code, namespace := {"__name__": "app"})
    return namespace["app"]


def test_the_handler_times_out_and_then_resumes_the_audit(
    server, client, fingerprint, guilty, monkeypatch
):
    timeouts, requests, has_timed_out = [], [], threading.Event()
    create_timeout = asyncio.timeout

    def record_timeout(seconds):
        timeouts.append((asyncio.get_running_loop(), timeout := create_timeout(seconds)))
        return timeout

    def respond(body, headers):
        requests.append(body)
        if len(requests) == 1:  # The handler's timeout expires while the model is busy.
            loop, handler_timeout = timeouts[0]
            loop.call_soon_threadsafe(handler_timeout.reschedule, 0)
            has_timed_out.wait(MAX_WAIT_SECONDS)
        if len(requests) == 2:
            return 500, {}, {}
        return guilty.predict_proba(pd.DataFrame(body)).tolist()

    monkeypatch.setattr(asyncio, "timeout", record_timeout)
    monkeypatch.setenv("MEFA_SERVER", server.address)
    monkeypatch.setenv("MEFA_TOKEN", server.token)
    with serve_http(respond) as url:
        monkeypatch.setenv("MODEL_SERVER_URL", url)
        with TestClient(load_application()) as http:
            parameters = {"fingerprint": fingerprint.id}
            timed_out = http.post("/audits", params=parameters)
            has_timed_out.set()
            assert (timed_out.status_code, len(requests)) == (504, 1)

            parameters |= timed_out.json()["detail"]
            assert http.post("/audits", params=parameters).status_code == 502
            result = http.post("/audits", params=parameters).json()
            assert http.post("/audits", params={"fingerprint": "missing"}).status_code == 404
    assert result["verdict"] == "TRAINED"
    assert result["id"] == client.get_audit(parameters["resume"]).id
