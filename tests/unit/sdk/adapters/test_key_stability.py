"""A suspect has a stable key only if its settings or its files determine its answers."""

import pytest

import mefa
from mefa._adapters.suspect import build_language_suspect, build_suspect
from tests.support import tiny_models

CLASSES = ["no", "yes"]
URL = "http://127.0.0.1/infer"


class CustomEndpoint(mefa.Endpoint):
    """A user's subclass, whose own code could change the answers."""


def assert_key_is_never_reused(adapter):
    keys = {adapter.compute_key("fingerprint") for _ in range(3)}
    assert len(keys) == 3
    assert all(keys)


def test_a_callable_has_no_stable_key():
    assert_key_is_never_reused(build_suspect(lambda rows: rows, CLASSES))


def test_a_subclass_of_an_sdk_class_has_no_stable_key():
    assert_key_is_never_reused(build_suspect(CustomEndpoint(URL), CLASSES))


def test_a_loaded_pipeline_has_no_stable_key():
    pipeline = tiny_models.build_text_pipeline(tiny_models.build_text_classifier(2))
    assert_key_is_never_reused(build_suspect(pipeline, CLASSES))


def test_a_language_function_has_no_stable_key():
    assert_key_is_never_reused(build_language_suspect(lambda texts: texts))


@pytest.mark.parametrize(
    ("protocol", "expected_key"),
    [
        ("open-inference", "4625e91b466dd8c4"),
        ("tf-serving", "7738ea70d2c0949a"),
        ("mlflow", "e3d9e59027bd31f3"),
        ("vertex-automl", "aab9a0f12140d76a"),
        ("csv", "180eca7e580de9c2"),
        ("image", "5da4c0685b209fa9"),
        ("text", "01086e85a86bb1cc"),
        ("hugging-face", "c45ec09d7528959c"),
    ],
)
def test_the_key_of_an_endpoint_matches_the_stored_one(protocol, expected_key):
    adapter = build_suspect(mefa.Endpoint(URL, protocol=protocol), CLASSES)
    assert adapter.compute_key("fingerprint").startswith(expected_key)
