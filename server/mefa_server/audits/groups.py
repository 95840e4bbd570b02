"""Divides one `alpha` equally among the audits of a list of suspects."""

import hashlib

from mefa.v1.authentication_pb2 import Audit, AuditGroup
from mefa_server import limits
from mefa_server.errors import ConflictError, require_valid_input
from mefa_server.formats import archive
from mefa_server.formats.monitors import GROUP_ATTACHMENT, GroupLedger
from mefa_server.storage.catalogue import Catalogue


def allocate_group_alpha(group: AuditGroup, catalogue: Catalogue, audit: Audit) -> float:
    """Count `audit` in the ledger of `group`, and return its share of `audit.alpha`.

    Raises:
        InvalidInputError: The group's key or size is invalid.
        ConflictError: The group is full, or has another size or `alpha`.
    """
    require_valid_input(
        0 < len(group.key) <= limits.MAX_REQUEST_ID_CHARACTERS and group.size,
        f"A `group` needs a `key` of 1 to {limits.MAX_REQUEST_ID_CHARACTERS} characters and a "
        f"`size` of at least 1, got {len(group.key):,} characters and {group.size}.",
    )
    scope = audit.token_id if audit.by_auditor else ""
    name = GROUP_ATTACHMENT.format(hashlib.sha256(f"{scope}/{group.key}".encode()).hexdigest())
    stored = catalogue.list_attachments(audit.fingerprint_id, name)
    ledger = (
        archive.load(stored[0], GroupLedger) if stored else GroupLedger(audit.alpha, group.size, 0)
    )
    if (ledger.alpha, ledger.size) != (audit.alpha, group.size):
        raise ConflictError(
            f"This `group` has size {ledger.size} and alpha {ledger.alpha:g}, got {group.size} and "
            f"{audit.alpha:g}. Use a new `key` for another list of suspects."
        )
    if ledger.audit_count == ledger.size:
        raise ConflictError(
            f"This `group` already has its {ledger.size} audits, so its alpha is spent. Resume one "
            "of them, or use a new `key` for another list of suspects."
        )
    ledger.audit_count += 1
    catalogue.add_attachment(audit.fingerprint_id, name, archive.dump(ledger), replace=True)
    return ledger.alpha / ledger.size
