"""Leases, which give a monitor's next round to one stream at a time, on any replica."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mefa.v1.monitors_pb2 import Monitor
from mefa_server.errors import BusyError
from mefa_server.formats import archive
from mefa_server.formats.monitors import LEASE_ATTACHMENT, StoredLease
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.store import Store

# A stream releases its lease when it ends, so a lease expires only if its server has died.
_DURATION_SECONDS = 15
RENEWAL_INTERVAL_SECONDS = 5


class LeaseLostError(BusyError):
    """Another stream has taken over the round."""


class Lease:
    """One stream's claim on a monitor. Every change that a round makes must verify it."""

    def __init__(self, store: Store, tenant: str, monitor_id: str, runner_key: str) -> None:
        self._store, self._tenant, self._monitor_id = store, tenant, monitor_id
        self._runner_key, self._stream_key = runner_key, secrets.token_hex(16)

    def try_acquire(self, catalogue: Catalogue) -> bool:
        """Take the lease, unless another runner holds it. The monitor's row must be locked."""
        stored = self._load(catalogue)
        if stored and stored.runner_key != self._runner_key and stored.expiry_time > time.time():
            return False
        self._save(catalogue)
        return True

    def verify(self, catalogue: Catalogue) -> None:
        """Raise LeaseLostError unless this stream was the last to acquire the lease."""
        stored = self._load(catalogue)
        if stored is None or stored.stream_key != self._stream_key:
            raise LeaseLostError("Another stream has taken over this round. Open a new one.")

    def lock_monitor(self, catalogue: Catalogue) -> Monitor:
        """Lock and return the monitor in a write transaction, and verify the lease."""
        monitor = catalogue.get(Monitor, self._monitor_id, lock=True)
        self.verify(catalogue)
        return monitor

    @contextmanager
    def write(self) -> Iterator[tuple[Catalogue, Monitor]]:
        """Yield a write transaction and the locked monitor, after verifying the lease."""
        with self._store.write(self._tenant) as catalogue:
            yield catalogue, self.lock_monitor(catalogue)

    def renew(self) -> None:
        """Postpone the lease's expiry."""
        with self.write() as (catalogue, _):
            self._save(catalogue)

    @contextmanager
    def release(self) -> Iterator[tuple[Catalogue, Monitor]]:
        """Act as `write` does, and release the lease in the same transaction."""
        with self.write() as (catalogue, monitor):
            yield catalogue, monitor
            catalogue.delete_attachment(self._monitor_id, LEASE_ATTACHMENT)

    def _load(self, catalogue: Catalogue) -> StoredLease | None:
        stored = catalogue.list_attachments(self._monitor_id, LEASE_ATTACHMENT)
        return archive.load(stored[0], StoredLease) if stored else None

    def _save(self, catalogue: Catalogue) -> None:
        lease = StoredLease(self._runner_key, self._stream_key, time.time() + _DURATION_SECONDS)
        catalogue.add_attachment(
            self._monitor_id, LEASE_ATTACHMENT, archive.dump(lease), replace=True
        )
