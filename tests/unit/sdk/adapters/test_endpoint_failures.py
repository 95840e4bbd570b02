"""A failed request changes neither how an endpoint is asked nor which records get an answer."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mefa
from mefa import Endpoint
from tests.support.http_suspects import V1, V2, build_tensor, decode_v2_rows, serve_http

RECORDS = np.arange(8)[:, None]
PROBABILITIES = [0.25, 0.75]
RETRY_IMMEDIATELY = {"Retry-After": "0"}


def build_mlserver_response(body):
    count = len(decode_v2_rows(body))
    expected = build_tensor("predict_proba", [PROBABILITIES] * count)
    return {
        "outputs": [
            expected if "outputs" in body else build_tensor("predict", [1] * count, "INT64")
        ]
    }


@pytest.mark.parametrize("status", [400, 413, 422])
@pytest.mark.parametrize("failing_index", [0, 1])
def test_one_rejection_does_not_lose_the_probabilities(status, failing_index):
    request_indices = itertools.count()

    def respond(body, headers):
        return (
            (status, {}, {})
            if next(request_indices) == failing_index
            else build_mlserver_response(body)
        )

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V2, skip_refused=True)
        assert [endpoint(RECORDS) for _ in range(3)] == [[PROBABILITIES] * 8] * 3


def test_a_bad_record_does_not_lose_the_probabilities():
    def respond(body, headers):
        return (400, {}, {}) if 0 in decode_v2_rows(body) else build_mlserver_response(body)

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V2)
        with pytest.raises(mefa.SuspectError, match=r"HTTP 400.*skip_refused"):
            endpoint(RECORDS)
        assert endpoint(RECORDS[1:]) == [PROBABILITIES] * 7
        assert Endpoint(url + V2, skip_refused=True)(RECORDS) == [None, *[PROBABILITIES] * 7]


def test_every_thread_survives_a_server_that_knows_no_predict_proba():
    def respond(body, headers):
        return (
            (400, {}, {})
            if "outputs" in body
            else {"outputs": [build_tensor("output-0", [PROBABILITIES] * 8)]}
        )

    with serve_http(respond) as url, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(Endpoint(url + V2), [RECORDS] * 4)) == [[PROBABILITIES] * 8] * 4


def test_a_batch_that_is_too_large_is_split():
    def respond(body, headers):
        return (413, {}, {}) if len(decode_v2_rows(body)) > 3 else build_mlserver_response(body)

    with serve_http(respond) as url:
        assert Endpoint(url + V2)(RECORDS) == [PROBABILITIES] * 8


def test_no_query_is_sent_before_the_metadata_arrives():
    failures, names = [(503, RETRY_IMMEDIATELY, {})] * 3, []

    def metadata(path):
        declared = {"inputs": [{"name": "features", "datatype": "FP32", "shape": [-1, 1]}]}
        return failures.pop() if failures else declared

    def respond(body, headers):
        names.append(body["inputs"][0]["name"])
        return build_mlserver_response(body)

    with serve_http(respond, metadata) as url:
        endpoint = Endpoint(url + V2, retries=1)
        with pytest.raises(mefa.SuspectError, match=r"after 2 tries.*metadata=False"):
            endpoint(RECORDS)
        assert endpoint(RECORDS) == [PROBABILITIES] * 8
    assert names == ["features"]


@pytest.mark.parametrize("status", [424, 500])
def test_a_record_that_the_model_fails_on_can_be_skipped(status):
    def respond(body, headers):
        rows = body["instances"]
        return (
            (status, RETRY_IMMEDIATELY, {}) if [0] in rows or [5] in rows else {"predictions": rows}
        )

    with serve_http(respond) as url:
        answers = Endpoint(url + V1, skip_refused=True)(RECORDS)
    assert answers == [None, [1], [2], [3], [4], None, [6], [7]]


@pytest.mark.parametrize("success_count", [0, 1])
def test_an_outage_is_not_treated_as_refused_records(success_count):
    request_indices = itertools.count()

    def respond(body, headers):
        return (
            {"predictions": body["instances"]}
            if next(request_indices) < success_count
            else (500, RETRY_IMMEDIATELY, {})
        )

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V1, skip_refused=True)
        assert [endpoint(RECORDS) for _ in range(success_count)] == [
            RECORDS.tolist()
        ] * success_count
        with pytest.raises(mefa.SuspectError, match="still fails after 7 tries"):
            endpoint(RECORDS)


def test_intermittent_failures_lose_no_record():
    request_indices = itertools.count()

    def respond(body, headers):
        return (
            (500, RETRY_IMMEDIATELY, {})
            if next(request_indices) % 3 == 0
            else {"predictions": body["instances"]}
        )

    with serve_http(respond) as url:
        assert Endpoint(url + V1, skip_refused=True)(RECORDS) == RECORDS.tolist()
