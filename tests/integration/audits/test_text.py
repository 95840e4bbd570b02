"""Tables of text, with no pretrained model."""

import subprocess
import sys

import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import mefa
from mefa import Verdict
from mefa_server.evidence.verification import verify_bundle
from tests.support import REPOSITORY_ROOT
from tests.support.data import make_customers, train_model
from tests.support.photo_data import make_photos, write_files
from tests.support.recording import TINY_ALPHA, RecordingSuspect
from tests.support.texts import make_reviews, train_bag_of_words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def text_owner(server):
    with server.create_tenant_client() as connected:
        yield connected


@pytest.fixture(scope="module")
def dataset(text_owner):
    return text_owner.seal(make_reviews(2_000, 0), label="mood")


@pytest.fixture(scope="module")
def fingerprint(text_owner, dataset):
    return text_owner.fingerprint(dataset)


def test_a_text_model_is_convicted_on_the_original_texts(
    text_owner, dataset, fingerprint, tmp_path
):
    model = train_bag_of_words(dataset.release())
    suspect = RecordingSuspect(lambda rows: model.predict_proba(rows["review"]))
    result = text_owner.audit(fingerprint, suspect)
    assert result.verdict is Verdict.TRAINED
    assert set(suspect.queries["review"]) <= set(make_reviews(2_000, 0)["review"])
    assert (set(fingerprint.forecast), fingerprint.encoders) == ({"word_lr", "character_lr"}, {})
    bundle = result.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result


def test_an_innocent_text_model_is_not_convicted(text_owner, fingerprint):
    result = text_owner.audit(
        fingerprint, train_bag_of_words(make_reviews(2_000, 1)), alpha=TINY_ALPHA
    )
    assert result.verdict is Verdict.NO_EVIDENCE


def test_a_text_model_is_traced_and_convicted_offline(text_owner, dataset, fingerprint, tmp_path):
    model, _ = (train_bag_of_words(dataset.release(recipient=name)) for name in ("acme", "bolt"))
    assert text_owner.trace(fingerprint, model, max_queries=2_000, alpha=1e-4).recipients == [
        "acme"
    ]
    audit = text_owner.write_queries(fingerprint, tmp_path / "q.csv")
    queries = pd.read_csv(tmp_path / "q.csv")
    queries.assign(answer=model.predict(queries["review"])).to_csv(tmp_path / "a.csv", index=False)
    assert text_owner.read_answers(audit, tmp_path / "a.csv").verdict is Verdict.TRAINED


def test_a_mixed_table_convicts_a_text_model_and_a_tabular_model(owner):
    texts = make_reviews(1_200, 2)
    texts.loc[::50, "review"] = None
    frame = make_customers(1_200, 100).assign(review=texts["review"])
    dataset = owner.seal(frame, label="plan", withhold=0.2)
    fingerprint = owner.fingerprint(dataset, families=["word_lr", "forest", "lr_l2"])
    release = dataset.release().fillna("")
    table_model = train_model(release.drop(columns="review"))
    text_model = train_bag_of_words(release.assign(mood=release["plan"]))
    for suspect in (table_model, lambda rows: text_model.predict_proba(rows["review"].fillna(""))):
        assert owner.audit(fingerprint, suspect, probes=False).verdict is Verdict.TRAINED


def test_a_text_regressor_is_convicted(owner):
    frame = make_reviews(1_200, 3)
    stars = (frame["mood"] == "good") * 2 + make_customers(1_200, 101)["a"] / 2
    dataset = owner.seal(frame.assign(mood=stars), label="mood", withhold=0.2)
    release = dataset.release()
    model = make_pipeline(TfidfVectorizer(), Ridge()).fit(release["review"], release["mood"])
    assert owner.audit(owner.fingerprint(dataset), model, probes=False).verdict is Verdict.TRAINED


def test_a_family_that_needs_an_encoder_is_refused_without_one(text_owner, dataset):
    with pytest.raises(mefa.RefusedError, match="'head_lr' need"):
        text_owner.fingerprint(dataset, families=["head_lr", "word_lr"])


def test_short_texts_that_repeat_are_not_masked(owner):
    frame = make_reviews(300, 4).assign(
        review=lambda rows: rows["review"].str.replace(r"(\w\w)\w+", r"\1", regex=True)
    )
    dataset = owner.seal(pd.concat([frame, frame[:100].assign(mood="good")]), label="mood")
    assert not owner.fingerprint(dataset, families=["word_lr"]).message.masks


@pytest.mark.peers
@pytest.mark.hub
def test_the_examples_convict_their_thieves(tmp_path):
    make_reviews(800, 5).set_axis(["text", "label"], axis=1).to_csv(
        tmp_path / "text.csv", index=False
    )
    write_files(tmp_path / "photos", make_photos(500, 6))
    for kind, data in (("text", "text.csv"), ("photos", "photos")):
        script = REPOSITORY_ROOT / "examples" / f"{kind}.py"
        assert subprocess.check_output([sys.executable, script, tmp_path / data]).startswith(
            b"TRAINED"
        )
