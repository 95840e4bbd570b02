"""Uploads datasets, and erases records from them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mefa._client.resources import ResourceCatalog, log_notes, log_warnings
from mefa._io.files import Payload
from mefa._io.uploads import Data
from mefa._resources.base import Ref, get_id
from mefa._resources.dataset import Dataset
from mefa._resources.job import Job
from mefa._transport.connection import Connection
from mefa._transport.messages import (
    ColumnName,
    ReadOptions,
    build_message,
    create_request_id,
    parse_column_name,
    prepare_upload,
)
from mefa.errors import InvalidInputError
from mefa.v1 import fingerprints_pb2 as pb


@dataclass(frozen=True)
class VersionOptions:
    """The options of `Client.seal` that relate an upload to the records already stored."""

    name: str
    key: ColumnName | None
    group: ColumnName | None
    new_records: bool

    def to_header_fields(self) -> dict[str, Any]:
        """Return the options as fields of a `SealHeader` or a `RegisterHeader`."""
        return {
            "name": self.name,
            "key": parse_column_name("key", self.key),
            "group": parse_column_name("group", self.group),
            "new_records": self.new_records,
        }


class DatasetWriter:
    """Implements `Client.seal`, `Client.register` and `Client.erase`."""

    def __init__(
        self, connection: Connection, catalog: ResourceCatalog, progress: bool | None
    ) -> None:
        self._connection, self._catalog, self._progress = connection, catalog, progress

    def seal_dataset(
        self,
        data: Data,
        withhold: float | None,
        read_options: ReadOptions,
        version_options: VersionOptions,
        *,
        targeted: bool | None,
    ) -> Dataset:
        """Upload `data`, from which the server withholds a fraction or a count of controls."""
        if withhold is not None and not (isinstance(withhold, Real) and withhold > 0):
            raise InvalidInputError(
                "`withhold` must be a fraction such as 0.2, or a number of records, got "
                f"{withhold!r}."
            )
        source, payload = prepare_upload(data, read_options)
        request_header = build_message(
            pb.SealHeader,
            request_id=create_request_id(),
            source=source,
            size=payload.size,
            targeted=targeted,
            **version_options.to_header_fields(),
            **{"fraction" if isinstance(withhold, float) else "count": withhold},
        )

        def generate_requests() -> Iterator[pb.SealDatasetRequest]:
            yield pb.SealDatasetRequest(header=request_header)
            yield from (pb.SealDatasetRequest(chunk=chunk) for chunk in payload.iter_chunks())

        response = self._connection.upload(
            self._connection.fingerprints.SealDataset, generate_requests
        )
        if response.HasField("job"):
            job = Job(self._connection, response.job, self._catalog.get_dataset)
            return log_notes(job.result(progress=self._progress))
        return log_notes(Dataset(self._connection, response.dataset))

    def register_dataset(
        self,
        members: Data,
        controls: Data | None,
        read_options: ReadOptions,
        version_options: VersionOptions,
        *,
        random_split: bool,
    ) -> Dataset:
        """Upload `members` and any `controls`, and wait for the job that checks them."""
        source, members_payload = prepare_upload(members, read_options)
        controls_source, controls_payload = None, Payload.from_bytes(b"")
        if controls is not None:
            controls_source, controls_payload = prepare_upload(controls, read_options)
        request_header = build_message(
            pb.RegisterHeader,
            request_id=create_request_id(),
            members=source,
            controls=controls_source,
            random_split=random_split,
            size=members_payload.size + controls_payload.size,
            **version_options.to_header_fields(),
        )

        def generate_requests() -> Iterator[pb.RegisterDatasetRequest]:
            yield pb.RegisterDatasetRequest(header=request_header)
            yield from (
                pb.RegisterDatasetRequest(members_chunk=chunk)
                for chunk in members_payload.iter_chunks()
            )
            yield from (
                pb.RegisterDatasetRequest(controls_chunk=chunk)
                for chunk in controls_payload.iter_chunks()
            )

        job = self._connection.upload(
            self._connection.fingerprints.RegisterDataset, generate_requests
        ).job
        return log_notes(
            Job(self._connection, job, self._catalog.get_dataset).result(progress=self._progress)
        )

    def erase_records(self, dataset: Ref, keys: Iterable[Any], *, dry_run: bool) -> list[str]:
        """Erase the records with `keys`, unless `dry_run` is set, and return the server's notes."""
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            raise InvalidInputError(f"`keys` must be a list, as in keys=[{keys!r}].")
        request = build_message(
            pb.EraseRecordsRequest,
            dataset_id=get_id(dataset),
            keys=[str(key) for key in keys],
            dry_run=dry_run,
        )
        reply = self._connection.call(
            self._connection.fingerprints.EraseRecords, request, is_long=True
        )
        if not dry_run:
            log_warnings(reply.notes)
        return list(reply.notes)
