"""The requests sent to each kind of model server, checked by fakes that follow its docs."""

import base64
import io
import json
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mefa
from mefa import Endpoint
from tests.support.http_suspects import (
    V1,
    V2,
    build_tensor,
    build_tf_serving_metadata,
    build_v2_metadata,
    decode_v2_rows,
    serve_http,
)

TABLE = pd.DataFrame(
    {
        "unit price": [Decimal("1.5"), None],
        "visits": [3, 4],
        "region": ['north, "{{rows}}"', None],
    }
)
NORTH = TABLE["region"][0]
COLOUR = np.arange(2 * 4 * 5 * 3, dtype="uint8").reshape(2, 4, 5, 3)
SCORES = {"outputs": [build_tensor("p", [0.25, 0.75])], "predictions": [0.25, 0.75]}


def capture_request(records, path, served_metadata=None, **options):
    """Query an endpoint with two `records`, and return the body of its only request."""
    bodies = []
    with serve_http(lambda body, headers: bodies.append(body) or SCORES, served_metadata) as url:
        assert Endpoint(url + path, **options)(records) == [0.25, 0.75]
    [body] = bodies
    return body


def decode_png(content):
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))


def test_a_declared_channels_first_shape_is_transposed():
    channels_first = COLOUR.transpose(0, 3, 1, 2).tolist()
    assert (
        decode_v2_rows(
            capture_request(COLOUR, V2, build_v2_metadata(("x", "FP32", [-1, 3, 4, 5])))
        ).tolist()
        == channels_first
    )
    assert (
        capture_request(
            COLOUR, V1, build_tf_serving_metadata([("x", "DT_FLOAT", [-1, 3, -1, -1])])
        )["instances"]
        == channels_first
    )


def test_a_layout_holds_where_nothing_is_declared():
    channels_first, options = COLOUR.transpose(0, 3, 1, 2).tolist(), {"layout": "channels-first"}
    assert decode_v2_rows(capture_request(COLOUR, V2, **options)).tolist() == channels_first
    assert capture_request(COLOUR, V1, **options) == {"instances": channels_first}
    assert capture_request(COLOUR, "/invocations", **options) == {"inputs": channels_first}


def test_triton_gets_only_what_it_declares_and_no_null():
    config = {"max_batch_size": 0, "input": [{"name": "mask", "optional": True}]}
    inputs = ("unit_price", "FP32", [-1]), ("region", "BYTES", [-1, 1]), ("mask", "BOOL", [-1])
    price, region = capture_request(TABLE, V2, build_v2_metadata(*inputs, config=config))["inputs"]
    assert (price["name"], price["shape"], price["data"][0]) == ("unit_price", [2], 1.5)
    assert math.isnan(price["data"][1])
    assert (region["shape"], region["data"]) == ([2, 1], [NORTH, ""])


def test_other_servers_get_null_and_decimals_as_numbers():
    by_column = capture_request(TABLE, V2)
    assert by_column["parameters"] == {"content_type": "pd"}
    assert [(each["datatype"], each["data"]) for each in by_column["inputs"]] == [
        ("FP64", [1.5, None]),
        ("INT64", [3, 4]),
        ("BYTES", [NORTH, None]),
    ]
    rows = [[1.5, 3, NORTH], [None, 4, None]]
    assert capture_request(TABLE, "/invocations")["dataframe_split"]["data"] == rows
    assert capture_request(TABLE, V1)["instances"] == rows


@pytest.mark.parametrize(
    ("shape", "max_batch_size", "shapes"),
    [
        ([-1, 2], 4, [[4, 2], [1, 2]]),
        ([-1, 2], 0, [[5, 2]]),
        ([3, 2], 0, [[3, 2], [3, 2]]),
        ([2], 0, [[2]] * 5),
    ],
)
def test_batches_have_a_size_that_triton_takes(shape, max_batch_size, shapes):
    captured, records = [], np.arange(10).reshape(5, 2)

    def respond(body, headers):
        captured.append(body["inputs"][0]["shape"])
        return {"outputs": [build_tensor("p", decode_v2_rows(body))]}

    with serve_http(
        respond, build_v2_metadata(("x", "FP32", shape), config={"max_batch_size": max_batch_size})
    ) as url:
        assert Endpoint(url + V2)(records) == records.tolist()
    assert captured == shapes


def test_metadata_can_be_ignored():
    wrong_metadata = build_v2_metadata(("x", "FP32", [-1, 7]))
    with pytest.raises(mefa.InvalidInputError, match="records of 7"):
        capture_request(COLOUR, V2, wrong_metadata)
    assert (
        decode_v2_rows(capture_request(COLOUR, V2, wrong_metadata, metadata=False)).shape
        == COLOUR.shape
    )


def test_tf_serving_gets_an_object_for_a_model_with_several_inputs():
    inputs = [("unit_price", "DT_FLOAT", [-1, 1]), ("region", "DT_STRING", [-1])]
    first, second = capture_request(TABLE, V1, build_tf_serving_metadata(inputs))["instances"]
    assert first == {"unit_price": [1.5], "region": NORTH}
    assert (math.isnan(second["unit_price"][0]), second["region"]) == (True, "")


def test_tf_serving_with_several_outputs_gives_its_probabilities():
    outputs = [("logits", "DT_FLOAT", [-1, 2]), ("p", "DT_FLOAT", [-1, 2]), ("n", "DT_INT64", [-1])]
    body = {"predictions": [{"logits": [-1, 2], "p": [0.25, 0.75], "n": 1}]}
    with serve_http(
        lambda *_: body, build_tf_serving_metadata([("x", "DT_FLOAT", [-1, 1])], outputs)
    ) as url:
        assert Endpoint(url + V1)(np.ones((1, 1))) == [[0.25, 0.75]]
        assert Endpoint(url + V1, output="logits")(np.ones((1, 1))) == [[-1, 2]]


def test_a_server_with_no_metadata_that_rejects_lists_gets_objects():
    def respond(body, headers):
        if isinstance(body["instances"][0], list):
            return 400, {}, {"error": "Expected an object."}
        return {"predictions": [row["visits"] for row in body["instances"]]}

    with serve_http(respond) as url:
        assert Endpoint(url + V1)(TABLE) == [3, 4]


def test_an_automl_table_gets_objects_of_text_and_gives_its_value():
    assert capture_request(TABLE, V1, protocol="vertex-automl")["instances"] == [
        {"unit price": "1.5", "visits": "3", "region": NORTH},
        {"unit price": None, "visits": "4", "region": None},
    ]
    body = {"predictions": [{"value": 7.5, "lower_bound": 1, "upper_bound": 9}] * 2}
    with serve_http(lambda *_: body) as url:
        assert Endpoint(url + V1, protocol="vertex-automl")(TABLE) == [7.5, 7.5]


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (json.dumps([0.25, 0.75]), ""),
        (json.dumps({"result": [0.25, 0.75]}), "result"),
        ({"result": json.dumps([0.25, 0.75])}, "result"),
        ({"body": json.dumps({"result": [0.25, 0.75]})}, "body.result"),
    ],
)
def test_json_inside_a_json_string_is_read(body, path):
    with serve_http(lambda *_: body) as url:
        assert Endpoint(url, template={"data": "{{rows}}"}, answer_path=path)(TABLE) == [0.25, 0.75]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (COLOUR, COLOUR),
        (COLOUR.transpose(0, 3, 1, 2).astype(int), COLOUR),
        (COLOUR[..., :1], COLOUR[..., 0]),
        (COLOUR[..., 0].astype("uint16") * 500, COLOUR[..., 0].astype(int) * 500),
    ],
)
def test_an_image_can_be_the_whole_request(records, expected):
    captured = []

    def respond(body, headers):
        captured.append((headers["Content-Type"], decode_png(body).tolist()))
        return {"cat": 0.25, "dog": 0.75}

    with serve_http(respond) as url:
        assert Endpoint(url, protocol="image")(records) == [{"cat": 0.25, "dog": 0.75}] * 2
    assert captured == [("image/png", image) for image in expected.tolist()]


def test_images_go_as_base64_in_a_template_and_to_tf_serving():
    texts = capture_request(COLOUR, "/", template={"in": "{{images}}"}, answer_path="predictions")[
        "in"
    ]
    assert [decode_png(base64.b64decode(text)).tolist() for text in texts] == COLOUR.tolist()
    instances = capture_request(
        COLOUR, V1, build_tf_serving_metadata([("file", "DT_STRING", [-1])])
    )["instances"]
    assert instances == [{"b64": text} for text in texts]
    with serve_http(lambda body, headers: texts.index(body["in"])) as url:
        assert Endpoint(url, template={"in": "{{image}}"})(COLOUR) == [0, 1]


@pytest.mark.parametrize(("records", "message"), [(TABLE, "{{rows}}"), (COLOUR / 255, "uint8")])
def test_records_that_are_not_images_are_refused_by_the_image_protocol(records, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        capture_request(records, "/", protocol="image")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"0.25\n0.75\n", [0.25, 0.75]),
        (b"0.25,0.75", [0.25, 0.75]),
        (b"0.25,0.75\n1,0\n", [[0.25, 0.75], [1, 0]]),
        (b"[0.25, 0.75],[1, 0]", [[0.25, 0.75], [1, 0]]),
        (b"gold\nbasic\n", ["gold", "basic"]),
    ],
)
def test_csv_requests_and_responses_are_supported(content, expected):
    captured = []
    with serve_http(lambda body, headers: captured.append(body) or content) as url:
        assert Endpoint(f"{url}/endpoints/m/invocations", protocol="csv")(TABLE) == expected
    assert captured == [b'1.5,3,"north, ""{{rows}}"""\n,4,\n']


def test_a_sagemaker_path_is_not_detected_as_mlflow():
    with pytest.raises(mefa.InvalidInputError, match=r'SageMaker.*"csv".*"mlflow"'):
        Endpoint("http://127.0.0.1/endpoints/m/invocations")
    assert "dataframe_split" in capture_request(
        TABLE, "/serving-endpoints/m/invocations"
    )  # Databricks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "NCHW"}, "channels-first or channels-last"),
        ({"inputs": ["a"]}, "`inputs` must map"),
        ({"answer_path": "p"}, "takes no `answer_path`"),
        ({"protocol": "mlflow", "inputs": {"x": "a"}}, "takes no `inputs`"),
        ({"protocol": "json"}, "give either a `protocol`"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        Endpoint(f"http://127.0.0.1{V2}", **options)
