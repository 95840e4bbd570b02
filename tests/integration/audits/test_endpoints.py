"""Suspects behind HTTP, and in ONNX files."""

import itertools
import time

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

import mefa
from mefa import Endpoint, Verdict
from tests.support.data import CLASSES, FAMILIES, make_arrays
from tests.support.http_suspects import V1, V2, build_tensor, decode_v2_rows, serve_http


@pytest.fixture(scope="module")
def model(array_dataset):
    return RandomForestClassifier(30, random_state=0).fit(*array_dataset.release())


def get_top_classes(row, k):
    return [(n, CLASSES[n], row[n]) for n in np.argsort(-row)[:k].tolist()]


# Each value is (URL path, Endpoint options, request decoder, response encoder).
SERVER_FORMATS = {
    "Open Inference, flat": (
        V2,
        {},
        decode_v2_rows,
        lambda p: {
            "outputs": [build_tensor("p", p.tolist(), "FP64") | {"data": p.ravel().tolist()}]
        },
    ),
    "Open Inference, nested beside labels": (
        V2,
        {},
        decode_v2_rows,
        lambda p: {
            "outputs": [
                build_tensor("label", p.argmax(1).tolist(), "INT64"),
                build_tensor("p", p.tolist(), "FP32"),
            ]
        },
    ),
    "Triton top-k": (
        V2,
        {},
        decode_v2_rows,
        lambda p: {
            "outputs": [
                build_tensor(
                    "p", [[f"{v:f}:{n}" for n, _, v in get_top_classes(r, 2)] for r in p], "BYTES"
                )
            ]
        },
    ),
    "Triton top-1 with labels": (
        V2,
        {},
        decode_v2_rows,
        lambda p: {
            "outputs": [
                build_tensor(
                    "p",
                    [[f"{v:f}:{n}:{c}" for n, c, v in get_top_classes(r, 1)] for r in p],
                    "BYTES",
                )
            ]
        },
    ),
    "TF Serving, with NaN": (
        V1,
        {},
        lambda b: b["instances"],
        lambda p: {"predictions": np.where(np.arange(len(p))[:, None] == 11, np.nan, p).tolist()},
    ),
    "Vertex AI": (
        V1,
        {},
        lambda b: b["instances"],
        lambda p: {
            "predictions": [
                {
                    "classes": [c for _, c, v in get_top_classes(r, 3) if v > 0.2],
                    "scores": [v for *_, v in get_top_classes(r, 3) if v > 0.2],
                }
                for r in p
            ]
        },
    ),
    "MLflow labels": (
        "/invocations",
        {},
        lambda b: b["inputs"],
        lambda p: {"predictions": [CLASSES[n] for n in p.argmax(1)]},
    ),
    "Hugging Face": (
        "/",
        {"template": {"inputs": "{{rows}}"}},
        lambda b: b["inputs"],
        lambda p: [[{"label": c, "score": v} for _, c, v in get_top_classes(r, 1)] for r in p],
    ),
    "TorchServe": (
        "/",
        {"template": '{"data": "{{row}}"}', "concurrency": 4},
        lambda b: [b["data"]],
        lambda p: {c: v for _, c, v in get_top_classes(p[0], 2)},
    ),
    "any JSON": (
        "/",
        {"template": {"q": {"items": "{{records}}"}}, "answer_path": "results.*.p"},
        lambda b: [list(r.values()) for r in b["q"]["items"]],
        lambda p: {"results": [{"p": r} for r in p.tolist()]},
    ),
}


@pytest.mark.parametrize("kind", SERVER_FORMATS)
def test_each_server_format_is_decoded(client, array_fingerprint, model, kind):
    path, options, rows, answer = SERVER_FORMATS[kind]
    with serve_http(lambda body, headers: answer(model.predict_proba(rows(body)))) as url:
        assert (
            client.audit(array_fingerprint, Endpoint(url + path, **options)).verdict
            is Verdict.TRAINED
        )


def test_an_open_inference_model_gets_the_input_that_it_declares(client, array_fingerprint, model):
    def respond(body, headers):
        assert (body["inputs"][0]["name"], body["inputs"][0]["datatype"]) == ("float_input", "FP32")
        assert "outputs" not in body
        return {
            "outputs": [
                build_tensor("scores", model.predict_proba(decode_v2_rows(body)).tolist(), "FP32")
            ]
        }

    declared = {
        "inputs": [{"name": "float_input", "datatype": "FP32", "shape": [-1, 5]}],
        "outputs": [{"name": "scores"}],
    }
    with serve_http(respond, declared) as url:
        assert client.audit(array_fingerprint, url + V2).verdict is Verdict.TRAINED


def test_a_table_reaches_mlflow_with_its_column_names(client, fingerprint, guilty):
    def respond(body, headers):
        return {
            "predictions": guilty.predict_proba(pd.DataFrame(**body["dataframe_split"])).tolist()
        }

    with serve_http(respond) as url:
        assert client.audit(fingerprint, f"{url}/invocations").verdict is Verdict.TRAINED


@pytest.fixture(scope="module")
def binary_task(client):
    """The fingerprint of a dataset with two classes, and a model trained on its release."""
    x, y = make_arrays(1_000, 30)
    dataset = client.seal((x, y == "gold"))
    model = RandomForestClassifier(30).fit(*dataset.release())
    return client.fingerprint(dataset, families=FAMILIES), model


@pytest.mark.parametrize("scale", ["probability", "logit"])
def test_a_single_binary_score_refers_to_the_second_class(client, binary_task, scale):
    fingerprint, model = binary_task

    def score(rows):
        p = model.predict_proba(rows)[:, 1:].clip(0.01, 0.99)
        return p if scale == "probability" else np.log(p / (1 - p))

    assert client.audit(fingerprint, score, scale=scale).verdict is Verdict.TRAINED


def test_a_flaky_endpoint_gives_the_same_result_within_the_budget(client, array_fingerprint):
    innocent_model = RandomForestClassifier(10, random_state=0).fit(*make_arrays(500, 31))
    request_indices, received_rows = itertools.count(), set()

    def respond(body, headers):
        received_rows.update(map(tuple, body["instances"]))
        answer = {"predictions": innocent_model.predict_proba(body["instances"]).tolist()}
        request_index = next(request_indices)
        time.sleep(1.2 * (request_index == 6))
        faults = {
            1: (429, {"Retry-After": "0"}, {}),
            3: (500, {}, {}),
            8: {"predictions": answer["predictions"][1:]},
        }
        return faults.get(request_index % 10, answer)

    options = {"max_queries": 250, "alpha": 1e-7}
    with serve_http(respond) as url:
        flaky = client.audit(
            array_fingerprint,
            Endpoint(url + V1, batch_size=20, concurrency=3, timeout=1),
            **options,
        )
    assert (
        flaky.message.result
        == client.audit(array_fingerprint, innocent_model, **options).message.result
    )
    assert len(received_rows) == flaky.message.answered <= 250


def test_secrets_are_sent_but_never_stored_or_logged(client, server, array_fingerprint):
    with serve_http(lambda body, headers: (403, {}, f"bad key {headers['X-Key']}")) as url:
        endpoint = Endpoint(f"{url}{V1}?key=query-secret", headers={"X-Key": "header-secret"})
        with pytest.raises(mefa.SuspectError, match=r"403 .bad key \*\*\*") as caught:
            client.audit(array_fingerprint, endpoint)
    audit = client.get_audit(caught.value.audit_id).message
    assert "secret" not in f"{caught.value} {endpoint} {audit} {server.log.read_text()}"


@pytest.mark.parametrize("zipmap", [False, True])
def test_an_onnx_file_can_be_audited(client, array_fingerprint, model, tmp_path, zipmap):
    exported = to_onnx(model, np.zeros((1, 5), np.float32), options={"zipmap": zipmap})
    (tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    result = client.audit(array_fingerprint, tmp_path / "model.onnx")
    assert (result.verdict, result.suspect) == (Verdict.TRAINED, "model.onnx")
