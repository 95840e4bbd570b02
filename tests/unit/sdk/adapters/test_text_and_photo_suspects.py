"""Text and photos, as callables, ONNX files and endpoints get them."""

import base64
import json

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper
from PIL import Image
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

import mefa
from mefa import Endpoint, OnnxFile
from mefa._adapters.suspect import build_suspect
from mefa._io.decoding import PhotoFiles
from tests.support import tiny_models as tiny
from tests.support.http_suspects import (
    V1,
    V2,
    build_tensor,
    build_tf_serving_metadata,
    build_v2_metadata,
    serve_http,
)
from tests.support.suspect_queries import (
    CLASSES,
    FILES,
    PHOTOS,
    REVIEWS,
    TEXTS,
    UPRIGHT_IMAGES,
    assert_close,
    compute_image_logits,
    compute_text_logits,
    query_suspect,
)

CORPUS = ["bad dull plot", "fine cast", "very good film"] * 4, CLASSES * 4
BASE64 = [base64.b64encode(file).decode() for file in FILES]
TOKEN_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def capture_batches(records):
    batches = []
    query_suspect(lambda batch: batches.append(batch) or np.zeros(len(batch)), records, [])
    return batches


def test_a_callable_gets_photos_as_arrays_a_few_at_a_time():
    arrays = [np.asarray(image).tolist() for image in UPRIGHT_IMAGES]
    [listed] = capture_batches(PHOTOS)
    assert [each.tolist() for each in listed] == arrays
    stacks = capture_batches(PhotoFiles(FILES[:1] * 40))
    assert [(each.shape, each.dtype) for each in stacks] == [
        ((n, 24, 18, 3), "uint8") for n in (32, 8)
    ]
    table = pd.DataFrame({"scan": [None, *FILES], "digest": b"\x00"})
    [frame] = capture_batches(table)
    assert [each.tolist() for each in frame["scan"][1:]] == arrays
    assert (frame["scan"][0], frame["digest"][0], table["scan"][1]) == (None, b"\x00", FILES[0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: make_pipeline(make_union(CountVectorizer(), model[0]), model[1]),
        lambda model: GridSearchCV(model, {}, cv=2),
        lambda model: CalibratedClassifierCV(model, cv=2),
    ],
)
def test_a_model_that_starts_with_a_vectoriser_gets_a_list_of_texts(wrap):
    model = wrap(make_pipeline(TfidfVectorizer(), LogisticRegression())).fit(*CORPUS)
    assert_close(query_suspect(model, REVIEWS.assign(stars=1)), model.predict_proba(TEXTS))
    assert_close(
        query_suspect(model.predict_proba, REVIEWS, batch_size=1), model.predict_proba(TEXTS)
    )
    with pytest.raises(mefa.InvalidInputError, match="any of the columns"):
        query_suspect(model, REVIEWS.assign(title="good"))


def test_a_model_that_picks_its_column_still_gets_the_frame():
    column_transformer = make_column_transformer((TfidfVectorizer(), "review"))
    model = make_pipeline(column_transformer, LogisticRegression()).fit(
        pd.DataFrame({"review": CORPUS[0]}), CORPUS[1]
    )
    assert_close(query_suspect(model, REVIEWS.dropna()), model.predict_proba(REVIEWS.dropna()))


@pytest.mark.parametrize("suspect", [lambda texts: [0.5 for _ in texts], lambda texts: texts[0]])
def test_a_callable_that_expects_a_list_gets_an_error_with_the_fix(suspect):
    with pytest.raises(mefa.MefaError, match=r"rows\['review'\].fillna\(''\).tolist\(\)"):
        query_suspect(suspect, REVIEWS)


def test_an_onnx_file_with_a_string_input_gets_the_texts(tmp_path):
    model = make_pipeline(CountVectorizer(lowercase=False), LogisticRegression()).fit(*CORPUS)
    converted = to_onnx(model, initial_types=[("input", StringTensorType([None, 1]))])
    (path := tmp_path / "model.onnx").write_bytes(converted.SerializeToString())
    assert_close(query_suspect(path, REVIEWS), model.predict_proba(TEXTS))
    with pytest.raises(mefa.InvalidInputError, match="cannot hold an image file"):
        query_suspect(path, PHOTOS)


def write_identity_model(path, names, element, shape):
    """Write an ONNX file whose output "out_NAME" is its input NAME."""
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"out_{name}"]) for name in names],
        "echo",
        [helper.make_tensor_value_info(name, element, shape) for name in names],
        [helper.make_tensor_value_info(f"out_{name}", element, None) for name in names],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("names", "shape", "padding"),
    [
        (TOKEN_INPUTS, ["batch", "tokens"], {"padding": True}),
        (TOKEN_INPUTS, [2, 8], {"padding": "max_length", "max_length": 8}),
        (TOKEN_INPUTS[:1], ["batch", "tokens"], {}),  # with no mask, padding would count as text
    ],
)
def test_tokens_come_from_the_tokenizer_beside_the_file(tmp_path, names, shape, padding):
    path = write_identity_model(tmp_path / "onnx" / "model.onnx", names, TensorProto.INT64, shape)
    with pytest.raises(mefa.InvalidInputError, match=r"its own tokenizer\.json"):
        query_suspect(path, REVIEWS)
    tiny.save_classifier(tiny.build_text_classifier(), tmp_path)
    titles, inputs = ["a film"] * len(TEXTS), {"text": "title", "text_pair": "review"}
    alone = tiny.build_tokenizer()(TEXTS, truncation=True, **padding)
    paired = tiny.build_tokenizer()(titles, TEXTS, truncation=True, **padding)
    for name in names:
        assert OnnxFile(path, output=f"out_{name}")(REVIEWS) == alone[name]
        model = OnnxFile(path, output=f"out_{name}", inputs=inputs)
        assert model(REVIEWS.assign(title=titles)) == paired[name]


def test_a_file_has_another_key_with_another_tokenizer(tmp_path):
    path = write_identity_model(tmp_path / "m.onnx", ["input_ids"], TensorProto.INT64, [1, 3])
    keys = set()
    for words in (tiny.WORDS, tiny.WORDS[::-1], tiny.WORDS):
        tiny.build_tokenizer(words).save_pretrained(tmp_path)
        keys.add(build_suspect(path, CLASSES).compute_key("fingerprint"))
    assert len(keys) == 2


def test_an_exported_models_labels_put_its_scores_in_order(tmp_path):
    path = write_identity_model(tmp_path / "m.onnx", ["input_ids"], TensorProto.FLOAT, [None, 3])
    tiny.save_classifier(tiny.build_text_classifier(["GOOD", "BAD", "FINE"]), tmp_path)
    assert_close(query_suspect(path, np.array([[0.5, 0.2, 0.3]])), [[0.2, 0.3, 0.5]])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        (["batch", "channels", "height", "width"], (0, 1, 2, 3)),
        ([2, 3, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE], (0, 1, 2, 3)),
        ([None, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE, 3], (0, 2, 3, 1)),
    ],
)
def test_image_tensors_follow_the_preprocessor_and_are_never_guessed(tmp_path, shape, axes):
    def preprocess(images):
        return np.stack(tiny.build_image_processor()(images=images)["pixel_values"]).transpose(axes)

    path = write_identity_model(tmp_path / "m.onnx", ["pixel_values"], TensorProto.FLOAT, shape)
    with pytest.raises(mefa.InvalidInputError, match=r"Put its preprocessor_config\.json beside"):
        query_suspect(path, PHOTOS)
    tiny.build_image_processor().save_pretrained(tmp_path / "elsewhere")
    assert_close(
        OnnxFile(path, preprocessor=tmp_path / "elsewhere")(FILES), preprocess(UPRIGHT_IMAGES)
    )
    tiny.build_image_processor().save_pretrained(tmp_path)
    model, arrays = OnnxFile(path), np.stack([np.asarray(UPRIGHT_IMAGES[0])] * 2)
    assert_close(model(pd.DataFrame({"scan": FILES})), preprocess(UPRIGHT_IMAGES))
    assert_close(model(arrays), preprocess(list(map(Image.fromarray, arrays))))
    assert_close(model(preprocess(UPRIGHT_IMAGES)), preprocess(UPRIGHT_IMAGES))


def test_an_input_of_bytes_gets_pixels_or_the_file_as_its_shape_says(tmp_path):
    path = write_identity_model(
        tmp_path / "m.onnx", ["x"], TensorProto.UINT8, [None, None, None, 3]
    )
    assert OnnxFile(path)(FILES) == [np.asarray(image).tolist() for image in UPRIGHT_IMAGES]
    path = write_identity_model(tmp_path / "m.onnx", ["x"], TensorProto.UINT8, [None, None])
    assert list(map(bytes, OnnxFile(path)(FILES))) == FILES


def test_a_preprocessor_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(mefa.InvalidInputError, match="has neither"):
        Endpoint("http://127.0.0.1/infer", preprocessor=tmp_path)


def capture_requests(records, answer, path="/", served_metadata=None, **options):
    """Query an endpoint, and return the body and headers of each request."""
    captured = []
    with serve_http(lambda *request: captured.append(request) or answer, served_metadata) as url:
        assert len(query_suspect(Endpoint(url + path, retries=0, **options), records, [])) == len(
            records
        )
    return captured


def capture_bodies(*arguments, **options):
    return [body for body, _ in capture_requests(*arguments, **options)]


def test_a_raw_request_is_the_original_file_or_text():
    captured = capture_requests(PHOTOS, 0.5, protocol="image")
    assert [body for body, _ in captured] == FILES
    assert [each["Content-Type"] for _, each in captured] == [
        "image/jpeg",
        "image/png",
        "image/webp",
    ]
    captured = capture_requests(REVIEWS, 0.5, protocol="text")
    assert [body.decode() for body, _ in captured] == TEXTS
    assert captured[0][1]["Content-Type"] == "text/plain; charset=utf-8"
    with serve_http(lambda body, headers: b"Not Accepted") as url:
        assert Endpoint(url, protocol="text")(["good"]) == ["Not Accepted"]


def test_a_template_takes_texts_and_original_files():
    three = [0.5] * 3
    assert capture_bodies(REVIEWS, [0.5] * 5, template={"in": "{{texts}}"}) == [{"in": TEXTS}]
    assert capture_bodies(PHOTOS, three, template={"in": "{{images}}"}) == [{"in": BASE64}]
    table = pd.DataFrame({"title": "a", "review": TEXTS[1:4], "scan": FILES})
    sent = capture_bodies(table, 0.5, template=["{{text}}", "{{image}}"], inputs={"text": "review"})
    assert sent == [list(pair) for pair in zip(TEXTS[1:4], BASE64, strict=True)]
    [[records]] = capture_bodies(table, three, template=["{{records}}"])
    assert [record["scan"] for record in records] == BASE64
    with pytest.raises(mefa.InvalidInputError, match="any of the columns"):
        capture_bodies(table, 0.5, template=["{{text}}"])


@pytest.mark.parametrize(
    "options", [{"protocol": "csv"}, {"protocol": "mlflow"}, {"template": ["{{records}}"]}]
)
def test_photos_are_not_sent_as_rows(options):
    with pytest.raises(mefa.InvalidInputError, match="Photos are files"):
        capture_bodies(PHOTOS, 0.5, **options)


def test_hugging_face_is_asked_for_every_score():
    def serve_pipeline(pipeline):
        return serve_http(lambda body, headers: pipeline(body["inputs"], **body["parameters"]))

    bert, vit = tiny.build_text_classifier(3), tiny.build_image_classifier(7)
    with serve_pipeline(tiny.build_text_pipeline(bert)) as url:
        suspect = Endpoint(url, protocol="hugging-face", retries=0)
        assert_close(query_suspect(suspect, REVIEWS), compute_text_logits(bert, TEXTS).softmax(1))
        with pytest.warns(UserWarning, match="as a pair"):
            answers = query_suspect(suspect, REVIEWS[:1].assign(title="bad"))
        assert_close(answers, compute_text_logits(bert, TEXTS[:1], ["bad"]).softmax(1))
    with serve_pipeline(tiny.build_image_pipeline(vit)) as url:
        suspect = Endpoint(url, protocol="hugging-face", retries=0)
        assert_close(
            query_suspect(suspect, PHOTOS, range(7)),
            compute_image_logits(vit, UPRIGHT_IMAGES).softmax(1),
        )


def test_the_best_label_alone_is_not_taken_for_the_second_class():
    with serve_http(lambda body, headers: [[{"label": "LABEL_0", "score": 0.9}]]) as url:
        assert Endpoint(url, protocol="hugging-face")(["good"]) == [{"LABEL_0": 0.9}]


def test_a_bytes_input_gets_the_original_files_as_its_server_takes_them():
    answer = {"outputs": [build_tensor("p", [0.5] * 3)], "predictions": [0.5] * 3}
    declared = ("file", "BYTES", [-1, 1])
    for served_metadata in (None, build_v2_metadata(declared)):
        [sent] = capture_bodies(PHOTOS, answer, V2, served_metadata)[0]["inputs"]
        assert (sent["data"], sent["parameters"]) == (BASE64, {"content_type": "base64"})
    for served_metadata in (None, build_tf_serving_metadata([("file", "DT_STRING", [-1])])):
        assert capture_bodies(PHOTOS, answer, V1, served_metadata) == [
            {"instances": [{"b64": b} for b in BASE64]}
        ]
    [(body, headers)] = capture_requests(
        PHOTOS, answer, V2, build_v2_metadata(declared, config={"max_batch_size": 8})
    )
    length = int(headers["Inference-Header-Content-Length"])
    [sent], tail = json.loads(body[:length])["inputs"], body[length:]
    assert (sent["shape"], sent["parameters"]) == ([3, 1], {"binary_data_size": len(tail)})
    assert tail == b"".join(len(file).to_bytes(4, "little") + file for file in FILES)


def test_an_open_inference_model_gets_text_or_its_tokens(tmp_path):
    answer = {"outputs": [build_tensor("p", [0.5] * 5)]}
    [body] = capture_bodies(
        REVIEWS,
        answer,
        V2,
        build_v2_metadata(("text", "BYTES", [-1]), config={"max_batch_size": 8}),
    )
    assert body["inputs"][0]["data"] == TEXTS
    served_metadata = build_v2_metadata(*((name, "INT64", [-1, -1]) for name in TOKEN_INPUTS))
    with pytest.raises(mefa.InvalidInputError, match="`preprocessor`"):
        capture_bodies(REVIEWS, answer, V2, served_metadata)
    tiny.save_classifier(tiny.build_text_classifier(), tmp_path)
    [body] = capture_bodies(REVIEWS, answer, V2, served_metadata, preprocessor=tmp_path)
    sent = {
        each["name"]: np.reshape(each["data"], each["shape"]).tolist() for each in body["inputs"]
    }
    assert sent == dict(tiny.build_tokenizer()(TEXTS, truncation=True, padding=True))
