"""Stores access tokens, as hashes, and the store's only signing key, which a migration creates."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import sqlalchemy as sa

from mefa_server.errors import InvalidInputError, NotFoundError
from mefa_server.formats.store import signing_key, tokens
from mefa_server.storage.database import Database

if TYPE_CHECKING:  # The library is imported lazily, because it would slow every start.
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

Role = Literal["owner", "auditor"]
DEFAULT_TENANT = "default"

_SELECT_TOKEN = sa.select(tokens.c.tenant, tokens.c.role, tokens.c.id).filter_by(
    digest=sa.bindparam("digest"), revoked=False
)
_SELECT_SEED = sa.select(signing_key.c.seed)


@dataclass(frozen=True)
class Caller:
    """The authenticated identity behind a request."""

    tenant: str
    role: Role
    token_id: str = ""  # This is empty for a local client.

    @property
    def is_owner(self) -> bool:
        """Whether the caller has the owner role."""
        return self.role == "owner"

    @property
    def audit_scope(self) -> str | None:
        """The id of the token whose audits the caller can see, or None for all of the tenant's."""
        return None if self.is_owner else self.token_id


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token` in hexadecimal."""
    # Tokens are long and random, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def issue_token(connection: sa.Connection, caller: Caller) -> str:
    """Create a token with the tenant and role of `caller`, and return it as `mefa_ID_SECRET`."""
    token = f"mefa_{secrets.token_hex(4)}_{secrets.token_hex(32)}"
    register_token(connection, caller, token)
    return token


def register_token(connection: sa.Connection, caller: Caller, token: str) -> None:
    """Store the hash of `token`, which is `mefa_ID_SECRET`, with `caller`'s tenant and role."""
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", caller.tenant):
        raise InvalidInputError(
            "A tenant's name must be 1 to 64 letters, digits, '.', '_' or '-', "
            f"got {caller.tenant!r:.80}."
        )
    row = {
        "id": token.split("_")[1],
        "digest": hash_token(token),
        "tenant": caller.tenant,
        "role": caller.role,
    }
    connection.execute(tokens.insert(), {**row, "revoked": False})


def find_caller(database: Database, token: str) -> Caller | None:
    """Return the caller that `token` identifies, or None if it is unknown or revoked."""
    with database.read() as connection:
        row = connection.execute(_SELECT_TOKEN, {"digest": hash_token(token)}).first()
    return Caller(row.tenant, row.role, row.id) if row else None


def load_valid_tokens(database: Database) -> dict[str, Caller]:
    """Return the caller of each unrevoked token, keyed by the token's hash."""
    with database.read() as connection:
        rows = connection.execute(tokens.select().filter_by(revoked=False))
        return {row.digest: Caller(row.tenant, row.role, row.id) for row in rows}


def revoke_token(connection: sa.Connection, token_id: str) -> None:
    """Revoke the token `token_id`, or raise NotFoundError."""
    if not connection.execute(tokens.update().filter_by(id=token_id), {"revoked": True}).rowcount:
        raise NotFoundError("There is no token with that id. `mefa token list` shows them.")


def list_tokens(connection: sa.Connection) -> list[dict[str, object]]:
    """Return the `id`, `tenant`, `role` and `revoked` flag of every token."""
    query = sa.select(tokens.c.id, tokens.c.tenant, tokens.c.role, tokens.c.revoked)
    return [dict(row) for row in connection.execute(query).mappings()]


def get_public_key(connection: sa.Connection) -> str:
    """Return the store's Ed25519 public key in hexadecimal."""
    return _load_private_key(connection).public_key().public_bytes_raw().hex()


def sign_message(connection: sa.Connection, purpose: bytes, text: bytes) -> bytes:
    """Return the store's signature of `text`, with `purpose` as a domain-separation prefix."""
    return _load_private_key(connection).sign(purpose + text)


def is_valid_signature(key: str, signature: bytes, purpose: bytes, text: bytes) -> bool:
    """Return whether the hexadecimal public `key` verifies `signature` of `purpose + text`."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(signature, purpose + text)
    except InvalidSignature, ValueError:
        return False
    return True


def _load_private_key(connection: sa.Connection) -> Ed25519PrivateKey:
    # The seed is read on every call, because a restore replaces it while replicas are running.
    return _derive_private_key(connection.execute(_SELECT_SEED).scalar_one())


@lru_cache(1)
def _derive_private_key(seed: bytes) -> Ed25519PrivateKey:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    return Ed25519PrivateKey.from_private_bytes(seed)
