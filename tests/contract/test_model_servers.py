"""Mocks of Triton, TorchServe and Text Embeddings Inference, each written from the cited source."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa import Endpoint
from mefa._adapters.suspect import build_suspect
from tests.support.http_suspects import V2, build_tensor, serve_http

TRITON_MAX_BYTES = 64 * 2**20


def serve_triton(request_sizes, datatype="FP32", max_bytes=TRITON_MAX_BYTES):
    """Serve a model that returns the mean of each record.

    In triton-inference-server/server, docs/protocol/extension_binary_data.md defines the binary
    format. src/data_compressor.h has the status and the advice of the error for the size limit.
    """
    dtype = {"FP32": "<f4", "FP16": "<f2"}[datatype]

    def respond(body, headers):
        request_sizes.append(size := int(headers["Content-Length"]))
        if size > max_bytes:
            return 400, {}, {"error": "Use --http-max-input-size to increase the limit."}
        json_length = int(headers["Inference-Header-Content-Length"])
        request = json.loads(body[:json_length])
        [tensor] = request["inputs"]
        assert tensor["parameters"] == {"binary_data_size": size - json_length}
        values = np.frombuffer(body, dtype, offset=json_length).reshape(tensor["shape"])
        means = values.reshape(len(values), -1).mean(axis=1)
        output = build_tensor("mean", means, datatype)
        if not request.get("parameters", {}).get("binary_data_output"):
            return {"outputs": [output]} if datatype == "FP32" else (400, {}, {})
        del output["data"]
        output["parameters"] = {"binary_data_size": means.nbytes}
        header = json.dumps({"outputs": [output]}).encode()
        return 200, {"Inference-Header-Content-Length": len(header)}, header + means.tobytes()

    metadata = {
        "/v2/models/m": {
            "inputs": [{"name": "x", "datatype": datatype, "shape": [-1, -1]}],
            "outputs": [{"name": "mean", "datatype": datatype, "shape": [-1]}],
        },
        "/v2/models/m/config": {"max_batch_size": 128},
    }
    return serve_http(respond, metadata.get)


def make_constant_rows(row_count, width):
    return np.broadcast_to(np.arange(row_count, dtype=np.uint8)[:, None], (row_count, width))


@pytest.mark.slow
def test_triton_gets_images_as_binary_data_within_its_default_limit():
    with serve_triton(request_sizes := []) as url:
        answers = Endpoint(url + V2, retries=0)(make_constant_rows(112, 3 * 224 * 224))
    assert answers == pytest.approx(range(112), abs=0.01)
    assert len(request_sizes) == 2
    assert max(request_sizes) <= TRITON_MAX_BYTES


def test_a_batch_above_a_lower_limit_of_triton_is_split():
    with serve_triton([], max_bytes=50_000) as url:
        assert Endpoint(url + V2, retries=0)(make_constant_rows(8, 5_000)) == list(range(8))


def test_half_precision_is_binary_in_both_directions():
    with serve_triton([], "FP16") as url:
        assert Endpoint(url + V2, retries=0)(make_constant_rows(3, 2)) == [0, 1, 2]


def serve_torchserve(error_type, message):
    """Serve a model that fails with status 503 on the text "bad".

    In pytorch/serve, ts/service.py answers a handler's exception with 503 and "Prediction failed",
    which the frontend's job sends as an InternalServerException. A full queue is a
    ServiceUnavailableException.
    """
    error = 503, {"Retry-After": "0"}, {"code": 503, "type": error_type, "message": message}
    return serve_http(lambda body, headers: error if body == b"bad" else [0.25, 0.75])


def test_a_record_that_a_torchserve_handler_fails_on_is_skipped_even_if_it_is_the_first():
    with serve_torchserve("InternalServerException", "Prediction failed") as url:
        endpoint = Endpoint(url, protocol="text", skip_refused=True)
        records = pd.DataFrame({"text": ["bad", "good", "bad", "good"]})
        [parts] = build_suspect(endpoint, ["no", "yes"]).answer_queries(range(4), records)
    assert [list(part.query_ids) for part in parts if part.HasField("vectors")] == [[1, 3]]


def test_a_full_torchserve_queue_skips_no_record():
    message = 'Model "m" has no worker to serve inference request.'
    with (
        serve_torchserve("ServiceUnavailableException", message) as url,
        pytest.raises(mefa.SuspectError, match="still fails") as caught,
    ):
        Endpoint(url, protocol="text", skip_refused=True)(["good", "bad"])
    assert caught.value.summary == "HTTP 503"


def respond_as_text_embeddings_inference(body, headers):
    """Return a regressor's score, which is the length of the last text.

    In huggingface/text-embeddings-inference, router/src/http/types.rs defines `PredictRequest`, and
    core/src/infer.rs applies an activation unless `raw_scores` is set.
    """
    if not isinstance(inputs := body["inputs"], str | list):
        return 422, {}, b"expected a string, a pair of strings [string, string] or a batch"
    assert body["truncate"] is True
    score = len(inputs if isinstance(inputs, str) else inputs[1])
    score = score if body.get("raw_scores") else 1 / (1 + math.exp(-score))
    return [{"label": "LABEL_0", "score": score}]


@pytest.mark.parametrize("inputs", [{"text": "body"}, {"text": "title", "text_pair": "body"}])
def test_text_embeddings_inference_returns_a_regressors_raw_scores(inputs):
    records = pd.DataFrame({"title": ["a", "b"], "body": ["four", "eleven long"]})
    with serve_http(respond_as_text_embeddings_inference) as url:
        endpoint = Endpoint(f"{url}/predict", protocol="hugging-face", inputs=inputs, retries=0)
        assert endpoint.create_task_predictor("number", [])(records) == [4, 11]
