"""Loading pretrained encoders, and the embeddings that they compute."""

import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

from mefa_server.encoders.pretrained import PhotoEncoder, TextEncoder
from mefa_server.errors import PreconditionError
from mefa_server.pools.views import load_pretrained
from tests.support import tiny_models
from tests.support.encoders import save_tiny_encoders
from tests.support.photo_data import make_photos
from tests.support.texts import make_reviews

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return save_tiny_encoders(tmp_path_factory.mktemp("encoders"))


def test_the_error_for_a_missing_dependency_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "mefa_server.encoders.pretrained")
    with pytest.raises(PreconditionError, match=r"mefa\[pretrained\]"):
        load_pretrained("text", "any")


def test_pickled_weights_are_not_loaded(encoder_directory, tmp_path):
    directory = shutil.copytree(encoder_directory / "text", tmp_path / "pickled")
    (directory / "model.safetensors").unlink()
    torch.save(tiny_models.build_text_classifier()[0].state_dict(), directory / "pytorch_model.bin")
    with pytest.raises(PreconditionError, match="safetensors"):
        load_pretrained("text", str(directory))


def test_batched_embeddings_match_unbatched_transformers_output(encoder_directory):
    texts = ["good", "", "the plot was very dull " * 40, *make_reviews(150, 15)["review"]]
    model, tokenizer = (
        kind.from_pretrained(encoder_directory / "text")
        for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    with torch.no_grad():
        expected = [
            model(**tokenizer(t, truncation=True, return_tensors="pt"))[0][0].mean(0) for t in texts
        ]
    actual = TextEncoder(str(encoder_directory / "text")).embed(texts)[:, 1]
    assert np.abs(actual - np.stack(expected)).mean() < 0.1 * np.stack(expected).std(axis=0).mean()


def test_a_convolutional_model_can_be_a_photo_encoder(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24], depths=[1, 1, 1])
    tiny_models.save_classifier(
        (transformers.ResNetModel(config), tiny_models.build_image_processor()), tmp_path
    )
    files = list(make_photos(15, 16).values())
    embedded = PhotoEncoder(str(tmp_path)).embed([*files, files[0]])
    assert embedded.shape == (16, 2, 24)
    distances = np.abs(embedded[:-1] - embedded[-1]).sum(axis=(1, 2))
    assert distances.argmin() == 0
