"""An endpoint's rate limit, skipped records and connections."""

import gc
import time

import numpy as np

import mefa
from mefa import Endpoint
from tests.support.http_suspects import V1, serve_http


def test_retry_after_and_the_rate_limit_are_honoured():
    times = []

    def respond(body, headers):
        times.append(time.monotonic())
        return (503, {"Retry-After": "1"}, {}) if len(times) == 1 else {"predictions": [0.5]}

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V1, rate=10)
        assert [endpoint(np.ones((1, 2))) for _ in range(4)] == [[0.5]] * 4
    assert times[1] - times[0] >= 1
    assert times[4] - times[1] >= 0.2


def test_a_rejected_record_can_be_skipped():
    def respond(body, headers):
        return (400, {}, {}) if [2] in body["instances"] else {"predictions": body["instances"]}

    with serve_http(respond) as url:
        assert Endpoint(url + V1, skip_refused=True)(np.arange(4)[:, None]) == [[0], [1], None, [3]]


def test_an_endpoint_closes_its_connections():
    with mefa.Endpoint("http://127.0.0.1:1/invocations") as endpoint:
        assert not endpoint._sender.client.is_closed
    assert endpoint._sender.client.is_closed
    http_client = mefa.Endpoint("http://127.0.0.1:1/invocations")._sender.client
    gc.collect()
    assert http_client.is_closed
