"""Defines the result of an audit or a trace."""

import hashlib
from pathlib import Path

from mefa._io.files import FilePath, save_file
from mefa._resources.base import (
    Basis,
    NamedEnum,
    Resource,
    Summary,
    SummaryField,
    get_optional_field,
)
from mefa._resources.protected_files import check_output_paths
from mefa._transport.messages import build_message
from mefa.v1 import authentication_pb2


class Verdict(NamedEnum):
    """The conclusion of an audit.

    It equals its own name, as in `result.verdict == "TRAINED"`. Comparing it with text that names
    no verdict, such as "trained", raises `InvalidInputError`.

    Attributes:
        UNDECIDED: More answers are needed.
        NO_EVIDENCE: The budget is exhausted. This does not show that the suspect is innocent.
        SUSPECTED: There are signs of training, with no bound on the error probability.
        TRAINED: A conviction. An innocent suspect gets it with probability at most `alpha`.
    """

    UNDECIDED = authentication_pb2.VERDICT_UNDECIDED
    NO_EVIDENCE = authentication_pb2.VERDICT_NO_EVIDENCE
    SUSPECTED = authentication_pb2.VERDICT_SUSPECTED
    TRAINED = authentication_pb2.VERDICT_TRAINED


class AuditResult(Resource[authentication_pb2.Audit]):
    """An audit or a trace of one suspect, with the result of its answers so far.

    It is a snapshot: `Client.get_audit` gives a new one. `message` has every field.
    """

    _repr_fields = ("id", "verdict", "basis", "queries", "p_value", "explanation")

    @property
    def verdict(self) -> Verdict | None:
        """The conclusion, or None for a misconfigured audit, whose cause is in `explanation`."""
        return Verdict(self.message.result.verdict) if self.message.HasField("result") else None

    @property
    def basis(self) -> Basis | None:
        """The basis of the verdict, or None if there is no verdict."""
        return Basis(self.message.result.basis) if self.message.HasField("result") else None

    @property
    def explanation(self) -> str:
        """The verdict in plain words, or why there is none."""
        return self.message.failure.message or self.message.result.explanation

    @property
    def suspect(self) -> str:
        """The suspect's name in lists and reports."""
        return self.message.suspect

    @property
    def alpha(self) -> float:
        """The upper bound on the probability of a TRAINED verdict for an innocent suspect."""
        return self.message.alpha

    @property
    def queries(self) -> int:
        """The number of queries that the verdict covers."""
        return self.message.result.queries

    @property
    def p_value(self) -> float | None:
        """The p-value of the test that the suspect fits members better than controls.

        It is corrected for every interim analysis, so it can be compared with `alpha`. It is None
        if there are no controls, and for an auditor.
        """
        return self._get_optional_number("p_value")

    @property
    def difference_p_value(self) -> float | None:
        """The p-value of the test that members are fitted worse, or refused more, than controls.

        A value of at most `alpha` gives SUSPECTED. It is None if there are no controls, and for an
        auditor.
        """
        return self._get_optional_number("difference_p_value")

    @property
    def influence_p_value(self) -> float | None:
        """The p-value of the influence test for stable models, which `p_value` includes.

        It is None unless that test has run, and for an auditor. If it is at most `alpha`, the
        verdict rests on it, and not on `inference_score` and `control_score`.
        """
        result = self.message.result
        return result.influence.p_value if result.HasField("influence") else None

    @property
    def notes(self) -> list[str]:
        """Findings that do not affect the verdict, and whether current rules would change it."""
        return list(self.message.result.notes)

    @property
    def inference_score(self) -> float | None:
        """The authentication model's mean over the members answered.

        It is None before the first interim analysis, and for an auditor.
        """
        return self._get_optional_number("inference_score")

    @property
    def control_score(self) -> float | None:
        """The same mean as `inference_score` over the controls answered, or None without any.

        In a trace, these two are of the members that the likeliest copy holds, and that it lacks.
        """
        return self._get_optional_number("control_score")

    @property
    def detectable(self) -> list[str]:
        """For NO_EVIDENCE, the families that the forecast convicts within as many answers.

        A suspect with other settings may need more. The list is empty if `alpha` is below 0.001.
        """
        return [entry.family for entry in self.message.result.detectable]

    @property
    def share_lower_bound(self) -> float | None:
        """For a conviction, a 95% lower bound on the share of queried members used in training."""
        return (
            self.message.result.share.lower_bound if self.message.result.HasField("share") else None
        )

    @property
    def share_estimate(self) -> float | None:
        """The estimate of that share, if the answers identify it. It needs several hundred."""
        value: float | None = get_optional_field(self.message.result.share, "estimate")
        return value

    @property
    def recipients(self) -> list[str]:
        """For a trace, the recipients whose copies the suspect was trained on."""
        return sorted(recipient.name for recipient in self.message.result.recipients)

    @property
    def plan_digest(self) -> str | None:
        """The hash of what the server fixed before the first query, for `mefa verify --plan`.

        Publish or timestamp it before the suspect is queried. None if opened by MeFA 0.1.0.
        """
        statement = self.message.plan.statement
        return hashlib.sha256(statement.encode()).hexdigest() if statement else None

    def save_report(
        self, path: FilePath, *, owner: str | None = None, auditor: str | None = None
    ) -> Path:
        """Write one self-contained HTML page, for counsel. It shows no record and no role.

        Args:
            path: Where to write it.
            owner: The owner of the data, for the report to name as your statement.
            auditor: Whoever relayed the suspect's answers, likewise.

        Returns:
            The path of the file, which only this user can read.

        Raises:
            RefusedError: The audit has no result.
            InvalidInputError: A name is too long, or the file cannot be written or is a dataset's
                original.
        """
        check_output_paths(self._connection, path)
        parties = build_message(authentication_pb2.Parties, owner=owner, auditor=auditor)
        request = authentication_pb2.DownloadReportRequest(audit_id=self.id, parties=parties)
        return save_file(
            path, self._connection.download(self._connection.audits.DownloadReport, request)
        )

    def save_evidence(
        self,
        path: FilePath,
        *,
        disclose_controls: bool = False,
        owner: str | None = None,
        auditor: str | None = None,
    ) -> Path:
        """Write a zip file from which `mefa verify` recomputes the verdict.

        Args:
            path: Where to write it.
            disclose_controls: Must be True, to confirm that the file may reveal the queried
                records and which are controls. Its holder could evade or rig later audits. A
                conviction by the influence test also reveals an anonymous score and role for each
                record that an audit could query.
            owner: The owner of the data, for the report to name as your statement.
            auditor: Whoever relayed the suspect's answers, likewise.

        Returns:
            The path of the file, which only this user can read.

        Raises:
            RefusedError: The audit has not ended in a verdict, or the disclosure is unconfirmed.
            InvalidInputError: A name is too long, or the file cannot be written or is a dataset's
                original.
        """
        check_output_paths(self._connection, path)
        parties = build_message(authentication_pb2.Parties, owner=owner, auditor=auditor)
        request = authentication_pb2.ExportEvidenceRequest(
            audit_id=self.id, disclose_controls=disclose_controls, parties=parties
        )
        return save_file(
            path, self._connection.download(self._connection.audits.ExportEvidence, request)
        )

    def _summarize(self) -> Summary:
        details: list[SummaryField] = []
        if self.basis:
            details.append(("basis", self.basis.name))
        if self.p_value is not None:
            details.append(("p-value", f"{self.p_value:.2g} (alpha {self.alpha:.2g})"))
        if self.difference_p_value is not None and self.difference_p_value < 1:
            details.append(("difference", f"p-value {self.difference_p_value:.2g}"))
        group_names = (
            ("in the likeliest copy", "not in it")
            if self.message.recipients
            else ("members", "controls")
        )
        scores = zip(group_names, (self.inference_score, self.control_score), strict=True)
        if self.influence_p_value is not None and self.influence_p_value <= self.alpha:
            details.append(("influence", f"p-value {self.influence_p_value:.2g}"))
        elif score_texts := [f"{name} {score:.3f}" for name, score in scores if score is not None]:
            details.append(("scores", ", ".join(score_texts)))
        if self.plan_digest:
            details.append(("plan", self.plan_digest))
        return Summary(
            [
                ("verdict", self.verdict.name if self.verdict else "none (misconfigured audit)"),
                ("suspect", self.suspect),
                ("queries", f"{self.queries:,} of {self.message.max_queries:,}"),
            ],
            [*details, ("explanation", self.explanation)],
        )

    def _get_optional_number(self, field: str) -> float | None:
        value: float | None = get_optional_field(self.message.result, field)
        return value
