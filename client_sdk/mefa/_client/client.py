"""Defines `Client`, the single interface to a local store or a remote server.

`Client` is a facade. It declares and documents every public signature, groups the arguments into
option objects, and delegates to one component for each feature. No component refers back to it.
"""

import difflib
import functools
import inspect
import logging
import os
import weakref
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, overload

from mefa._adapters.interface import SuspectSource, TrainedModel
from mefa._adapters.options import ClassMap, Scale, TrainFunction
from mefa._client.audits import (
    AuditOpener,
    AuditSettings,
    LiveAuditRunner,
    OfflineAuditRunner,
    SuspectSpec,
)
from mefa._client.datasets import DatasetWriter, VersionOptions
from mefa._client.evaluations import PrivacyEvaluator
from mefa._client.file_traces import trace_file
from mefa._client.fingerprints import (
    FingerprintBuilder,
    FingerprintOptions,
    Method,
    Task,
    ThresholdRule,
)
from mefa._client.monitors import MonitorRunner, build_monitor_settings
from mefa._client.resources import ResourceCatalog
from mefa._common.conventions import is_store
from mefa._io.files import FilePath, expand_path
from mefa._io.uploads import Data, Label
from mefa._resources.audit import AuditResult
from mefa._resources.base import Ref, Resource
from mefa._resources.dataset import Dataset
from mefa._resources.evaluation import Evaluation
from mefa._resources.file_trace import FileTrace
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._resources.lists import PagedList
from mefa._resources.monitor import Monitor
from mefa._transport.connection import Connection, open_channel
from mefa._transport.local_server import LocalServer
from mefa._transport.messages import (
    ColumnName,
    ReadOptions,
    build_message,
    parse_column_name,
    parse_enum_choice,
)
from mefa.errors import InvalidInputError, MefaError
from mefa.v1 import datasets_pb2, evaluation_pb2
from mefa.v1.authentication_pb2 import GetPublicKeyRequest

_log = logging.getLogger("mefa")
_MAX_TIMEOUT_SECONDS = 7 * 86_400
_LOCAL_RECONNECT_TIMEOUT_SECONDS = 2  # nothing restarts a local server
_DEFAULT_ALPHA = 0.001  # the server's default


def _validate_keywords[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Decorate `method` to raise `InvalidInputError`, with a suggestion, for an unknown keyword."""
    signature = inspect.signature(method, annotation_format=Format.FORWARDREF)
    parameter_names = [name for name in signature.parameters if name != "self"]

    @functools.wraps(method)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name not in parameter_names:
                completions = [
                    candidate for candidate in parameter_names if candidate.startswith(name)
                ]
                close_matches = completions or difflib.get_close_matches(name, parameter_names)
                suggestion = f" Did you mean `{close_matches[0]}`?" if close_matches else ""
                raise InvalidInputError(f"There is no option `{name}`.{suggestion}")
        return method(*args, **keywords)

    return wrapper


class Client:
    """A connection to a MeFA server. Use it in a `with` block, or call `close`.

    Wherever an id is accepted, so is a prefix of four or more digits. A dataset's name stands for
    its latest version, a dataset for its only fingerprint, and a suspect's name for its only audit.
    Fingerprints and monitors have names too. One that matches several is an `InvalidInputError`
    that lists them.

    Every error is a `MefaError`. Besides those that it lists, any call to the server can raise
    `AccessError`, `LimitError` or `UnavailableError`.

    Example:
        with mefa.Client.local("mefa-store") as client:
            dataset = client.seal("customers.csv", label="churn")
            dataset.save_release("shared.csv")
            fingerprint = client.fingerprint(dataset)
            print(client.audit(fingerprint, model.predict_proba).verdict)
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | None = None,
        ca: FilePath | None = None,
        identity: tuple[FilePath, FilePath] | None = None,
        timeout: float = 60.0,
        reconnect_timeout: float = 60.0,
        progress: bool | None = None,
    ) -> None:
        """Prepare a connection. The server is not contacted until the first call.

        Args:
            address: HOST:PORT, or unix:PATH.
            token: By default, the environment variable MEFA_TOKEN.
            tls: By default, on with `ca` or `identity`, and for any non-local address.
            ca: The certificate that signed the server's, if the system does not trust it.
            identity: This client's certificate and key, for mutual TLS.
            timeout: Seconds to wait for a reply. Uploads, downloads, deletions, erasures and jobs
                get at least an hour.
            reconnect_timeout: Seconds to keep reconnecting to a server that has become unavailable.
            progress: Whether to show progress bars. By default, in a terminal or a notebook.

        Raises:
            InvalidInputError: A certificate or the key cannot be read, or `timeout` is not above 0.
            AccessError: `token` contains characters other than printable ASCII.
        """
        if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise InvalidInputError(
                f"`timeout` must be in (0, {_MAX_TIMEOUT_SECONDS:,}] seconds, got {timeout}."
            )
        token = os.environ.get("MEFA_TOKEN", "") if token is None else token
        channel = open_channel(address, tls, ca, identity)
        connection = Connection(channel, address, token.strip(), reconnect_timeout, timeout)
        catalog = ResourceCatalog(connection)
        opener = AuditOpener(connection, catalog)
        self._connection, self._catalog, self._progress = connection, catalog, progress
        self._dataset_writer = DatasetWriter(connection, catalog, progress)
        self._live_audits = LiveAuditRunner(connection, opener, progress)
        self._monitor_runner = MonitorRunner(connection, catalog, opener, progress)
        self._offline_audits = OfflineAuditRunner(connection, catalog, opener)
        self._fingerprint_builder = FingerprintBuilder(
            connection, catalog, self._live_audits, progress
        )
        self._evaluator = PrivacyEvaluator(connection, catalog, progress)

    @classmethod
    def local(cls, store: FilePath, *, progress: bool | None = None) -> Self:
        """Start a private server, which stops when its client is closed or this process ends.

        Args:
            store: The directory that holds everything. It is created if necessary, which is logged
                as a warning, since a mistyped path would otherwise look like lost data.
            progress: Whether to show progress bars. By default, in a terminal or a notebook.

        Returns:
            A client of that server.

        Raises:
            UnavailableError: The extra `mefa[server]` is not installed.
            RefusedError: The server did not start, as when the directory holds other files.
        """
        directory = expand_path(store).absolute()
        is_new = not is_store(directory)
        server = LocalServer(directory)
        server.wait_until_ready()
        if is_new:
            _log.warning("Created a store in %s", directory)
        client = cls(
            server.address,
            token=server.token,
            reconnect_timeout=_LOCAL_RECONNECT_TIMEOUT_SECONDS,
            progress=progress,
        )
        client._catalog.local_server = server
        weakref.finalize(server, client._connection.close)  # runs first, or gRPC logs an error
        return client

    @_validate_keywords
    def seal(
        self,
        data: Data,
        *,
        label: Label = None,
        withhold: float | None = None,
        targeted: bool | None = None,
        exclude: Sequence[str] = (),
        name: str = "",
        key: ColumnName | None = None,
        group: ColumnName | None = None,
        new_records: bool = False,
        photos: str | None = None,
        header: bool | None = None,
        names: Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Dataset:
        """Store `data` and withhold controls from it. Share only its `release()` from now on.

        Records that this tenant already holds keep their roles, under any name and in any order
        or format. The same data again is the same dataset, and changed data is its next version.

        Args:
            data: A table of pandas, Polars, DuckDB or Arrow; an `(x, y)` pair of arrays or tensors;
                the path of a CSV, JSON Lines, Parquet, Feather, Excel or NPZ file; or that of a
                directory of Parquet files, of documents, or of photos as CLASS/IMAGE.
            label: The fingerprints' default label column, if any, by name or position. A pair or a
                directory of images has its own.
            withhold: How much of the new records to withhold: a share, or a count of the data's
                records, which is converted to a share. By default that of the previous version, or
                else 10%, at most 2,000. For the same data, a different amount redraws the controls,
                until the first release or audit.
            targeted: Draws the controls and the recipients' omissions among the records that
                training exposes most, so that `withhold` can be smaller: by default 3%, and at
                most 2,000. It needs a label, and trains a few models in a job. By default it is as
                for the previous version, or else off.
            exclude: Columns that stay in the release, but are not modelled or queried unless a
                fingerprint's `columns` names them.
            name: A name for the dataset. By default, that of the file or directory.
            key: A column that identifies each record, and so follows it through corrections.
                By default that of the name's last version. It is not a feature unless a
                fingerprint's `columns` names it.
            group: A column, such as a customer's id, whose records are withheld and omitted
                together. Like `key`, it is inherited and is not a feature.
            new_records: Declares that the rows which match nothing stored are new records, and
                not stored ones that have changed. If that is untrue, controls can be released.
            photos: A column that holds the paths of photos, which are stored with the table.
                Relative ones start from the table's directory, or else from the working one.
            header: Whether a text or Excel file has a header row. By default it is detected.
            names: Column names, for a file with no header. By default "0", "1" and so on.
            separator: The separator of a text file. By default it is detected.
            decimal: The decimal mark of a text file, "." or ",". By default it is detected.
            encoding: The encoding of a text file, such as "cp1252". By default UTF-8.
            sheet: The Excel sheet to read, where several hold records.

        Returns:
            The dataset. `kept`, `added` and `gone` compare it with what was stored before. Its
            `notes` say what had to be interpreted, and are also logged.

        Raises:
            InvalidInputError: The data cannot be read or used, or a setting is invalid.
            RefusedError: The stored records cannot be identified, as when the data lacks some and
                has unknown rows, with no `key`; or the request would expose controls.
            LimitError: The data is too large.
        """
        read_options = ReadOptions(
            label, exclude, photos, header, names, separator, decimal, encoding, sheet
        )
        version_options = VersionOptions(name, key, group, new_records)
        return self._dataset_writer.seal_dataset(
            data, withhold, read_options, version_options, targeted=targeted
        )

    @_validate_keywords
    def register(
        self,
        members: Data,
        *,
        label: Label = None,
        controls: Data | None = None,
        random_split: bool = False,
        exclude: Sequence[str] = (),
        name: str = "",
        key: ColumnName | None = None,
        group: ColumnName | None = None,
        new_records: bool = False,
        photos: str | None = None,
        header: bool | None = None,
        names: Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Dataset:
        """Store data that may already be shared, with a holdout as `controls` or with none.

        Records that this tenant already holds keep their roles, as in `seal`. The same data
        again is the same dataset, and changed data is its next version.

        Args:
            members: The data to protect, in any form that `seal` takes.
            label: The fingerprints' default label column, if any, by name or position. A pair or a
                directory of images has its own.
            controls: Records that were never shared, read with the same settings.
            random_split: Declares that the controls were split off at random and never shared,
                and that neither side has been filtered or cleaned since. TRAINED needs it.
            exclude: Columns that stay in the release, but are not modelled or queried unless a
                fingerprint's `columns` names them.
            name: A name for the dataset. By default, that of the file or directory.
            key: A column that identifies each record, and so follows it through corrections.
                By default that of the name's last version. It is not a feature unless a
                fingerprint's `columns` names it.
            group: A column, such as a customer's id, whose records are withheld and omitted
                together. Like `key`, it is inherited and is not a feature.
            new_records: Declares that the rows which match nothing stored are new records, and
                not stored ones that have changed. If that is untrue, controls can be released.
            photos: A column that holds the paths of photos, which are stored with the table.
                Relative ones start from the table's directory, or else from the working one.
            header: Whether a text or Excel file has a header row. By default it is detected.
            names: Column names, for a file with no header. By default "0", "1" and so on.
            separator: The separator of a text file. By default it is detected.
            decimal: The decimal mark of a text file, "." or ",". By default it is detected.
            encoding: The encoding of a text file, such as "cp1252". By default UTF-8.
            sheet: The Excel sheet to read, where several hold records.

        Returns:
            The dataset, once its controls have passed their checks.

        Raises:
            InvalidInputError: The data cannot be read or used, or a setting is invalid.
            RefusedError: The controls do not look like a random split, the stored records cannot
                be identified, or the request would expose controls.
            LimitError: The data is too large.
        """
        read_options = ReadOptions(
            label, exclude, photos, header, names, separator, decimal, encoding, sheet
        )
        version_options = VersionOptions(name, key, group, new_records)
        return self._dataset_writer.register_dataset(
            members, controls, read_options, version_options, random_split=random_split
        )

    @_validate_keywords
    def erase(self, dataset: Ref, keys: Iterable[Any], *, dry_run: bool = False) -> list[str]:
        """Remove some records' values from every version and derived file, permanently.

        Their keys, groups and roles stay, so an erased control is never released. Fingerprints
        skip the records. An audit that has sent one keeps its result, but can export no evidence.

        Args:
            dataset: Any version that has a `key`, its name or its id.
            keys: The records' values of that key.
            dry_run: Erase nothing, and only return the notes.

        Returns:
            Notes on what is erased and lost. A real erasure also logs them as warnings.

        Raises:
            InvalidInputError: `keys` is empty, or is a single string.
            NotFoundError: There is no such dataset, or no version has one of the keys.
            RefusedError: The dataset has no key.
        """
        return self._dataset_writer.erase_records(dataset, keys, dry_run=dry_run)

    @overload
    def fingerprint(
        self,
        dataset: Ref,
        *,
        wait: Literal[True] = ...,
        name: str | None = ...,
        label: ColumnName | None = ...,
        columns: Sequence[ColumnName] | None = ...,
        task: Task | None = ...,
        base: SuspectSource | None = ...,
        independent: Sequence[ColumnName] | None = ...,
        independent_changes: bool = ...,
        mask_rare_values: bool = ...,
        method: Method | None = ...,
        families: Sequence[str] | None = ...,
        model: SuspectSource | None = ...,
        external: Any = ...,
        settings_per_family: int | None = ...,
        threshold_rule: ThresholdRule | None = ...,
    ) -> Fingerprint: ...

    @overload
    def fingerprint(
        self,
        dataset: Ref,
        *,
        wait: Literal[False],
        name: str | None = ...,
        label: ColumnName | None = ...,
        columns: Sequence[ColumnName] | None = ...,
        task: Task | None = ...,
        base: SuspectSource | None = ...,
        independent: Sequence[ColumnName] | None = ...,
        independent_changes: bool = ...,
        mask_rare_values: bool = ...,
        method: Method | None = ...,
        families: Sequence[str] | None = ...,
        model: SuspectSource | None = ...,
        external: Any = ...,
        settings_per_family: int | None = ...,
        threshold_rule: ThresholdRule | None = ...,
    ) -> Job[Fingerprint]: ...

    @_validate_keywords
    def fingerprint(
        self,
        dataset: Ref,
        *,
        wait: bool = True,
        name: str | None = None,
        label: ColumnName | None = None,
        columns: Sequence[ColumnName] | None = None,
        task: Task | None = None,
        base: SuspectSource | None = None,
        independent: Sequence[ColumnName] | None = None,
        independent_changes: bool = False,
        mask_rare_values: bool = True,
        method: Method | None = None,
        families: Sequence[str] | None = None,
        model: SuspectSource | None = None,
        external: Any = None,
        settings_per_family: int | None = None,
        threshold_rule: ThresholdRule | None = None,
    ) -> Fingerprint | Job[Fingerprint]:
        """Build a fingerprint, which selects the queries for any number of audits.

        Only the calibrated method can say TRAINED. docs/explanation/other-methods.md covers the
        others.

        Args:
            dataset: The dataset, its name or its id; or a fingerprint, to add a `base` to.
            wait: False returns the job immediately.
            name: A name to use in place of its id. It stands for the newest fingerprint that has
                it, and auditors can see it.
            label: The column that the suspect predicts, by name or by position in the dataset's
                `all_columns`. By default the dataset's label.
            columns: The names of the columns that it predicts from, in its order. By default all
                but the label, the key, the group and those excluded. For "language": the column
                of texts or of chat messages, after any that hold the prompt.
            task: By default "classification", or "regression" if the label is numbers with
                fractions or with too many values to be classes. "language" needs no label.
            base: For "language": the model that suspects are thought to come from, in any form
                that they can have. It is first audited with up to 1,000 queries, which count as
                disclosed. Verdicts then assume that it never saw the data.
            independent: Columns that were added after a release, and whose values are independent
                of which records were released. With any other such column, the verdict is at
                most SUSPECTED.
            independent_changes: Declares that deletions and corrections did not depend on which
                records were released. Deleted records are then dropped without penalty, and
                queries carry current values. Results and evidence name the declaration.
            mask_rare_values: False sends rare categorical values as they are, for a suspect that
                memorises through them. If there are any, the verdict is at most SUSPECTED.
            method: By default "calibrated", or "ownership" if there is a `model`.
            families: The reference families to train, such as "forest". By default all.
            model: For "ownership": your own model, in any form that a suspect can have.
            external: For "paper": "controls", "noise", "statistics", "autoencoder", a dataset,
                or data, which is then stored as a dataset. A name such as "public.csv" is the
                file if there is one. By default the controls if they are at least half as many
                as the members used, and else noise.
            settings_per_family: For "paper": from 1 to 10. By default 10.
            threshold_rule: For "paper": "search", the default, or "mean".

        Returns:
            The fingerprint or, with `wait=False`, the job that builds it.

        Raises:
            InvalidInputError: A setting is invalid or belongs to another method, or neither the
                call nor the dataset has a label.
            NotFoundError: There is no such dataset.
            RefusedError: Too many records are deleted or changed, the method finds none to serve
                as fingerprints, or `base` seems to know the data.
            SuspectError: `model` or `base` failed to answer.
            CancelledError: The job was cancelled.
        """
        options = FingerprintOptions(
            name=name,
            label=label,
            columns=columns,
            task=task,
            base=base,
            independent=independent,
            independent_changes=independent_changes,
            mask_rare_values=mask_rare_values,
            method=method,
            families=families,
            model=model,
            external=external,
            settings_per_family=settings_per_family,
            threshold_rule=threshold_rule,
        )
        return self._fingerprint_builder.build_fingerprint(
            dataset, options, self.register, wait=wait
        )

    @_validate_keywords
    def audit(
        self,
        fingerprint: Ref,
        suspect: SuspectSource,
        *,
        alpha: float | None = None,
        resume: Ref | None = None,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool | None = None,
        stop_early: bool | None = None,
        allow_power_loss: bool = False,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
    ) -> AuditResult:
        """Query `suspect` until it is convicted or the query budget is exhausted.

        Args:
            fingerprint: The fingerprint or its id, or a dataset or name that has only one.
            suspect: A callable that takes a batch of records, a model with `predict_proba` or
                `predict`, a transformers pipeline, an `Endpoint`, a URL, or the path of an ONNX
                file or of a model's directory. For task="language": a `LanguageModel`, what that
                takes but a hub name, or an OpenAI-compatible `Endpoint` or URL.
            alpha: Upper bound on the probability of a false TRAINED. By default 0.001.
            resume: An earlier audit of this suspect to continue. It keeps its `alpha`, `name`,
                `probes` and `stop_early`, and its budget unless `max_queries` raises that. A
                suspect that is not known to be the same must first answer some queries again.
            max_queries: The query budget. Each query discloses a record. By default 1,000.
            name: The suspect's name in lists and reports. By default its own name or URL.
            probes: By default, wrong answers on easy records end the audit as misconfigured. Pass
                False for a suspect whose accuracy really is that low.
            stop_early: By default the audit stops at a conviction. False uses the whole budget,
                for a better measure of the share used.
            allow_power_loss: Allows the audit to skip deleted or changed records that another
                stored version holds. They then count against a conviction in its audits too.
            classes: The class of each of the suspect's columns or encoded labels, or a map from
                its class names to the dataset's. A list stands for merged classes, and an empty
                one for a class that the dataset lacks. Needed only where they differ.
            scale: The output scale: "probability", "logit", "percent", "score" for
                non-negative numbers that need normalising, or "monotone" for one number that
                rises or falls with a class. A regressor may answer in any units without it.
            batch_size: The maximum number of queries in one call of the suspect. By default an
                endpoint's own, and else 1,000.

        Returns:
            The finished audit, with its `verdict` and `explanation`.

        Raises:
            InvalidInputError: A setting or an answer is malformed, or a setting or the
                suspect's URL differs from that of the audit to resume.
            NotFoundError: There is no such fingerprint, or no such audit to resume.
            RefusedError: The answers show that the audit is misconfigured, or that this is not
                the suspect of the audit to resume; or the audit needs `allow_power_loss`.
            SuspectError: The suspect failed. Its answers so far are kept, for
                `resume=error.audit_id`.
        """
        settings = AuditSettings(alpha, max_queries, name, probes, stop_early, allow_power_loss)
        spec = SuspectSpec(suspect, classes, scale, batch_size)
        return self._live_audits.audit_suspect(fingerprint, spec, settings, resume)

    @_validate_keywords
    def trace(
        self,
        fingerprint: Ref,
        suspect: SuspectSource,
        *,
        alpha: float | None = None,
        resume: Ref | None = None,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool | None = None,
        stop_early: bool | None = None,
        allow_power_loss: bool = False,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
    ) -> AuditResult:
        """Name the recipients whose copies `suspect` was trained on.

        Args:
            fingerprint: A calibrated fingerprint, in any form that `audit` takes.
            suspect: In any form that `audit` takes.
            alpha: Upper bound on the probability of naming any innocent recipient. By default
                0.001.
            resume: An earlier trace of this suspect to continue, as in `audit`.
            max_queries: The budget. About one query in 25 is informative about a given copy, so a
                model that barely overfits needs several thousand. By default 1,000.
            name: The suspect's name in lists and reports.
            probes: False ignores wrong answers to the probes, as in `audit`.
            stop_early: Has no effect, since a trace always uses its whole budget.
            allow_power_loss: Allows weakening audits of other versions, as in `audit`.
            classes: How the suspect's classes differ from the dataset's, as in `audit`.
            scale: The scale of its outputs, as in `audit`.
            batch_size: The maximum number of queries in one call of the suspect.

        Returns:
            The finished trace, with the names in `recipients`.

        Raises:
            RefusedError: No copy was released with `recipient=`, the fingerprint is of another
                method, or the answers show that the trace is misconfigured.
            MefaError: Any other error of `audit`.
        """
        settings = AuditSettings(alpha, max_queries, name, probes, stop_early, allow_power_loss)
        spec = SuspectSpec(suspect, classes, scale, batch_size)
        return self._live_audits.audit_suspect(fingerprint, spec, settings, resume, trace=True)

    @_validate_keywords
    def trace_file(
        self,
        dataset: Ref,
        data: Data,
        *,
        alpha: float | None = None,
        independent_changes: bool = False,
        exclude: Sequence[str] = (),
        photos: str | None = None,
        header: bool | None = None,
        names: Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> FileTrace:
        """Name the recipients whose copies a leaked file was made from. Nothing is stored.

        Args:
            dataset: The dataset. The file is compared with all of its versions.
            data: The file, or a part of it, in any form that `seal` takes. It may have other rows,
                other columns or column names, and rounded numbers.
            alpha: Upper bound on the probability of naming any recipient whose copy had no part in
                the file. By default 0.001.
            independent_changes: Declares that no copy influenced which records were deleted or
                erased. Otherwise those records count against naming a recipient.
            exclude: Columns of the file to ignore.
            photos: A column that holds the paths of photos, as in `seal`.
            header: Whether a text or Excel file has a header row. By default it is detected.
            names: Column names, for a file with no header.
            separator: The separator of a text file. By default it is detected.
            decimal: The decimal mark of a text file, "." or ",". By default it is detected.
            encoding: The encoding of a text file, such as "cp1252". By default UTF-8.
            sheet: The Excel sheet to read, where several hold records.

        Returns:
            The result, with the names in `recipients`.

        Raises:
            InvalidInputError: The data cannot be read, or a setting is invalid.
            RefusedError: No copy was released with `recipient=`.
            LimitError: The data is too large.
        """
        read_options = ReadOptions(
            None, exclude, photos, header, names, separator, decimal, encoding, sheet
        )
        return trace_file(
            self._connection,
            dataset,
            data,
            read_options,
            alpha=alpha,
            independent_changes=independent_changes,
        )

    @_validate_keywords
    def audit_many(
        self,
        fingerprint: Ref,
        suspects: Sequence[SuspectSource],
        *,
        alpha: float = _DEFAULT_ALPHA,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool = True,
        stop_early: bool = True,
        allow_power_loss: bool = False,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
    ) -> list[AuditResult | MefaError]:
        """Audit each of several suspects, which share `alpha` equally.

        Args:
            fingerprint: The fingerprint or its id, or a dataset or name that has only one.
            suspects: A list of them, each in any form that `audit` takes.
            alpha: Upper bound on the probability of accusing any innocent one.
            max_queries: The query budget for each suspect. By default 1,000.
            name: One name for all of them in lists and reports. By default each has its own.
            probes: False ignores wrong answers to the probes, as in `audit`.
            stop_early: False uses the whole budget even after a conviction.
            allow_power_loss: Allows weakening audits of other versions, as in `audit`.
            classes: How their classes differ from the dataset's, as in `audit`.
            scale: The scale of their outputs, as in `audit`.
            batch_size: The maximum number of queries in one call of a suspect.

        Returns:
            A result for each suspect, in order. One whose audit fails has its error at that index,
            and the rest are still audited.

        Raises:
            InvalidInputError: `suspects` is not a list or a tuple.
        """
        if not isinstance(suspects, list | tuple):
            raise InvalidInputError(f"`suspects` must be a list, got {type(suspects).__name__}.")
        settings = AuditSettings(alpha, max_queries, name, probes, stop_early, allow_power_loss)
        specs = [SuspectSpec(suspect, classes, scale, batch_size) for suspect in suspects]
        return self._live_audits.audit_suspects(fingerprint, specs, settings)

    @_validate_keywords
    def watch(
        self,
        fingerprint: Ref,
        suspect: SuspectSource,
        *,
        every: float,
        rounds: int | None = None,
        max_audit_age: float | None = None,
        alpha: float = _DEFAULT_ALPHA,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool | None = None,
        stop_early: bool | None = None,
        allow_power_loss: bool = False,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
    ) -> Iterator[AuditResult]:
        """Check `suspect` repeatedly, `every` seconds apart, until a round finds evidence.

        A round repeats 32 queries, and audits the suspect only if its answers have changed or its
        last audit is old. The server keeps the state in a `Monitor`. A later call with the same
        fingerprint, suspect's name and `alpha` continues it, starting with an immediate round.

        Args:
            fingerprint: The fingerprint or its id, or a dataset or name that has only one.
            suspect: In any form that `audit` takes.
            every: Seconds from the end of one round to the start of the next.
            rounds: The maximum number of rounds in this call. By default there is no limit.
            max_audit_age: The age in seconds at which an audit is repeated even if the answers
                look unchanged, since a cache can hide a change. By default 45 days.
            alpha: Upper bound on the probability of a false TRAINED, over all rounds. Each of the
                first 25 audits gets alpha / 50, and later ones get less.
            max_queries: The query budget for each audit. By default 1,000.
            name: The suspect's name in lists and reports.
            probes: False ignores wrong answers to the probes, as in `audit`.
            stop_early: False uses the whole budget even after a conviction.
            allow_power_loss: Allows weakening audits of other versions, as in `audit`.
            classes: How the suspect's classes differ from the dataset's, as in `audit`.
            scale: The scale of its outputs, as in `audit`.
            batch_size: The maximum number of queries in one call of the suspect.

        Returns:
            An iterator of each round's result, which for an unchanged suspect is the previous audit
            again. No query is sent until it is iterated.

        Raises:
            InvalidInputError: `every` is negative.
            MefaError: Any error of `audit`, which ends the watch.
        """
        if not every >= 0:
            raise InvalidInputError(
                f"`every` must be a non-negative number of seconds, got {every}."
            )
        settings = AuditSettings(alpha, max_queries, name, probes, stop_early, allow_power_loss)
        spec = SuspectSpec(suspect, classes, scale, batch_size)
        monitor_settings = build_monitor_settings(settings, every, max_audit_age)
        yield from self._monitor_runner.watch_suspect(fingerprint, spec, monitor_settings, rounds)

    @_validate_keywords
    def write_queries(
        self,
        fingerprint: Ref,
        path: FilePath,
        *,
        trace: bool = False,
        alpha: float | None = None,
        resume: Ref | None = None,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool | None = None,
        stop_early: bool | None = None,
        allow_power_loss: bool = False,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
    ) -> AuditResult:
        """Open an audit and write its unanswered queries to a file. All count as disclosed.

        Args:
            fingerprint: The fingerprint or its id, or a dataset or name that has only one.
            path: A .csv or .parquet file, for `query_id` and the features; or, for arrays, an .npz
                file, for `query_id` and `x`; or, for photos, a new directory, for their files and a
                queries.csv; for language, also a .jsonl file. A warning is logged if a spreadsheet
                would run some of a .csv file's text as formulas.
            trace: Test whose copy the suspect was trained on, as `Client.trace` does.
            alpha: Upper bound on the probability of a false TRAINED. By default 0.001.
            resume: An earlier offline audit whose remaining queries to write. Any other audit
                needs its suspect's `name` too, since nothing can confirm who will answer.
            max_queries: The query budget. By default 1,000.
            name: The suspect's name in lists and reports. By default "offline".
            probes: False ignores wrong answers to the probes, as in `audit`.
            stop_early: False uses the whole budget even after a conviction.
            allow_power_loss: Allows weakening audits of other versions, as in `audit`.
            classes, scale, batch_size: Ignored, so that the options of `audit` can be reused.
                `read_answers` takes the first two.

        Returns:
            The audit, to pass to `read_answers`.

        Raises:
            InvalidInputError: The file cannot be written or is a dataset's original, a setting is
                malformed, or one differs from that of the audit to resume.
            NotFoundError: There is no such fingerprint, or no such audit to resume.
            RefusedError: A trace is not possible, as in `Client.trace`.
        """
        settings = AuditSettings(alpha, max_queries, name, probes, stop_early, allow_power_loss)
        return self._offline_audits.write_queries(fingerprint, path, settings, resume, trace=trace)

    @_validate_keywords
    def read_answers(
        self,
        audit: Ref,
        path: FilePath,
        *,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        decimal: str | None = None,
        max_queries: int | None = None,
        name: str | None = None,
        probes: bool | None = None,
        stop_early: bool | None = None,
        batch_size: int | None = None,
    ) -> AuditResult:
        """Read a file of answers to `write_queries`. It may hold only some of them.

        Args:
            audit: The audit, its id, or its suspect's name if no other audit has that.
            path: A CSV or Parquet file with `query_id` and either a column per class or one of
                labels or numbers; or an .npz file of `query_id` and `answers`. A blank row can
                be answered later, while the text "no answer" is final. For language, a .jsonl file,
                as in docs/how-to/language.md.
            classes: The class of each of the suspect's columns or encoded labels, or a map from
                its class names to the dataset's. A list stands for merged classes, and an empty
                one for a class that the dataset lacks. Needed only where they differ.
            scale: The output scale: "probability", "logit", "percent", "score" for
                non-negative numbers that need normalising, or "monotone" for one number that
                rises or falls with a class. A regressor may answer in any units without it.
            decimal: The decimal mark of a CSV file, "." or ",". It is needed only where a number
                such as 1,234 is otherwise ambiguous.
            max_queries, name, probes, stop_early, batch_size: Ignored, so that the options of
                `audit` can be reused. The audit keeps those that `write_queries` was given.

        Returns:
            The audit in its current state: UNDECIDED if it needs more answers.

        Raises:
            InvalidInputError: The file cannot be read, or an answer is malformed.
            NotFoundError: There is no such audit.
            ConflictError: A query already has a different answer.
            RefusedError: The answers show that the audit is misconfigured.
        """
        return self._offline_audits.submit_answers(audit, path, classes, scale, decimal)

    @overload
    def evaluate_privacy(
        self,
        dataset: Ref,
        *,
        wait: Literal[True] = ...,
        epsilons: Sequence[float] = ...,
        delta: float = ...,
        model: str | None = ...,
        train: TrainFunction | None = ...,
        shadow_models: int = ...,
        attacks: Sequence[str] | None = ...,
        max_records: int = ...,
        max_accuracy_loss: float = ...,
        hidden: Sequence[int] | None = ...,
        noise: float | None = ...,
        epochs: float | None = ...,
        epoch_limits: Sequence[float] | None = ...,
        non_private_epochs: float | None = ...,
        batch_size: int | None = ...,
        clip: float | None = ...,
        learning_rate: float | None = ...,
        public_dataset: Ref | None = ...,
        fingerprint: Ref | bool | None = ...,
        seed: int | None = ...,
    ) -> Evaluation: ...

    @overload
    def evaluate_privacy(
        self,
        dataset: Ref,
        *,
        wait: Literal[False],
        epsilons: Sequence[float] = ...,
        delta: float = ...,
        model: str | None = ...,
        train: TrainFunction | None = ...,
        shadow_models: int = ...,
        attacks: Sequence[str] | None = ...,
        max_records: int = ...,
        max_accuracy_loss: float = ...,
        hidden: Sequence[int] | None = ...,
        noise: float | None = ...,
        epochs: float | None = ...,
        epoch_limits: Sequence[float] | None = ...,
        non_private_epochs: float | None = ...,
        batch_size: int | None = ...,
        clip: float | None = ...,
        learning_rate: float | None = ...,
        public_dataset: Ref | None = ...,
        fingerprint: Ref | bool | None = ...,
        seed: int | None = ...,
    ) -> Job[Evaluation]: ...

    @_validate_keywords
    def evaluate_privacy(
        self,
        dataset: Ref,
        *,
        wait: bool = True,
        epsilons: Sequence[float] = (1, 2, 4, 8),
        delta: float = 1e-5,
        model: str | None = None,
        train: TrainFunction | None = None,
        shadow_models: int = 8,
        attacks: Sequence[str] | None = None,
        max_records: int = 70_000,
        max_accuracy_loss: float = 0.02,
        hidden: Sequence[int] | None = None,
        noise: float | None = None,
        epochs: float | None = None,
        epoch_limits: Sequence[float] | None = None,
        non_private_epochs: float | None = None,
        batch_size: int | None = None,
        clip: float | None = None,
        learning_rate: float | None = None,
        public_dataset: Ref | None = None,
        fingerprint: Ref | bool | None = True,
        seed: int | None = None,
    ) -> Evaluation | Job[Evaluation]:
        """Train a model at each of `epsilons` and one with no privacy, and attack them all.

        The settings from `hidden` to `public_dataset` are for networks that the server trains.
        Their defaults are those of "mlp"; docs/how-to/privacy.md gives the other models'.

        Args:
            dataset: The dataset, its name or its id. Its controls are never trained on.
            wait: False returns the job as soon as it has started.
            epsilons: The privacy budgets to train at.
            delta: The δ of (ε, δ)-privacy.
            model: "mlp", the default; "logistic", "cnn", "pretrained", "paper_mnist" or
                "paper_cifar10"; or, with no `epsilons`, a reference family.
            train: In place of `model`: `train(x, y, epsilon)` makes each model in this process
                and returns a predictor. Its `epsilon` is infinite for no privacy. Only
                predictions go to the server.
            shadow_models: Models for the "shadow" attack, and as many for "lira" and "rmia".
            attacks: Some of "shadow", "loss", "lira" and "rmia". By default all.
            max_records: The maximum number of members to use. Utility is measured on models that
                train on nine tenths of them, and the attacked models train on a quarter.
            max_accuracy_loss: The utility, accuracy and AUC that `smallest_epsilon` may give up.
            hidden: The widths of the hidden dense layers. By default one of 128.
            noise: In place of `epochs`: one run at this noise, until each ε is exhausted.
            epochs: A run per ε, with the noise calibrated to this many epochs. By default 50.
            epoch_limits: With `noise`, the maximum number of epochs for each ε.
            non_private_epochs: Epochs for the model with no privacy. By default it stops at
                its best, within 50 or `epochs`.
            batch_size: The expected size of a Poisson batch. By default about 1,000, but from
                a sixteenth to a half of the training set.
            clip: The norm to which each record's gradient is clipped. By default 1.
            learning_rate: That of private training. By default it follows from the noise.
            public_dataset: For "paper_cifar10": a dataset of public images to pre-train on.
            fingerprint: The fingerprint to test against thieves who use defences. True takes
                the latest calibrated one of the dataset's own label and columns, if there is
                any. False or None skips this.
            seed: The same seed, data and settings give the same results. By default it is random.

        Returns:
            The evaluation or, with `wait=False`, the job that creates it.

        Raises:
            InvalidInputError: A setting is invalid or would have no effect on this model, or
                `train` ignores the records that it is given.
            NotFoundError: There is no such dataset or fingerprint.
            LimitError: The study is too large.
            SuspectError: `train`, or a model that it returned, failed.
            CancelledError: The job was cancelled.
        """
        settings = build_message(
            evaluation_pb2.EvaluationSettings,
            epsilons=epsilons,
            delta=delta,
            model=model,
            shadow_models=shadow_models,
            attacks=attacks,
            max_records=max_records,
            max_accuracy_loss=max_accuracy_loss,
            hidden=hidden,
            noise=noise,
            epochs=epochs,
            epoch_limits=epoch_limits,
            non_private_epochs=non_private_epochs,
            batch_size=batch_size,
            clip=clip,
            learning_rate=learning_rate,
            seed=seed,
        )
        job = self._evaluator.start_study(
            dataset, settings, train=train, public_dataset=public_dataset, fingerprint=fingerprint
        )
        return job.result(progress=self._progress) if wait else job

    @_validate_keywords
    def evaluate_model(
        self,
        model: SuspectSource,
        members: Data,
        non_members: Data,
        *,
        label: Label = None,
        key: ColumnName | None = None,
        exclude: Sequence[str] = (),
        task: Literal["classification", "regression"] | None = None,
        train: Callable[..., TrainedModel] | None = None,
        shadow_models: int = 8,
        max_records: int = 50_000,
        seed: int = 0,
        delta: float = 1e-5,
        name: str | None = None,
        probes: bool = True,
        classes: ClassMap | None = None,
        scale: Scale = "probability",
        batch_size: int | None = None,
        photos: str | None = None,
        header: bool | None = None,
        names: Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Evaluation:
        """Measure how much an existing model leaks about its training records.

        The records are not stored as a dataset. The server deletes them once it has the results.
        It is for your own models: do not show a suspect the records that you may audit it with.

        Args:
            model: A classifier or a regressor, in any form that `audit` takes.
            members: Records that it was trained on, in any form that `seal` takes.
            non_members: Records that were split off from them at random, and never trained on.
            label: The label column, by name or position. A pair or a directory has its own.
            key: A column that names each record in the results, and is not a feature.
            exclude: Columns that the model does not take.
            task: By default "classification", or "regression" if the label is numbers with
                fractions or with too many values to be classes.
            train: `train(x, y)` fits a new model as `model` was fitted, and returns it or its
                `predict_proba`. It adds the attacks "lira" and "rmia". It gets non-members too.
            shadow_models: With `train`, how many models to train.
            max_records: The maximum number of members and non-members to use, together.
            seed: The same seed, data and model give the same results.
            delta: The δ at which ε is bounded from below.
            name: The model's name in lists and reports.
            probes: By default, wrong answers on easy records are an error, since a misconfigured
                model appears to leak nothing. Pass False if its accuracy really is that low.
            classes: How the model's classes differ from the label's, as in `audit`.
            scale: The scale of its outputs, as in `audit`.
            batch_size: The maximum number of records in one call of the model.
            photos, header, names, separator, decimal, encoding, sheet: As in `seal`.

        Returns:
            The evaluation. Its `advice` summarises it, and `to_frame()` has a row per attack.

        Raises:
            InvalidInputError: The data, a setting or an answer is invalid, or `train` ignores the
                records that it is given.
            RefusedError: The two sets are not alike, or the model is misconfigured.
            LimitError: The data is too large.
            SuspectError: The model or `train` failed.
        """
        read_options = ReadOptions(
            label, exclude, photos, header, names, separator, decimal, encoding, sheet
        )
        settings = build_message(
            evaluation_pb2.ModelSettings,
            name=name,
            key=parse_column_name("key", key),
            task=parse_enum_choice(datasets_pb2.Task, "task", task),
            max_records=max_records,
            shadow_models=shadow_models if train else 0,
            seed=seed,
            delta=delta,
            skip_probes=not probes,
        )
        spec = SuspectSpec(model, classes, scale, batch_size)
        job = self._evaluator.start_model_evaluation(
            spec, members, non_members, read_options=read_options, settings=settings, train=train
        )
        return job.result(progress=self._progress)

    def get_dataset(self, dataset: Ref) -> Dataset:
        """Fetch a dataset.

        Args:
            dataset: Its id or an id prefix, an earlier view of it, or a name for its latest
                version.

        Returns:
            The dataset in its current state.

        Raises:
            NotFoundError: There is no such dataset.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_dataset(dataset)

    def get_fingerprint(self, fingerprint: Ref) -> Fingerprint:
        """Fetch a fingerprint.

        Args:
            fingerprint: Its id or an id prefix, or an earlier view of it. A dataset, in any form
                that `get_dataset` takes, stands for its only fingerprint.

        Returns:
            The fingerprint in its current state.

        Raises:
            NotFoundError: There is no such fingerprint.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_fingerprint(fingerprint)

    def get_audit(self, audit: Ref) -> AuditResult:
        """Fetch an audit.

        Args:
            audit: Its id or an id prefix, an earlier view of it, or its suspect's name if no other
                audit has that.

        Returns:
            The audit in its current state.

        Raises:
            NotFoundError: There is no such audit.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_audit(audit)

    def get_evaluation(self, evaluation: Ref) -> Evaluation:
        """Fetch an evaluation.

        Args:
            evaluation: Its id or an id prefix, or an earlier view of it.

        Returns:
            The evaluation in its current state.

        Raises:
            NotFoundError: There is no such evaluation.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_evaluation(evaluation)

    def get_job(self, job: Ref) -> Job[Any]:
        """Fetch a job.

        Args:
            job: Its id or an id prefix, or an earlier view of it.

        Returns:
            The job in its current state.

        Raises:
            NotFoundError: There is no such job.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_job(job)

    def get_monitor(self, monitor: Ref) -> Monitor:
        """Fetch a monitor.

        Args:
            monitor: Its name, its id or an id prefix, or an earlier view of it.

        Returns:
            The monitor in its current state.

        Raises:
            NotFoundError: There is no such monitor.
            InvalidInputError: Several resources match.
        """
        return self._catalog.get_monitor(monitor)

    def get(self, resource: Ref) -> Resource[Any]:
        """Fetch a resource of any kind.

        Args:
            resource: Its id or an id prefix, an earlier view of it, a dataset's name for its latest
                version, a fingerprint's or a monitor's name, or a suspect's for its only audit.

        Returns:
            A `Dataset`, `Fingerprint`, `AuditResult`, `Monitor`, `Evaluation` or `Job`.

        Raises:
            NotFoundError: There is no such resource.
            InvalidInputError: Several resources match, of one kind or of different kinds.
        """
        return self._catalog.get_resource(resource)

    def list_datasets(self) -> PagedList[Dataset]:
        """List this tenant's datasets.

        Returns:
            The datasets, oldest first, as a read-only list that fetches its pages on demand.
        """
        return self._catalog.list_resources("dataset")

    def list_fingerprints(self, dataset: Ref | None = None) -> PagedList[Fingerprint]:
        """List this tenant's fingerprints.

        Args:
            dataset: A dataset, its name or its id, to list only that version's.

        Returns:
            The fingerprints, oldest first, as a read-only list that fetches its pages on demand.

        Raises:
            NotFoundError: No dataset has that name.
        """
        return self._catalog.list_resources("fingerprint", dataset)

    def list_audits(self, dataset: Ref | None = None) -> PagedList[AuditResult]:
        """List this tenant's audits and traces.

        Args:
            dataset: A dataset, its name or its id, to list only that version's.

        Returns:
            The audits, oldest first, as a read-only list that fetches its pages on demand.

        Raises:
            NotFoundError: No dataset has that name.
        """
        return self._catalog.list_resources("audit", dataset)

    def list_monitors(self, dataset: Ref | None = None) -> PagedList[Monitor]:
        """List this tenant's monitors, including those of `watch`.

        Args:
            dataset: A dataset, its name or its id, to list only that version's.

        Returns:
            The monitors, oldest first, as a read-only list that fetches its pages on demand.

        Raises:
            NotFoundError: No dataset has that name.
        """
        return self._catalog.list_resources("monitor", dataset)

    def list_evaluations(self, dataset: Ref | None = None) -> PagedList[Evaluation]:
        """List this tenant's evaluations.

        Args:
            dataset: A dataset, its name or its id, to list only that version's.

        Returns:
            The evaluations, oldest first, as a read-only list that fetches its pages on demand.

        Raises:
            NotFoundError: No dataset has that name.
        """
        return self._catalog.list_resources("evaluation", dataset)

    def list_jobs(self, dataset: Ref | None = None) -> PagedList[Job[Any]]:
        """List this tenant's jobs.

        Args:
            dataset: A dataset, its name or its id, to list only that version's.

        Returns:
            The jobs, oldest first, as a read-only list that fetches its pages on demand.

        Raises:
            NotFoundError: No dataset has that name.
        """
        return self._catalog.list_resources("job", dataset)

    @_validate_keywords
    def delete(self, resource: Ref, *, dry_run: bool = False) -> list[str]:
        """Delete a resource and all that was derived from it, permanently. A job is cancelled.

        Args:
            resource: In any form that `get` takes. A dataset's name means only its latest version.
            dry_run: Delete nothing, and only return the notes.

        Returns:
            For a dataset, notes on what is lost with it and what other datasets keep. A real
            deletion also logs them as warnings.

        Raises:
            NotFoundError: There is no such resource.
            InvalidInputError: Several resources match, of one kind or of different kinds.
        """
        if dry_run:
            return self._catalog.preview_deletion(resource)
        return self._catalog.delete_resource(resource)

    def public_key(self) -> str:
        """Fetch the key with which the server signs plans and evidence.

        Returns:
            The Ed25519 public key in hexadecimal, for `mefa verify --key`. Every replica of a
            store has the same one, and so does a restored backup.

        Raises:
            UnavailableError: The server cannot be reached.
        """
        reply = self._connection.call(self._connection.audits.GetPublicKey, GetPublicKeyRequest())
        return str(reply.public_key)

    def close(self) -> None:
        """Close the connection and stop a local server. A remote server's jobs continue."""
        try:
            self._connection.shut_down()
        finally:
            if self._catalog.local_server:
                self._catalog.local_server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
