"""The statuses that are retried, the delays between attempts, error summaries and cancellation."""

import numpy as np
import pytest

import mefa
from mefa import Endpoint
from mefa._adapters.remote.sender import RateLimiter
from mefa._common.cancellation import CancellationToken, OperationCancelled
from tests.support.http_suspects import V1, serve_http

RECORDS = np.arange(2)[:, None]


@pytest.fixture
def delays(monkeypatch):
    """Records each backoff delay instead of waiting for it."""
    recorded = []
    monkeypatch.setattr(RateLimiter, "delay_requests", lambda _, seconds: recorded.append(seconds))
    return recorded


def get_error(response, **options):
    with serve_http(lambda *_: response) as url, pytest.raises(mefa.SuspectError) as caught:
        Endpoint(url + V1, metadata=False, **options)(RECORDS)
    return caught.value


@pytest.mark.parametrize("status", [409, 503, 507, 520, 524])
def test_an_outage_is_retried_with_jitter_for_under_20_seconds(delays, status):
    assert get_error((status, {}, b"record 42")).summary == f"HTTP {status}"
    assert len(delays) == 6
    assert 15.75 < sum(delays) < 20


@pytest.mark.parametrize("status", [429, 529])
def test_the_retries_after_throttling_outlast_a_per_minute_quota(delays, status):
    get_error((status, {}, {}))
    assert 60 <= delays[-1] <= 65


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "9"}, 1.5),
        ({"retry-after-ms": "nan", "Retry-After": "9"}, 9),
        ({"Retry-After": "-1"}, 0.25),
        ({"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
    ],
)
def test_a_retry_never_precedes_the_delay_that_the_server_specifies(delays, headers, expected):
    get_error((429, headers, {}), retries=1)
    assert expected <= delays[0] <= 1.25 * expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((404, {}, b"record 42"), "HTTP 404"),
        ((400, {}, b"record 42"), "HTTP 400"),
        ({"record 42": 1}, "unexpected response"),
        (b"record 42", "incomplete response"),
    ],
)
def test_a_summary_quotes_nothing_from_the_response(response, expected):
    assert get_error(response, retries=0).summary == expected


@pytest.mark.parametrize("response", [[0.5], (429, {"Retry-After": "3000"}, {})])
def test_no_request_follows_a_cancellation(response):
    token, bodies = CancellationToken(), []

    def respond(body, headers):
        bodies.append(body)
        token.cancel()
        return response

    with serve_http(respond) as url, token.activate(), pytest.raises(OperationCancelled):
        Endpoint(url, template={"row": "{{row}}"})(RECORDS)
    assert bodies == [{"row": [0]}]
