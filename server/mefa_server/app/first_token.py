"""Reads a store's first owner token from a file that the operator supplies, such as a Secret."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from mefa_server.errors import PreconditionError
from mefa_server.storage import credentials
from mefa_server.storage.store import Store

_TOKEN_PATTERN = re.compile(r"mefa_[0-9a-f]{8}_(?P<secret>[0-9a-f]{64})")
_MIN_DISTINCT_DIGITS = 8  # 64 random digits have fewer with a probability below 1e-18.

_log = logging.getLogger(__name__)


def read_first_token(path: Path) -> str:
    """Return the token in the file `path`, without surrounding whitespace.

    Raises:
        PreconditionError: The token has the wrong format, or is evidently not random. The
            catalogue stores a fast hash, which protects only a long random token.
    """
    token = path.read_text(encoding="ascii", errors="replace").strip()
    match = _TOKEN_PATTERN.fullmatch(token)
    if not match or len(set(match["secret"])) < _MIN_DISTINCT_DIGITS:
        raise PreconditionError(
            "--first-token-file must contain mefa_ID_SECRET, where ID is 8 and SECRET is 64 random "
            "lowercase hexadecimal digits. Generate one with "
            '`echo "mefa_$(openssl rand -hex 4)_$(openssl rand -hex 32)"`.'
        )
    return token


def register_first_token(store: Store, token: str) -> None:
    """Make `token` an owner token of the default tenant, if the store has never had a token.

    Revoked tokens stay in the catalogue, so a restart cannot restore one.
    """
    # On PostgreSQL, another replica can insert the same token between the read and the write.
    with suppress(IntegrityError), store.database.write() as connection:
        if not credentials.list_tokens(connection):
            owner = credentials.Caller(credentials.DEFAULT_TENANT, "owner")
            credentials.register_token(connection, owner, token)
    if credentials.find_caller(store.database, token) is None:
        _log.warning(
            "ignored --first-token-file: its token is revoked, or the store already had a token"
        )
