"""Creates, resumes and runs audits, with a suspect that the client calls or through files.

The adapters and decoders are imported lazily. They load pandas, which many commands never need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mefa._adapters.interface import SuspectSource
from mefa._adapters.options import (
    ClassMap,
    Scale,
    are_different_endpoints,
    reject_class_options,
)
from mefa._client.resources import ResourceCatalog
from mefa._io.destinations import check_queries_destination
from mefa._io.files import FilePath
from mefa._resources.audit import AuditResult
from mefa._resources.base import Ref, create_progress_bar
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.lists import ResourceList
from mefa._resources.protected_files import check_output_paths
from mefa._transport.audit_stream import AuditStream, get_answers_per_message
from mefa._transport.connection import Connection
from mefa._transport.messages import build_message, create_request_id
from mefa.errors import InvalidInputError, MefaError
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import NoAnswer, Predictions

if TYPE_CHECKING:
    from mefa._adapters.suspect import SuspectAdapter

_TEXTS_PER_MESSAGE = 100  # each may have thousands of tokens
_OFFLINE = "offline"  # the default name, and the key that marks such an audit under any name


@dataclass(frozen=True)
class AuditSettings:
    """The audit options that the server stores. None means that an option was not given."""

    alpha: float | None = None
    max_queries: int | None = None
    name: str | None = None
    probes: bool | None = None
    stop_early: bool | None = None
    allow_power_loss: bool = False

    def to_fields(self) -> dict[str, Any]:
        """Return the settings under the names of their fields in the API."""
        return {
            "suspect": self.name,
            "alpha": self.alpha,
            "max_queries": self.max_queries,
            "keep_going": self.stop_early is not None and not self.stop_early,
            "skip_probes": self.probes is not None and not self.probes,
            "allow_power_loss": self.allow_power_loss,
        }


@dataclass(frozen=True)
class SuspectSpec:
    """A caller's suspect, with the options for querying it and parsing its answers."""

    source: SuspectSource
    classes: ClassMap | None
    scale: Scale
    batch_size: int | None

    def build_adapter(self, target: Fingerprint) -> SuspectAdapter:
        """Return the adapter that queries the suspect for the task of `target`."""
        from mefa._adapters.suspect import build_language_suspect

        if target.task != "language":
            return self.build_predictor_adapter(target.classes)
        reject_class_options(self.classes, self.scale)
        return build_language_suspect(self.source, self.batch_size)

    def build_predictor_adapter(self, dataset_classes: Sequence[object]) -> SuspectAdapter:
        """Return the adapter of a classifier or, if `dataset_classes` is empty, a regressor."""
        from mefa._adapters.suspect import build_suspect

        return build_suspect(
            self.source,
            dataset_classes,
            class_map=self.classes,
            scale=self.scale,
            batch_size=self.batch_size,
        )


class AuditOpener:
    """Creates and resumes audits, for both the live and the offline runner."""

    def __init__(self, connection: Connection, catalog: ResourceCatalog) -> None:
        self._connection, self._catalog = connection, catalog

    def resolve_fingerprint(self, fingerprint: Ref) -> Fingerprint:
        """Fetch `fingerprint`, unless it is already a view. A fingerprint is immutable."""
        if isinstance(fingerprint, Fingerprint):
            return fingerprint
        return self._catalog.get_fingerprint(fingerprint)

    def create_audit(
        self, target: Fingerprint, request: pb.CreateAuditRequest, settings: AuditSettings
    ) -> pb.Audit:
        """Create an audit. `request` identifies the suspect, and `settings` are merged into it."""
        settings_request = build_message(
            pb.CreateAuditRequest,
            request_id=create_request_id(),
            fingerprint_id=target.id,
            **settings.to_fields(),
        )
        request.MergeFrom(settings_request)
        return self._connection.call(self._connection.audits.CreateAudit, request).audit

    def get_resumable_audit(
        self, target: Fingerprint, reference: Ref, settings: AuditSettings, *, trace: bool | None
    ) -> pb.Audit:
        """Return the audit `reference` unchanged, after checking that it can be resumed.

        `trace` is whether it must be a trace, or None to accept either kind.

        Raises:
            InvalidInputError: The audit's kind, fingerprint or immutable settings differ.
        """
        audit = self._catalog.get_audit(reference).message
        if trace is not None and trace != bool(audit.recipients):
            kind, method = ("a trace", "trace") if audit.recipients else ("not a trace", "audit")
            raise InvalidInputError(
                f"Audit {audit.id} is {kind}. Resume it with `{method}`, or start a new one."
            )
        immutable_settings = {
            "fingerprint": (target.id, audit.fingerprint_id),
            "alpha": (settings.alpha, audit.alpha),
            "name": (settings.name, audit.suspect),
            "probes": (settings.probes, not audit.skip_probes),
            "stop_early": (settings.stop_early, not audit.keep_going),
        }
        for name, (requested, stored) in immutable_settings.items():
            if requested not in (None, stored):
                raise InvalidInputError(
                    f"Audit {audit.id} has {name}={stored!r}, which cannot change. Resume it with "
                    "that value, or start a new audit."
                )
        return audit

    def raise_budget(self, audit: pb.Audit, settings: AuditSettings) -> pb.Audit:
        """Return `audit`, with its budget raised to `settings.max_queries` if that differs."""
        if settings.max_queries in (None, audit.max_queries):
            return audit
        request = build_message(
            pb.RaiseBudgetRequest,
            id=audit.id,
            max_queries=settings.max_queries,
            allow_power_loss=settings.allow_power_loss,
        )
        return self._connection.call(self._connection.audits.RaiseBudget, request).audit


class LiveAuditRunner:
    """Implements `Client.audit`, `Client.trace` and `Client.audit_many`."""

    def __init__(self, connection: Connection, opener: AuditOpener, progress: bool | None) -> None:
        self._connection, self._opener, self._progress = connection, opener, progress

    def audit_suspect(
        self,
        fingerprint: Ref,
        spec: SuspectSpec,
        settings: AuditSettings,
        resume: Ref | None = None,
        *,
        trace: bool = False,
    ) -> AuditResult:
        """Create an audit or a trace, or resume the audit `resume`, and run it to completion."""
        target = self._opener.resolve_fingerprint(fingerprint)
        suspect = spec.build_adapter(target)
        if resume is None:
            return self.run_new_audit(target, suspect, settings, trace=trace)
        audit = self._opener.get_resumable_audit(target, resume, settings, trace=trace)
        self._confirm_suspect(audit, target, suspect, settings.name)
        audit = self._opener.raise_budget(audit, settings)
        return self._relay_queries(audit.id, target, suspect)

    def run_new_audit(
        self,
        target: Fingerprint,
        suspect: SuspectAdapter,
        settings: AuditSettings,
        *,
        trace: bool = False,
        group: pb.AuditGroup | None = None,
    ) -> AuditResult:
        """Create an audit of a suspect that already has an adapter, and run it to completion."""
        request = pb.CreateAuditRequest(
            suspect=suspect.name,
            suspect_key=suspect.compute_key(target.id),
            trace=trace,
            group=group,
        )
        audit = self._opener.create_audit(target, request, settings)
        return self._relay_queries(audit.id, target, suspect)

    def audit_suspects(
        self, fingerprint: Ref, specs: Sequence[SuspectSpec], settings: AuditSettings
    ) -> list[AuditResult | MefaError]:
        """Audit each of `specs` with an equal share of `settings.alpha`, collecting errors."""
        results: list[AuditResult | MefaError] = ResourceList()
        group = pb.AuditGroup(key=create_request_id(), size=len(specs))
        for spec in specs:
            try:
                fingerprint = self._opener.resolve_fingerprint(fingerprint)  # resolves a name once
                suspect = spec.build_adapter(fingerprint)
                results.append(self.run_new_audit(fingerprint, suspect, settings, group=group))
            except MefaError as error:
                results.append(error)
        return results

    def _relay_queries(
        self, audit_id: str, target: Fingerprint, suspect: SuspectAdapter
    ) -> AuditResult:
        """Relay the audit's queries to `suspect`, and its answers to the server, until it ends."""
        from mefa._io.decoding import decode_records

        schema = target.message.schema
        batch_size = get_answers_per_message(len(schema.classes))
        with AuditStream(self._connection, audit_id) as stream:
            response = stream.send([], batch_size)
            audit = response.audit
            with create_progress_bar(
                self._progress, "auditing", audit.answered + audit.unanswered
            ) as bar:
                while ids := response.queries.ids:
                    remaining_count = len(ids)
                    for predictions in suspect.answer_queries(
                        ids, decode_records(response.queries.arrow, schema)
                    ):
                        remaining_count -= sum(len(part.query_ids) for part in predictions)
                        response = stream.send(predictions, 0 if remaining_count else batch_size)
                        bar.update(response.audit.answered - bar.n)
        return AuditResult(self._connection, response.audit)

    def _confirm_suspect(
        self, audit: pb.Audit, target: Fingerprint, suspect: SuspectAdapter, name: str | None
    ) -> None:
        """Verify that `suspect` is the one whose answers `audit` holds, before it is resumed.

        The server may return queries for `suspect` to answer again. `name` is the caller's `name=`
        argument, which confirms the suspect of an audit that has no answers.

        Raises:
            InvalidInputError: The suspect's URL differs, or its name does and nothing confirms it.
            RefusedError: Its answers show that it is another suspect.
        """
        from mefa._io.decoding import decode_records

        connection = self._connection
        key = suspect.compute_key(target.id)
        if key != audit.suspect_key:
            _check_suspect_name(audit, suspect, name)
        request = pb.ConfirmSuspectRequest(audit_id=audit.id, suspect_key=key, arrow=True)
        try:
            queries = connection.call(connection.audits.ConfirmSuspect, request).queries
            if queries.ids:
                records = decode_records(queries.arrow, target.message.schema)
                for predictions in suspect.answer_queries(queries.ids, records):
                    request.predictions.extend(predictions)
                connection.call(connection.audits.ConfirmSuspect, request)
        except MefaError as error:
            error.audit_id = audit.id
            raise


def _check_suspect_name(audit: pb.Audit, suspect: SuspectAdapter, name: str | None) -> None:
    if are_different_endpoints(audit.suspect, suspect.name):
        raise InvalidInputError(
            f"Audit {audit.id} is of {audit.suspect}, not {suspect.name}. Start a new audit."
        )
    has_same_name = suspect.name.rstrip("/") == audit.suspect.rstrip("/")
    if not (audit.answered or has_same_name or name == audit.suspect):
        raise InvalidInputError(
            f"Audit {audit.id} is of {audit.suspect!r}, and has no answers by which to tell "
            f"whether {suspect.name!r} is that suspect. If it is, resume with "
            f"name={audit.suspect!r}. Otherwise start a new audit."
        )


class OfflineAuditRunner:
    """Implements `Client.write_queries` and `Client.read_answers`."""

    def __init__(
        self, connection: Connection, catalog: ResourceCatalog, opener: AuditOpener
    ) -> None:
        self._connection, self._catalog, self._opener = connection, catalog, opener

    def write_queries(
        self,
        fingerprint: Ref,
        path: FilePath,
        settings: AuditSettings,
        resume: Ref | None,
        *,
        trace: bool,
    ) -> AuditResult:
        """Create an audit, or resume the audit `resume`, and write its open queries to `path`."""
        from mefa._io.decoding import save_queries

        target = self._opener.resolve_fingerprint(fingerprint)
        check_queries_destination(path, target.message.schema)
        check_output_paths(self._connection, path)
        if resume is None:
            request = pb.CreateAuditRequest(suspect=_OFFLINE, suspect_key=_OFFLINE, trace=trace)
            audit = self._opener.create_audit(target, request, settings)
        else:
            audit = self._opener.get_resumable_audit(target, resume, settings, trace=trace or None)
            if (audit.suspect_key or audit.suspect) != _OFFLINE and settings.name != audit.suspect:
                raise InvalidInputError(
                    f"Audit {audit.id} is of {audit.suspect!r}, and is not known to be offline. If "
                    f"that suspect will answer the file, resume with name={audit.suspect!r}. "
                    "Otherwise start a new audit."
                )
            audit = self._opener.raise_budget(audit, settings)
        list_request = pb.ListQueriesRequest(audit_id=audit.id, arrow=True)
        pages = self._connection.iter_pages(self._connection.audits.ListQueries, list_request)
        save_queries(path, (page.queries for page in pages), target.message.schema)
        return AuditResult(self._connection, audit)

    def submit_answers(
        self,
        audit: Ref,
        path: FilePath,
        classes: ClassMap | None,
        scale: Scale,
        decimal: str | None,
    ) -> AuditResult:
        """Parse the answers in `path`, send them to `audit`, and return its new state."""
        stored_audit = self._catalog.get_audit(audit)
        target = self._catalog.get_fingerprint(stored_audit.message.fingerprint_id)
        if target.task == "language":
            messages = _read_language_model_answers(path, classes, scale)
        else:
            messages = _read_predictor_answers(path, target, classes, scale, decimal or "")
        with AuditStream(self._connection, stored_audit.id) as stream:
            for predictions in messages:
                response = stream.send(predictions)
        return AuditResult(self._connection, response.audit)


def _read_predictor_answers(
    path: FilePath, target: Fingerprint, classes: ClassMap | None, scale: Scale, decimal: str
) -> list[list[Predictions]]:
    """Read the answers of a classifier or regressor, as one list of predictions per message."""
    from mefa._adapters.answers import AnswerReader
    from mefa._adapters.answers_file import read_answers_file
    from mefa._adapters.class_map import SuspectClasses

    reader = AnswerReader(SuspectClasses(target.classes, classes), scale)
    answers, refused_ids = read_answers_file(path, target.classes, target.columns, decimal)
    size = get_answers_per_message(len(target.classes))
    batches = [answers.iloc[start : start + size] for start in range(0, len(answers), size)]
    messages = [reader.read(batch.index.tolist(), batch) for batch in batches]
    return [*messages, [Predictions(query_ids=refused_ids, no_answer=NoAnswer())]]


def _read_language_model_answers(
    path: FilePath, classes: ClassMap | None, scale: Scale
) -> list[list[Predictions]]:
    """Read the answers of a language model, as one list of predictions per message."""
    from mefa._adapters.answers_file import read_language_answers
    from mefa._adapters.language_messages import LanguageReader

    reject_class_options(classes, scale)
    answers = read_language_answers(path)
    starts = range(0, len(answers), _TEXTS_PER_MESSAGE)
    batches = (zip(*answers[start : start + _TEXTS_PER_MESSAGE], strict=True) for start in starts)
    return [LanguageReader().read(*batch) for batch in batches]
