"""Defines a stored dataset version, its release and its deliveries."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from mefa._io.destinations import (
    DIRECTORY_FORMATS,
    FORMAT_NAMES,
    list_release_formats,
    save_directory,
    select_release_format,
    unpack_archive,
)
from mefa._io.files import FilePath, log_file_notes, save_chunks
from mefa._resources.base import SchemaResource, Summary, SummaryField, format_features, format_list
from mefa._resources.lists import PagedList, list_collection
from mefa._resources.protected_files import check_output_paths, check_release_path
from mefa._transport.messages import build_message
from mefa.errors import InvalidInputError
from mefa.v1 import datasets_pb2, fingerprints_pb2

_FORMAT_NAMES = FORMAT_NAMES | dict.fromkeys(DIRECTORY_FORMATS, "folder")


@dataclass(frozen=True)
class Delivery:
    """A release that was downloaded, by `Dataset.release` or `Dataset.save_release`.

    Attributes:
        recipient: The name in its first spelling, or None for the untraceable plain release.
        time: When the file was created, in UTC.
        sha256: The file's hexadecimal digest, as `sha256sum` prints it. For a directory, the digest
            of the output of `sha256sum` for its files, sorted by path.
        format: "csv", "csv.gz", "tsv", "tsv.gz", "parquet", "jsonl", "xlsx", "npz" or "folder".
        records: The number of records in the release.
    """

    recipient: str | None
    time: datetime
    sha256: str
    format: str
    records: int


def _parse_delivery(message: datasets_pb2.Delivery) -> Delivery:
    return Delivery(
        recipient=message.recipient or None,
        time=datetime.fromisoformat(message.create_time),
        sha256=message.sha256,
        format=_FORMAT_NAMES[message.format],
        records=message.records,
    )


class Dataset(SchemaResource[datasets_pb2.Dataset]):
    """One version of an owner's records, stored by `Client.seal` or `Client.register`.

    It is a snapshot: `Client.get_dataset` gives a new one. `message` has every field.
    """

    _repr_fields = ("id", "name", "version", "members", "controls", "basis", "notes")

    @property
    def name(self) -> str:
        """The owner's name for it, which may be empty."""
        return self.message.name

    @property
    def version(self) -> int:
        """The version number, starting at 1. Changed data creates the next version."""
        return self.message.version

    @property
    def key(self) -> str | None:
        """The column that follows a record through corrections, if there is one."""
        return self.message.key or None

    @property
    def group(self) -> str | None:
        """The column whose records are withheld and omitted together, if there is one."""
        return self.message.group or None

    @property
    def all_columns(self) -> list[str]:
        """Every column, in the owner's order. A fingerprint can use any of them."""
        return [column.name for column in self.message.columns]

    @property
    def kept(self) -> int:
        """The number of its records that the tenant had already stored. They keep their roles."""
        return self.message.changes.kept

    @property
    def added(self) -> int:
        """The number of its records that were new."""
        return self.message.changes.added

    @property
    def gone(self) -> int:
        """The number of records of the previous version that it lacks."""
        return self.message.changes.gone

    @property
    def recipients(self) -> list[str]:
        """The names of the recipients of a traceable copy of any version."""
        return list(self.message.recipients)

    @property
    def members(self) -> int:
        """The number of records that were, or may be, shared."""
        return self.message.members

    @property
    def controls(self) -> int:
        """The number of records that were never shared."""
        return self.message.controls

    @property
    def disclosed_records(self) -> int:
        """The number of distinct records that audits have sent as queries."""
        return self.message.disclosed_records

    @property
    def commitment(self) -> str:
        """A hash that fixes the controls without revealing them. Publish or timestamp it."""
        return self.message.commitment

    @property
    def deliveries(self) -> PagedList[Delivery]:
        """The downloaded releases of this version, oldest first. Each access calls the server."""
        return list_collection(self._connection, "deliveries", _parse_delivery, self.id)

    def release(self, *, recipient: str | None = None) -> Any:
        """Download the records that may be shared: everything but the controls.

        It is recorded among the `deliveries`.

        Args:
            recipient: A name, for a copy that can be traced. It also lacks about 4% of the
                members (1.5% if targeted), chosen secretly. The same name gets the same copy.

        Returns:
            A DataFrame, or `(x, y)` if arrays or a directory of photos were given. Photos of
            several sizes are a list of arrays, and those of a table of paths are their files'
            bytes.

        Raises:
            InvalidInputError: The recipient's name is blank.
            LimitError: The dataset has too many recipients.
        """
        from mefa._io.decoding import decode_release

        request = self._build_release_request(datasets_pb2.FILE_FORMAT_UNSPECIFIED, recipient)
        responses = self._connection.collect_stream(
            self._connection.fingerprints.DownloadRelease, request
        )
        contents = b"".join(_extract_chunks(iter(responses)))
        return decode_release(contents, self.message.schema)

    def save_release(self, path: FilePath, *, recipient: str | None = None) -> Path:
        """Write the records that may be shared to a file, and add it to the `deliveries`.

        A warning is logged if the file contains text that a spreadsheet would evaluate as a
        formula, or if `recipient` is similar to the name of an existing recipient.

        Args:
            path: A .csv, .tsv, .csv.gz, .tsv.gz, .parquet, .pq, .jsonl, .ndjson or .xlsx file or,
                for arrays, an .npz file. CSV and TSV spell values as the sealed file did. For
                photos or documents, a new or empty directory, which gets the files under their
                paths.
            recipient: A name, for a copy that can be traced. It also lacks about 4% of the
                members (1.5% if targeted), chosen secretly. The same name gets the same copy.

        Returns:
            The path of the file, which only this user can read.

        Raises:
            InvalidInputError: The file has another suffix or cannot be written; it exists, and is
                not this recipient's copy of this dataset; its format cannot hold the records; the
                directory holds other files; or the recipient's name is blank.
            LimitError: The dataset has too many recipients.
        """
        request = self._build_release_request(self._select_format(path), recipient)
        may_replace = check_release_path(self._connection, path, self.message, recipient)
        return self._download_to_path(
            path, self._connection.fingerprints.DownloadRelease, request, may_replace=may_replace
        )

    def export(self, path: FilePath, *, disclose_controls: bool = False) -> Path:
        """Write the whole table to a file, controls included. It is not a delivery.

        Args:
            path: A file or a directory, of any kind that `save_release` takes.
            disclose_controls: Must be True, to confirm that the file is for the owner alone. No
                model that is trained on it can be convicted.

        Returns:
            The path of the file, which only this user can read.

        Raises:
            RefusedError: The disclosure is unconfirmed.
            InvalidInputError: The file has another suffix, cannot be written or exists with
                other contents, or its format cannot hold the records.
        """
        request = build_message(
            fingerprints_pb2.ExportDatasetRequest,
            dataset_id=self.id,
            format=self._select_format(path),
            disclose_controls=disclose_controls,
        )
        check_output_paths(self._connection, path)
        return self._download_to_path(
            path, self._connection.fingerprints.ExportDataset, request, may_replace=False
        )

    def _summarize(self) -> Summary:
        message = self.message
        label_text = f"{self.label}: {format_list(self.classes) or 'a quantity'}"
        optional_fields: list[SummaryField] = [
            ("design", "targeted" if message.targeted else None),
            ("key", self.key),
            ("group", self.group),
            ("other names", format_list(message.other_names)),
            ("recipients", format_list(self.recipients)),
            ("exported", format_list(message.exported_audits)),
        ]
        return Summary(
            [
                ("name", self.name),
                ("version", self.version),
                ("records", f"{self.members:,} members, {self.controls:,} controls"),
                ("changes", f"{self.kept:,} kept, {self.added:,} added, {self.gone:,} gone"),
                ("basis", self.basis.name),
            ],
            [
                ("label", label_text if self.label else "none"),
                ("features", format_features(message.schema)),
                ("disclosed", f"{self.disclosed_records:,} records, in {message.audits} audits"),
                ("commitment", self.commitment),
                *((name, value) for name, value in optional_fields if value),
            ],
        )

    def _build_release_request(
        self, file_format: datasets_pb2.FileFormat.ValueType, recipient: str | None
    ) -> fingerprints_pb2.DownloadReleaseRequest:
        if recipient == "":  # on the wire, that would request an untraceable copy
            raise InvalidInputError("A recipient's name cannot be blank.")
        return build_message(
            fingerprints_pb2.DownloadReleaseRequest,
            dataset_id=self.id,
            format=file_format,
            recipient=recipient,
        )

    def _select_format(self, path: FilePath) -> datasets_pb2.FileFormat.ValueType:
        allowed = list_release_formats(
            is_array=self.is_array,
            has_photos=self.message.has_photos,
            has_documents=self.message.has_documents,
        )
        return select_release_format(path, allowed)

    def _download_to_path(
        self, path: FilePath, method: Any, request: Any, *, may_replace: bool
    ) -> Path:
        def write_responses(responses: Iterator[Any]) -> Path:
            if request.format in DIRECTORY_FORMATS:
                return save_directory(path, unpack_archive(_extract_chunks(responses)))
            return save_chunks(path, _extract_chunks(responses), may_replace=may_replace)

        return self._connection.consume_stream(method, request, write_responses)


def _extract_chunks(responses: Iterator[Any]) -> Iterator[bytes]:
    """Yield the chunk of each response, and log its notes."""
    for response in responses:
        log_file_notes(response.notes)
        yield response.chunk
