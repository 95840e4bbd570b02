"""Builds fingerprints, and adds a base language model's answers to them.

The adapters and decoders are imported lazily. They load pandas, which many commands never need.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mefa._adapters.interface import SuspectSource
from mefa._client.audits import AuditSettings, LiveAuditRunner
from mefa._client.resources import ResourceCatalog, log_notes
from mefa._common.conventions import get_id_kind
from mefa._resources.base import Ref, get_id, parse_classes
from mefa._resources.dataset import Dataset
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._transport.connection import Connection
from mefa._transport.messages import (
    ColumnName,
    build_message,
    create_request_id,
    parse_column_names,
    parse_enum_choice,
    resolve_label_name,
)
from mefa.errors import InvalidInputError, MefaError, NotFoundError
from mefa.v1 import datasets_pb2
from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.predictions_pb2 import Predictions

if TYPE_CHECKING:
    from mefa._adapters.suspect import SuspectAdapter

_BUILT_IN_EXTERNAL_DATA = ("controls", "noise", "statistics", "autoencoder")

type Method = Literal["calibrated", "paper", "ownership"]
type Task = Literal["classification", "regression", "language"]
type ThresholdRule = Literal["search", "mean"]
type RegisterFunction = Callable[..., Dataset]  # has the signature of `Client.register`


@dataclass(frozen=True, kw_only=True)
class FingerprintOptions:
    """The options of `Client.fingerprint`, which documents them."""

    name: str | None
    label: ColumnName | None
    columns: Sequence[ColumnName] | None
    task: Task | None
    base: SuspectSource | None
    independent: Sequence[ColumnName] | None
    independent_changes: bool
    mask_rare_values: bool
    method: Method | None
    families: Sequence[str] | None
    model: SuspectSource | None
    external: Any
    settings_per_family: int | None
    threshold_rule: ThresholdRule | None

    def has_only_base(self) -> bool:
        """Return whether every option but `base` and `name` has its default, or task="language"."""
        optional_values = (
            self.label,
            self.columns,
            self.independent,
            self.method,
            self.families,
            self.model,
            self.external,
            self.settings_per_family,
            self.threshold_rule,
        )
        return (
            all(value is None for value in optional_values)
            and self.task in (None, "language")
            and self.mask_rare_values
            and not self.independent_changes
        )


class FingerprintBuilder:
    """Implements `Client.fingerprint`."""

    def __init__(
        self,
        connection: Connection,
        catalog: ResourceCatalog,
        audit_runner: LiveAuditRunner,
        progress: bool | None,
    ) -> None:
        self._connection, self._catalog = connection, catalog
        self._audit_runner, self._progress = audit_runner, progress

    def build_fingerprint(
        self, dataset: Ref, options: FingerprintOptions, register: RegisterFunction, *, wait: bool
    ) -> Fingerprint | Job[Fingerprint]:
        """Build a fingerprint of `dataset`, or add `options.base` to it if it is a fingerprint.

        Args:
            dataset: A dataset or a fingerprint.
            options: The caller's options.
            register: Stores `options.external` if it is not yet a dataset. It is the client's own
                method, so that a subclass's override applies.
            wait: False returns the job instead of its result.
        """
        base = None if options.base is None else _load_base_model(options.base, wait=wait)
        if base and get_id_kind(get_id(dataset)) == "fingerprint":
            if not options.has_only_base():
                raise InvalidInputError(
                    "To add a base to a fingerprint, give nothing but `base` and `name`."
                )
            return self._add_base(self._catalog.get_fingerprint(dataset), base, options.name)
        if base and options.task != "language":
            raise InvalidInputError("`base` is a language model, so it needs task='language'.")
        request = self._build_request(self._catalog.get_dataset(dataset), options, register)
        if options.model is not None:
            request.own_predictions.extend(_predict_pool(self._connection, request, options.model))
        job = self._start_job(request)
        if not wait:
            return job
        fingerprint = log_notes(job.result(progress=self._progress))
        return self._add_base_and_replace(fingerprint, base) if base else fingerprint

    def _build_request(
        self, dataset: Dataset, options: FingerprintOptions, register: RegisterFunction
    ) -> pb.GenerateFingerprintRequest:
        label = resolve_label_name(options.label, dataset.all_columns)
        feature_names = _parse_feature_names(options.columns)
        external = self._resolve_external(options.external, label or dataset.label, register)
        is_stored = external is not None and external not in _BUILT_IN_EXTERNAL_DATA
        method = options.method
        if method is None:
            method = "calibrated" if options.model is None else "ownership"
        return build_message(
            pb.GenerateFingerprintRequest,
            request_id=create_request_id(),
            dataset_id=dataset.id,
            name=options.name,
            label=label,
            columns=feature_names,
            task=parse_enum_choice(datasets_pb2.Task, "task", options.task),
            independent=parse_column_names("independent", options.independent),
            independent_changes=options.independent_changes,
            skip_masking=not options.mask_rare_values,
            method=parse_enum_choice(pb.Method, "method", method),
            families=options.families,
            external=parse_enum_choice(
                pb.ExternalData, "external", None if is_stored else external
            ),
            external_dataset_id=get_id(external) if is_stored else None,
            settings_per_family=options.settings_per_family,
            threshold_rule=parse_enum_choice(
                pb.ThresholdRule, "threshold_rule", options.threshold_rule
            ),
        )

    def _resolve_external(
        self, external: Any, label: str | None, register: RegisterFunction
    ) -> Any:
        """Return `external` as None, a built-in kind or a dataset, registering it if necessary."""
        if _looks_like_path(external) and not os.path.exists(os.path.expanduser(external)):
            try:
                return self._catalog.get_dataset(external)
            except NotFoundError as error:
                raise InvalidInputError(
                    f"Cannot read {external}: there is no such file. {error}"
                ) from None
        if not _is_unstored_data(external):
            return external
        external_label = _get_external_label(external, label)
        return register(external, label=external_label, name="external data", new_records=True)

    def _start_job(self, request: pb.GenerateFingerprintRequest) -> Job[Fingerprint]:
        response = self._connection.call(self._connection.fingerprints.GenerateFingerprint, request)
        return Job(self._connection, response.job, self._catalog.get_fingerprint)

    def _add_base(
        self, original: Fingerprint, base: SuspectAdapter, name: str | None = None
    ) -> Fingerprint:
        """Audit `base` with `original`, and return a new fingerprint that holds its answers."""
        if original.task != "language" or original.base:
            raise InvalidInputError(
                "A base needs a fingerprint with task='language' that has none."
            )
        audit = self._audit_runner.run_new_audit(original, base, AuditSettings())
        request = build_message(
            pb.GenerateFingerprintRequest,
            request_id=create_request_id(),
            dataset_id=original.dataset_id,
            base_audit_id=audit.id,
            name=name,
        )
        return self._start_job(request).result(progress=self._progress)

    def _add_base_and_replace(self, original: Fingerprint, base: SuspectAdapter) -> Fingerprint:
        """Return a fingerprint with `base` added, and delete `original`.

        The deletion lets the dataset's name still resolve to a single fingerprint.
        """
        try:
            fingerprint = self._add_base(original, base)
        except MefaError as error:
            error.args = (
                f"{error} The fingerprint without a base is kept: give {original.id} in place of "
                "the dataset to try another.",
            )
            raise
        self._catalog.delete_resource(original)
        return fingerprint


def _load_base_model(base: SuspectSource, *, wait: bool) -> SuspectAdapter:
    """Load the base language model `base` as a suspect. Raise unless `wait` is true.

    This runs before the reference models are tuned, so that an invalid `base` fails early.
    """
    from mefa._adapters.suspect import build_language_suspect

    if not wait:
        raise InvalidInputError(
            "`base` is queried from this process, so it needs wait=True. Or add it later, with "
            "client.fingerprint(fingerprint, base=...)."
        )
    return build_language_suspect(base)


def _parse_feature_names(columns: Sequence[ColumnName] | None) -> list[str]:
    names = parse_column_names("columns", columns)
    if columns is not None and not names:  # on the wire, that would select all columns
        raise InvalidInputError("`columns` is empty. Name at least one, or omit it to use all.")
    return names


def _looks_like_path(external: Any) -> bool:
    """Return whether `external` resembles a path, as does a dataset named after its file."""
    return isinstance(external, str) and ("." in external or "/" in external)


def _is_unstored_data(external: Any) -> bool:
    if isinstance(external, str):
        return _looks_like_path(external)
    return external is not None and not isinstance(external, Dataset)


def _get_external_label(external: Any, label: str | None) -> str | int | None:
    if label is None:  # raised before the external data is stored
        raise InvalidInputError("The dataset has no label. Name the label column with `label`.")
    if isinstance(external, tuple):
        return None
    return int(label) if label.isdecimal() else label


def _predict_pool(
    connection: Connection, generate_request: pb.GenerateFingerprintRequest, model: SuspectSource
) -> list[Predictions]:
    """Download the pool that `generate_request` selects, and return `model`'s predictions on it."""
    from mefa._adapters.suspect import build_suspect
    from mefa._io.decoding import decode_records

    request = pb.DownloadPoolRequest(
        dataset_id=generate_request.dataset_id,
        arrow=True,
        label=generate_request.label,
        columns=generate_request.columns,
        task=generate_request.task,
        independent_changes=generate_request.independent_changes,
        skip_masking=generate_request.skip_masking,
    )
    pages = connection.collect_stream(connection.fingerprints.DownloadPool, request)
    schema = pages[0].schema
    suspect = build_suspect(model, parse_classes(schema))
    return [
        part
        for page in pages
        for batch in suspect.answer_queries(
            page.queries.ids, decode_records(page.queries.arrow, schema)
        )
        for part in batch
    ]
