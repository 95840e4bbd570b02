"""A transformers pipeline or a model directory as a suspect."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image

import mefa
from mefa import TransformersModel
from mefa._adapters.suspect import build_suspect
from mefa.cli.options import load_suspect
from tests.support import tiny_models as tiny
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


@pytest.fixture
def bert():
    return tiny.build_text_classifier(3)


def compute_key(suspect):
    return build_suspect(suspect, CLASSES).compute_key("fingerprint")


@pytest.mark.parametrize("batch_size", [None, 1])
def test_every_class_is_scored_for_long_short_and_missing_text(bert, batch_size):
    expected = compute_text_logits(bert, TEXTS).softmax(1)
    assert_close(
        query_suspect(tiny.build_text_pipeline(bert, top_k=1), REVIEWS, batch_size=batch_size),
        expected,
    )
    assert np.ptp(expected.numpy(), axis=0).max() > 0.01


def test_a_pipelines_own_limit_holds_and_a_missing_one_comes_from_the_model(bert):
    expected = compute_text_logits(bert, TEXTS, max_length=5).softmax(1)
    assert_close(query_suspect(tiny.build_text_pipeline(bert, max_length=5), REVIEWS), expected)
    bert[1].model_max_length = int(1e30)
    expected = compute_text_logits(bert, TEXTS, max_length=tiny.MAX_TOKENS - 2).softmax(1)
    assert_close(query_suspect(tiny.build_text_pipeline(bert), REVIEWS), expected)


def test_a_tokenizer_that_cannot_pad_gets_one_text_at_a_time(bert):
    bert[1].pad_token = None
    assert_close(
        query_suspect(tiny.build_text_pipeline(bert), REVIEWS),
        compute_text_logits(bert, TEXTS).softmax(1),
    )


def test_a_model_in_training_mode_answers_without_dropout_and_stays_in_it(bert):
    expected = compute_text_logits(bert, TEXTS).softmax(1)
    bert[0].train()
    assert_close(query_suspect(tiny.build_text_pipeline(bert), REVIEWS), expected)
    assert all(module.training for module in bert[0].modules())


def test_labels_match_by_name_and_generic_labels_by_position(bert):
    expected = compute_text_logits(bert, TEXTS).softmax(1)
    named = tiny.build_text_pipeline(tiny.build_text_classifier(["GOOD", "BAD", "FINE"]))
    assert_close(query_suspect(named, REVIEWS), expected[:, [1, 2, 0]])
    class_map = {"LABEL_2": "fine", "LABEL_0": "good", "LABEL_1": "bad"}
    assert_close(
        query_suspect(tiny.build_text_pipeline(bert), REVIEWS, class_map=class_map),
        expected[:, [1, 2, 0]],
    )
    many = tiny.build_text_classifier(12)  # LABEL_10 sorts before LABEL_2
    expected = compute_text_logits(many, TEXTS).softmax(1)
    assert_close(query_suspect(tiny.build_text_pipeline(many), REVIEWS, range(12)), expected)


def test_a_head_with_one_output_gives_its_number_or_the_second_class():
    head = tiny.build_text_classifier(1)
    logits = compute_text_logits(head, TEXTS)[:, 0]
    assert_close(query_suspect(tiny.build_text_pipeline(head), REVIEWS, []), logits)
    assert_close(query_suspect(tiny.build_text_pipeline(head), REVIEWS, [0, 1]), logits.sigmoid())


def test_a_multi_label_head_gives_shares_or_the_label_that_is_named():
    head = tiny.build_text_classifier(CLASSES, problem_type="multi_label_classification")
    pipeline, scores = tiny.build_text_pipeline(head), compute_text_logits(head, TEXTS).sigmoid()
    assert_close(query_suspect(pipeline, REVIEWS), scores / scores.sum(1, keepdim=True))
    assert_close(
        query_suspect(TransformersModel(pipeline, output="fine"), REVIEWS, [0, 1]), scores[:, 1]
    )
    with pytest.raises(mefa.InvalidInputError, match="no label 'rude'"):
        query_suspect(TransformersModel(pipeline, output="rude"), REVIEWS)


def test_two_text_columns_are_a_pair_unless_inputs_selects_others(bert):
    pipeline, titles = tiny.build_text_pipeline(bert), ["a film", "bad", "the cast", "dull", "is"]
    pairs = REVIEWS.assign(title=titles)
    with pytest.warns(UserWarning, match="'review' and 'title' as a pair"):
        assert_close(
            query_suspect(pipeline, pairs[:2]),
            compute_text_logits(bert, TEXTS[:2], titles[:2]).softmax(1),
        )
    alone = compute_text_logits(bert, TEXTS).softmax(1)
    assert_close(query_suspect(pipeline, REVIEWS.assign(stars=3)), alone)
    with pytest.raises(mefa.InvalidInputError, match="any of the columns"):
        query_suspect(pipeline, pairs.assign(stars=3))
    assert_close(
        query_suspect(TransformersModel(pipeline, inputs={"text": "review"}), pairs), alone
    )
    swapped = TransformersModel(pipeline, inputs={"text_pair": "review", "text": "title"})
    assert_close(
        query_suspect(swapped, pairs[:2]),
        compute_text_logits(bert, titles[:2], TEXTS[:2]).softmax(1),
    )


def test_photos_and_arrays_reach_an_image_pipeline_upright_with_every_class():
    vit = tiny.build_image_classifier(7)
    pipeline = tiny.build_image_pipeline(vit)
    expected = compute_image_logits(vit, UPRIGHT_IMAGES).softmax(1)
    assert_close(query_suspect(pipeline, PHOTOS, range(7)), expected)
    assert_close(
        query_suspect(pipeline, pd.DataFrame({"age": 1, "scan": FILES}), range(7)), expected
    )
    assert_close(
        query_suspect(lambda photos: TransformersModel(pipeline)(photos), PHOTOS, range(7)),
        expected,
    )
    arrays = np.random.default_rng(0).integers(0, 256, (2, 8, 6, 3), np.uint8)
    expected = compute_image_logits(vit, map(Image.fromarray, arrays)).softmax(1)
    assert_close(query_suspect(pipeline, arrays, range(7)), expected)
    assert_close(query_suspect(pipeline, arrays.transpose(0, 3, 1, 2), range(7)), expected)
    with pytest.raises(mefa.InvalidInputError, match="uint8"):
        query_suspect(pipeline, arrays / 255)


def test_a_pipeline_of_the_wrong_kind_is_refused(bert):
    with pytest.raises(mefa.InvalidInputError, match="takes text"):
        query_suspect(tiny.build_text_pipeline(bert), PHOTOS)
    with pytest.raises(mefa.InvalidInputError, match="Only photos"):
        query_suspect(tiny.build_image_pipeline(tiny.build_image_classifier()), REVIEWS)
    with pytest.raises(mefa.InvalidInputError, match="got FeatureExtractionPipeline"):
        query_suspect(
            transformers.pipeline("feature-extraction", bert[0], tokenizer=bert[1]), REVIEWS
        )


def test_a_directory_is_a_suspect_identified_by_its_contents(bert, tmp_path):
    text = tiny.save_classifier(bert, tmp_path / "text")
    copy = tiny.save_classifier(bert, tmp_path / "copy")
    expected = compute_text_logits(bert, TEXTS).softmax(1)
    assert_close(query_suspect(load_suspect(str(text), {}), REVIEWS), expected)
    chosen = load_suspect(str(text), {"inputs": {"text": ["review"]}})
    assert_close(query_suspect(chosen, REVIEWS.assign(title="dull")), expected)
    assert build_suspect(text, CLASSES).name == "text"
    assert compute_key(text) == compute_key(copy) != compute_key(chosen)
    assert compute_key(
        tiny.save_classifier(tiny.build_text_classifier(3, seed=1), copy)
    ) != compute_key(text)
    vit = tiny.build_image_classifier(3)
    assert_close(
        query_suspect(tiny.save_classifier(vit, tmp_path / "vit"), PHOTOS),
        compute_image_logits(vit, UPRIGHT_IMAGES).softmax(1),
    )


def reconfigure(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "config.json").write_text("{"), "as a JSON object"),
        (
            lambda directory: (directory / "model.safetensors").rename(
                directory / "pytorch_model.bin"
            ),
            "a pickle",
        ),
        (lambda directory: (directory / "model.safetensors").write_text("cut"), "cannot be loaded"),
        (lambda directory: [path.unlink() for path in directory.glob("[tv]o*")], "no tokenizer"),
        (lambda directory: (directory / "adapter_config.json").write_text("{}"), "an adapter"),
        (
            lambda directory: reconfigure(directory, auto_map={"AutoModel": "own.Model"}),
            "has custom code",
        ),
        (lambda directory: reconfigure(directory, architectures=["BertModel"]), "no head"),
        (lambda directory: reconfigure(directory, num_hidden_layers=2), "initialized randomly"),
    ],
)
def test_an_incomplete_model_directory_is_refused(bert, tmp_path, corrupt, message):
    corrupt(tiny.save_classifier(bert, tmp_path))
    with pytest.raises(mefa.InvalidInputError, match=message):
        build_suspect(tmp_path, CLASSES)


def test_a_missing_library_error_names_the_extra_to_install(bert, tmp_path, monkeypatch):
    tiny.save_classifier(bert, tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(mefa.InvalidInputError, match=r"mefa\[pretrained\]"):
        build_suspect(tmp_path, CLASSES)
