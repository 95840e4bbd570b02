"""The loading options and the cancellation of local models, and skl2onnx's class columns."""

import click
import numpy as np
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import mefa
from mefa._adapters.suspect import build_suspect
from mefa._common.cancellation import CancellationToken, OperationCancelled
from mefa.cli.options import load_suspect
from mefa_server.encoders.pretrained import TextEncoder
from mefa_server.encoders.settings import DEFAULT_ENCODERS, PINNED_REVISIONS
from tests.support import language, tiny_models
from tests.support.suspect_queries import assert_close, query_suspect

FEATURES = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)


def export_classifier(directory, labels):
    model = LogisticRegression().fit(FEATURES, np.resize(labels, len(FEATURES)))
    exported = to_onnx(model, FEATURES[:1], options={"zipmap": "columns"})
    (path := directory / "model.onnx").write_bytes(exported.SerializeToString())
    return model, path


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([0, 1], ["0", "1"]),
        ([-1, 2, 7], ["-1", "2", "7"]),
        (["no", "very good"], ["no", "very good"]),
        ([0, 1, 2], ["a", "b", "c"]),
    ],
)
def test_the_class_columns_of_skl2onnx_are_matched(tmp_path, labels, classes):
    model, path = export_classifier(tmp_path, labels)
    assert_close(query_suspect(path, FEATURES, classes), model.predict_proba(FEATURES))


def test_an_onnx_file_takes_only_available_providers(tmp_path):
    _, path = export_classifier(tmp_path, [0, 1])
    suspect = load_suspect(str(path), {"providers": ["CPUExecutionProvider"]})
    assert suspect(FEATURES) == mefa.OnnxFile(path)(FEATURES)
    with pytest.raises(mefa.InvalidInputError, match="available execution providers"):
        mefa.OnnxFile(path, providers=["MissingExecutionProvider"])
    with pytest.raises(click.UsageError, match="An ONNX file takes no dtype"):
        load_suspect(str(path), {"dtype": "float16"})


@pytest.mark.slow
def test_a_classifier_is_loaded_with_its_dtype_and_device(tmp_path):
    tiny_models.save_classifier(tiny_models.build_text_classifier(), tmp_path)
    suspect = load_suspect(str(tmp_path), {"dtype": "bfloat16", "device": "cpu"})
    assert suspect._pipeline.model.dtype == torch.bfloat16
    assert sum(suspect(["good"])[0]) == pytest.approx(1, abs=0.01)
    keys = {build_suspect(each, ["a", "b"]).compute_key("id") for each in (suspect, tmp_path)}
    assert len(keys) == 2
    with pytest.raises(mefa.InvalidInputError, match="`device` 'missing'"):
        mefa.TransformersModel(tmp_path, device="missing")
    with pytest.raises(mefa.InvalidInputError, match="`dtype` must be"):
        mefa.TransformersModel(tmp_path, dtype="int4")
    with pytest.raises(mefa.InvalidInputError, match="loaded model takes no `device`"):
        mefa.TransformersModel(suspect._pipeline, device="cpu")


@pytest.mark.slow
def test_a_language_model_is_loaded_with_its_dtype(tmp_path):
    for part in language.build_untrained_model():
        part.save_pretrained(tmp_path)
    assert load_suspect(str(tmp_path), {"dtype": "bfloat16"})._model.dtype == torch.bfloat16
    with pytest.raises(mefa.InvalidInputError, match="directory takes no `revision`"):
        mefa.LanguageModel(tmp_path, revision="main")


@pytest.mark.slow
def test_a_cancelled_classifier_runs_no_further_batch():
    pipeline = tiny_models.build_text_pipeline(tiny_models.build_text_classifier())
    token, calls = CancellationToken(), []
    pipeline.model.register_forward_hook(lambda *_: calls.append(token.cancel()))
    with token.activate(), pytest.raises(OperationCancelled):
        mefa.TransformersModel(pipeline)(pd.DataFrame({"text": ["good"] * 40}))
    assert len(calls) == 1


@pytest.mark.peers
def test_a_hub_model_is_loaded_at_its_revision():
    text_name, language_name = DEFAULT_ENCODERS["text"], DEFAULT_ENCODERS["language"]
    assert TextEncoder(text_name).revision == PINNED_REVISIONS[text_name]
    suspect = load_suspect(f"hf:{language_name}", {"revision": PINNED_REVISIONS[language_name]})
    assert suspect.suspect_name == language_name
    with pytest.raises(mefa.InvalidInputError, match="cannot be loaded"):
        mefa.LanguageModel(language_name, revision="not a revision")
