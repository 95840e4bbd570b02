"""Query an endpoint in batches, and split the batches that it rejects."""

import random
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from mefa._adapters.http.protocols.base import HttpProtocol, RequestBody, RequestEncoder
from mefa._adapters.interface import ModelFaultError, RejectedError, TooLargeError, TransientError
from mefa._adapters.remote.sender import RequestSender
from mefa._io.decoding import Records, take_rows
from mefa.errors import SuspectError

# Querying this many records individually distinguishes a bad record from a bad request or a broken
# model.
SINGLE_RECORD_SAMPLE_SIZE = 4
_SKIP_REFUSED_HINT = " If only some records cause this, `skip_refused` leaves them out."
_METADATA_HINT = " That was a request for its metadata; if it has none, set metadata=False."


class EndpointSession:
    """A callable that queries an endpoint, and keeps what one audit detects about its model."""

    def __init__(
        self, sender: RequestSender, protocol: HttpProtocol, *, metadata: bool, skip_refused: bool
    ) -> None:
        self._sender, self._protocol, self._skip_refused = sender, protocol, skip_refused
        self._lock = threading.Lock()  # Other threads wait while one detects capabilities.
        self._needs_metadata, self._has_detected_capabilities = metadata, False
        self._encoder: RequestEncoder | None = None  # This is fixed after the first answer.
        self._answered_record: Records | None = None

    def __call__(self, records: Records) -> list[Any]:
        """Return one answer per record, or None for a skipped record.

        The first call reads the model's metadata and detects the endpoint's capabilities.
        """
        try:
            self._initialize_protocol()
            batches = self._protocol.get_batch_limit(records).split_records(records)
            return [row for batch in batches for row in self._query_or_split(batch, records)]
        except SuspectError as error:
            is_rejection = isinstance(error, RejectedError)
            default_summary = "rejected record" if is_rejection else "unexpected response"
            error.summary = error.summary or default_summary
            raise

    def _initialize_protocol(self) -> None:
        with self._lock:
            if self._needs_metadata:
                self._protocol.read_metadata(self._sender.path, self._fetch_json)
                self._needs_metadata = False
            if not self._has_detected_capabilities:
                self._protocol.detect_capabilities(self._sender.path, self._post_with_retries)
                self._has_detected_capabilities = True

    def _post_with_retries(self, body: RequestBody) -> bytes:
        return self._sender.call_with_retries(partial(self._sender.post, body))

    def _fetch_json(self, path: str) -> Any:
        fetch = partial(self._sender.fetch_metadata, path)
        return self._sender.call_with_retries(fetch, _METADATA_HINT)

    def _query_or_split(self, records: Records, all_records: Records) -> list[Any]:
        """Query `records`, and bisect the batch if it is too large.

        With `skip_refused`, any rejected batch is bisected, and a rejected record yields None.
        `all_records` are the records of the whole call, which include `records`.
        """
        try:
            if self._skip_refused:
                query = partial(self._query_or_reject, records, all_records)
                return self._sender.call_with_retries(query)
            return self._sender.call_with_retries(partial(self._query, records), _SKIP_REFUSED_HINT)
        except RejectedError as error:
            can_shrink = isinstance(error, TooLargeError) and len(records) > 1
            if not (self._skip_refused or can_shrink):
                error.args = (f"{error}{self._protocol.rejection_hint}{_SKIP_REFUSED_HINT}",)
                raise
        if len(records) == 1:
            return [None]
        half = len(records) // 2
        halves = take_rows(records, slice(half)), take_rows(records, slice(half, None))
        return [row for part in halves for row in self._query_or_split(part, all_records)]

    def _query_or_reject(self, records: Records, all_records: Records) -> list[Any]:
        """Query `records`. A model fault counts as a rejection only if another record succeeds."""
        # Splitting a batch loses nothing, but skipping a record is irreversible.
        for _ in range(self._sender.retries + 1 if len(records) == 1 else 1):
            try:
                return self._query(records)
            except ModelFaultError:
                if not self._is_model_available(all_records):
                    raise
        raise RejectedError("The model fails on these records.")

    def _is_model_available(self, all_records: Records) -> bool:
        """Return whether the model answers a previously answered record.

        If there is none yet, single records of `all_records` are tried instead.
        """
        answered_record = self._answered_record
        for record in (
            _sample_single_records(all_records) if answered_record is None else [answered_record]
        ):
            with suppress(RejectedError, TransientError):
                return bool(self._query(record))
        return False

    def _query(self, records: Records) -> list[Any]:
        with self._lock:
            if self._encoder is None and (fallback := self._protocol.get_fallback_encoder(records)):
                return self._negotiate_encoder(self._protocol.encode_request, fallback, records)
        return self._send_batch(self._encoder or self._protocol.encode_request, records)

    def _negotiate_encoder(
        self, primary: RequestEncoder, fallback: RequestEncoder, records: Records
    ) -> list[Any]:
        """Query with the `primary` encoder, and use `fallback` only if single records fail too."""
        try:
            return self._send_batch(primary, records)
        except TooLargeError:
            raise
        except RejectedError:
            for record in _sample_single_records(records):
                with suppress(RejectedError):
                    self._send_batch(primary, record)  # On success this sets `_encoder`.
                    break
        return self._send_batch(self._encoder or fallback, records)

    def _send_batch(self, encoder: RequestEncoder, records: Records) -> list[Any]:
        batch_limit = self._protocol.get_batch_limit(records)
        batch = batch_limit.pad_batch(records)
        body, max_bytes = encoder(batch), self._protocol.get_max_request_bytes()
        can_shrink = len(records) > 1 and not batch_limit.is_fixed
        if can_shrink and max_bytes is not None and len(body.content) > max_bytes:
            raise TooLargeError(f"The request exceeds {max_bytes} bytes.")
        answers = self._protocol.decode_response(self._sender.post(body), len(batch))
        if len(answers) != len(batch):
            raise TransientError(f"{len(answers)} answers to {len(batch)} queries")
        self._encoder, self._answered_record = encoder, take_rows(records, slice(1))
        return answers[: len(records)]


def _sample_single_records(records: Records) -> Iterator[Records]:
    """Yield a new random sample of single records, so a retry does not repeat the same bad ones."""
    for index in random.sample(range(len(records)), min(len(records), SINGLE_RECORD_SAMPLE_SIZE)):
        yield take_rows(records, [index])
