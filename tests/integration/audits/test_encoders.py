"""Pretrained encoders: tiny local ones and, under the `peers` mark, the defaults."""

import numpy as np
import pandas as pd
import pytest
import transformers

import mefa
from mefa import Verdict
from mefa_server.encoders.pretrained import TextEncoder
from mefa_server.encoders.settings import DEFAULT_ENCODERS
from mefa_server.evidence.verification import verify_bundle
from tests.support import tiny_models
from tests.support.encoders import save_tiny_encoders
from tests.support.job_preload import PRELOAD_TRANSFORMERS
from tests.support.photo_data import build_photo_memorizer, make_photos, read_files, write_files
from tests.support.servers import Server, create_backends
from tests.support.texts import make_reviews, train_bag_of_words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return save_tiny_encoders(tmp_path_factory.mktemp("encoders"))


def start_server(directory, text, photo, **variables):
    encoder_variables = {"MEFA_TEXT_ENCODER": str(text), "MEFA_PHOTO_ENCODER": str(photo)}
    backends = create_backends() | encoder_variables | variables
    return Server(directory / "store", backends=backends, prelude=PRELOAD_TRANSFORMERS)


@pytest.fixture(scope="module")
def encoder_server(tmp_path_factory, encoder_directory):
    directory = tmp_path_factory.mktemp("encoder_server")
    with start_server(directory, encoder_directory / "text", encoder_directory / "photo") as server:
        yield server


def audit_text_and_photos(client, tmp_path):
    """Assert that a text thief and a photo thief are convicted, and return both fingerprints."""
    texts = client.seal(make_reviews(600, 10), label="mood", withhold=0.25)
    photos = client.seal(write_files(tmp_path / "photos", make_photos(240, 11)), withhold=0.25)
    released_files = read_files(photos.save_release(tmp_path / "release"))
    fingerprints = [client.fingerprint(each) for each in (texts, photos)]
    for fingerprint, thief in zip(
        fingerprints,
        (train_bag_of_words(texts.release()), build_photo_memorizer(released_files)),
        strict=True,
    ):
        result = client.audit(fingerprint, thief, probes=False)
        assert result.verdict is Verdict.TRAINED
        assert verify_bundle(result.save_evidence(tmp_path / "e.zip", disclose_controls=True))
        assert {"head_lr", "tuned_mlp"} <= set(fingerprint.forecast)
    return fingerprints


@pytest.mark.long
def test_an_operators_encoders_are_used_and_recorded(encoder_server, encoder_directory, tmp_path):
    with encoder_server.create_client(token=encoder_server.create_tenant_token()) as client:
        text_fingerprint, photo_fingerprint = audit_text_and_photos(client, tmp_path)
    assert text_fingerprint.encoders == {
        "text": TextEncoder(str(encoder_directory / "text")).revision
    }
    assert photo_fingerprint.encoders["photo"].startswith("sha256:")


@pytest.mark.peers
@pytest.mark.hub
def test_the_default_encoders_convict_and_record_their_revisions(tmp_path):
    with start_server(tmp_path, "", "") as server, server.create_client() as client:
        fingerprints = audit_text_and_photos(client, tmp_path)
    for fingerprint, name in zip(
        fingerprints, (DEFAULT_ENCODERS["text"], DEFAULT_ENCODERS["photo"]), strict=True
    ):
        assert len(fingerprint.encoders[name]) == 40


@pytest.mark.peers
def test_a_pipeline_from_the_hub_can_be_audited(owner):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    fingerprint = owner.fingerprint(owner.seal(make_reviews(400, 12), label="mood"))
    options = {"classes": {"NEGATIVE": "bad", "POSITIVE": "good"}, "alpha": 1e-9, "probes": False}
    result = owner.audit(fingerprint, transformers.pipeline("text-classification", name), **options)
    assert result.verdict is Verdict.NO_EVIDENCE


@pytest.mark.long
def test_only_a_default_encoder_may_be_missing(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    with (
        start_server(tmp_path, "", "a/model", **offline) as server,
        server.create_client() as client,
    ):
        fingerprint = client.fingerprint(client.seal(make_reviews(200, 13), label="mood"))
        assert "set MEFA_TEXT_ENCODER" in fingerprint.notes[0]
        assert set(fingerprint.forecast) == {"word_lr", "character_lr"}
        with pytest.raises(mefa.RefusedError, match=r"'a/model' cannot be loaded.*MEFA_PHOTO_"):
            client.fingerprint(client.seal(write_files(tmp_path / "photos", make_photos(120, 14))))


def test_a_dp_head_trains_on_embeddings_of_text_photos_and_arrays(encoder_server, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    planes = rng.random((300, 3, 8, 8)) + 2 * np.eye(3)[labels][..., None, None]
    words = [" ".join(rng.choice(tiny_models.WORDS[n::2], 12)) for n in labels]
    sources = [
        (planes, labels),
        (pd.DataFrame({"text": words}), labels),
        write_files(tmp_path / "photos", make_photos(200, 12)),
    ]
    with encoder_server.create_client(token=encoder_server.create_tenant_token()) as client:
        arrays, texts, photos = (
            client.evaluate_privacy(
                client.register(each), model="pretrained", epsilons=[8], attacks=["loss"], seed=0
            ).to_frame()
            for each in sources
        )
    assert min(arrays["utility"].iloc[-1], texts["utility"].iloc[-1]) > 0.8
    assert photos["spent_epsilon"][0] <= 8
