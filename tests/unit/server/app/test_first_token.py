"""The first owner token can come from a file."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mefa_server.app import admin
from mefa_server.app.first_token import read_first_token, register_first_token
from mefa_server.errors import PreconditionError
from mefa_server.storage import credentials
from mefa_server.storage.store import Store, StoreLocation
from tests.support.servers import create_backends

SECRET = secrets.token_hex(32)
TOKEN = f"mefa_0123abcd_{SECRET}"


@pytest.fixture
def store(tmp_path):
    backends = create_backends()
    urls = (backends.get(name, "") for name in ("MEFA_DATABASE", "MEFA_FILES"))
    with closing(Store(StoreLocation(tmp_path / "store", *urls))) as opened:
        yield opened


@pytest.mark.parametrize("suffix", ["", "\n", "\r\n"])
def test_a_trailing_newline_is_ignored(tmp_path, suffix):
    (tmp_path / "token").write_text(TOKEN + suffix)
    assert read_first_token(tmp_path / "token") == TOKEN


@pytest.mark.parametrize(
    "text",
    ["", "changeme", TOKEN[:-1], f"{TOKEN}\n{TOKEN}", f"é{TOKEN}", "mefa_0123abcd_" + "dead" * 16],
    ids=["empty", "password", "truncated", "two-lines", "non-ascii", "repetitive"],
)
def test_a_weak_or_malformed_token_is_rejected_without_being_quoted(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(PreconditionError, match="openssl rand") as raised:
        read_first_token(tmp_path / "token")
    assert not text or text[-8:] not in str(raised.value)


def test_concurrent_replicas_register_one_owner_token(store, caplog):
    barrier = threading.Barrier(4)

    def start_replica(_):
        with closing(Store(store.location)) as replica_store:
            barrier.wait(timeout=60)
            register_first_token(replica_store, TOKEN)

    with ThreadPoolExecutor(barrier.parties) as executor:
        list(executor.map(start_replica, range(barrier.parties)))
    expected = credentials.Caller("default", "owner", "0123abcd")
    assert list(credentials.load_valid_tokens(store.database).values()) == [expected]
    assert credentials.find_caller(store.database, TOKEN) == expected
    assert admin.ensure_first_token(store) is None
    assert "ignored" not in caplog.text


@pytest.mark.parametrize("token", [TOKEN, f"mefa_ffff0000_{SECRET}"], ids=["revoked", "changed"])
def test_a_restart_adds_no_token_to_a_store_that_has_had_one(store, caplog, token):
    register_first_token(store, TOKEN)
    admin.revoke_token(store, "0123abcd")
    register_first_token(store, token)
    assert credentials.load_valid_tokens(store.database) == {}
    assert "ignored --first-token-file" in caplog.text
    assert SECRET not in caplog.text
