"""The name and key that identify a suspect."""

import pytest

from mefa import Endpoint
from mefa._adapters.suspect import build_suspect
from tests.support.data import CLASSES
from tests.support.suspect_keys import compute_suspect_key


@pytest.mark.parametrize(
    "query", ["secret", "secret=", "api_key=secret", "client_id=secret", "model=a;key=secret"]
)
def test_a_suspect_name_omits_possible_secrets(query):
    endpoint = Endpoint(f"http://me:secret@127.0.0.1/infer?{query}&Version=2#secret")
    assert endpoint.suspect_name == "http://127.0.0.1/infer?Version=2"


def test_a_key_covers_how_an_endpoint_is_asked_and_read():
    url = "http://127.0.0.1/infer"
    suspects = [
        *(url, f"{url}?key=1", Endpoint(url, headers={"Key": "1"}), Endpoint(url, output="p")),
        *(Endpoint(url, protocol="mlflow"), Endpoint(url, template=["{{rows}}"])),
        Endpoint(url, template=["{{rows}}"], answer_path="p"),
    ]
    keys = [
        *map(compute_suspect_key, suspects),
        compute_suspect_key(url, scale="logit"),
        compute_suspect_key(url, class_map=CLASSES[::-1]),
    ]
    keys.append(build_suspect(url, CLASSES).compute_key("fingerprint_2"))
    assert len(set(keys)) == len(keys)
    assert compute_suspect_key(Endpoint(url, rate=1, batch_size=5)) == compute_suspect_key(url)
