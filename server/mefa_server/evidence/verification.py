"""Offline verification of an evidence bundle, and the attestations that it relies on."""

import math
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import BASIS_DECLARED, BASIS_SEALED
from mefa_server.audits.response_buffer import replay_audit
from mefa_server.data.table import format_values
from mefa_server.errors import PreconditionError
from mefa_server.evidence.bundle import (
    Bundle,
    ExpectedValues,
    create_verification_error,
    unpack_bundle,
    verify_condition,
    verify_photos,
    verify_plan,
    verify_word_statistics,
)
from mefa_server.evidence.influence import load_influence_test
from mefa_server.evidence.openings import verify_cell_opening
from mefa_server.fingerprints.loading import SequentialTestFactory
from mefa_server.formats import evidence as names
from mefa_server.formats.evidence import EARLIER_EVIDENCE_FORMATS, EVIDENCE_FORMAT, unpack_answers
from mefa_server.legacy.bundles import verify_record_opening
from mefa_server.methods.base import FingerprintArtifacts
from mefa_server.methods.calibrated import is_influence_significant
from mefa_server.stats.tail import MAX_ALPHA
from mefa_server.tasks import create_task

# Sums of float32 differ between machines, which can change a rounded score.
_RELATIVE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Attestations:
    """Statements about a bundle, grouped by the source that attests them."""

    recomputed: list[str]
    server: list[str]
    auditor: list[str]
    owner: list[str]
    not_shown: list[str]


def collect_attestations(bundle: Bundle, expected: ExpectedValues) -> Attestations:
    """Return the statements that the verified `bundle` supports, grouped by source."""
    return Attestations(
        _list_recomputed_facts(bundle, expected),
        _list_server_claims(bundle, expected) if bundle.key else [],
        _list_auditor_claims(bundle),
        _list_owner_claims(bundle),
        _list_unproven_facts(bundle),
    )


def _list_recomputed_facts(bundle: Bundle, expected: ExpectedValues) -> list[str]:
    facts = [
        "The recorded answers fit one parametric model, and the signed scores of the influence "
        "test give this result."
        if is_influence_significant(bundle.audit)
        else "The recorded answers give this result.",
        f"The queried records and their roles are those of the commitment {bundle.commitment}, "
        f"{_describe_comparison(expected.commitment)}.",
    ]
    if bundle.plan_digest:
        facts.append(
            "The suspect's name, the settings, the fingerprint and its query order are those of "
            f"the plan {bundle.plan_digest}, {_describe_comparison(expected.plan)}."
        )
    return facts


def _describe_comparison(published: str) -> str:
    return "which is the one you gave" if published else "which was compared with no published one"


def _list_server_claims(bundle: Bundle, expected: ExpectedValues) -> list[str]:
    if expected.key:
        key_provenance = "which is the one you expected"
    elif expected.commitment and bundle.opening:
        key_provenance = "which the commitment that you gave names"
    else:
        key_provenance = (
            "which is merely the bundle's own: anyone can make one. Give the server's as --key"
        )
    facts = [
        f"The bundle is signed with the key {bundle.key}, {key_provenance}.",
        f"No file has changed since the export at {bundle.export_time}: the answers are those "
        "that the server was given, and the report is the one that it wrote.",
    ]
    if bundle.plan_digest:
        facts.append(f"The plan was fixed at {bundle.audit.create_time}, before the first query.")
    if bundle.fingerprint.basis == BASIS_SEALED:
        facts.append("The controls were drawn at random.")
    if is_influence_significant(bundle.audit):
        facts.append(
            "The influence test's scores follow from the recorded answers, the owner's whole table "
            "and the line-up's roles. The bundle discloses neither that table nor those roles by "
            "record, so the scores were not recomputed, and the verdict rests on them."
        )
    elif bundle.audit.result.HasField("influence"):
        facts.append("The influence test gave the recorded p-value, which supports no finding.")
    return [*facts, "Whoever runs the server holds its key, so all this is their word."]


def _list_auditor_claims(bundle: Bundle) -> list[str]:
    audit = bundle.audit
    facts = [f"The suspect named {audit.suspect!r} gave these answers."]
    if audit.by_auditor:
        facts.append(f"The audit was opened with the auditor's token {audit.token_id}.")
    elif bundle.plan_digest:
        facts.append("The audit was opened with an owner's token, so this too is the owner's word.")
    return facts


def _list_owner_claims(bundle: Bundle) -> list[str]:
    fingerprint, facts = bundle.fingerprint, []
    if bundle.audit.recipients:
        facts.append("Each recipient was sent the copy made in its name, and no other.")
    elif fingerprint.basis == BASIS_DECLARED:
        facts.append("The controls were split off at random, as declared, and never shared.")
    elif fingerprint.basis == BASIS_SEALED:
        facts.append("The controls were never shared, before the sealing or since.")
    if fingerprint.independent:
        facts.append(
            f"The values of {format_values(list(fingerprint.independent))}, added after a release, "
            "are independent of which records went out."
        )
    if bundle.audit.independent_changes:
        facts.append(
            "Deletions and corrections did not depend on the release, as declared with "
            "`independent_changes`. A corrected record's query has its current values, which the "
            "commitment does not fix."
        )
    if fingerprint.HasField("base"):
        facts.append(
            f"The base model {fingerprint.base.name!r} gave the answers that stand for it, and "
            "owes nothing to which records were withheld."
        )
    return [*facts, "The parties are those that the report names."]


def _list_unproven_facts(bundle: Bundle) -> list[str]:
    facts = []
    if not bundle.key:
        facts.append(
            "The bundle is unsigned. Anyone who has held it could have changed the answers, the "
            "report, the suspect's name, the times, the settings or the query order."
        )
    if not bundle.plan_digest:
        facts.append(
            "The audit has no plan, as MeFA 0.1.0 made none. Nothing shows that the suspect's "
            "name, alpha, the recipients and the query order were fixed before the first query."
        )
    return facts


@dataclass(frozen=True)
class VerificationResult:
    """The result of a successful verification."""

    audit: Audit  # with the recomputed result
    commitment: str
    key: str  # the public key that signed the bundle, or empty
    plan_digest: str  # empty if the audit has no plan
    grounds: Attestations
    notes: list[str]  # what the bundle cannot prove


def verify_bundle(
    path: Path, published: str = "", key: str = "", plan: str = ""
) -> VerificationResult:
    """Verify the bundle at `path`, and recompute the audit's result from its answers.

    Args:
        path: The bundle's ZIP file.
        published: The dataset's published commitment in hexadecimal, or empty to skip this check.
        key: The server's public key in hexadecimal, or empty to skip this check.
        plan: The plan's published digest in hexadecimal, or empty to skip this check.

    Raises:
        PreconditionError: The bundle is unreadable or fails a check.
    """
    expected = ExpectedValues(published.lower(), key.lower(), plan.lower())
    try:
        bundle = unpack_bundle(path)
        _check_origin(bundle, expected)
        audit, notes = _recompute_audit(bundle)
        grounds = collect_attestations(bundle, expected)
    except PreconditionError:
        raise
    except Exception as error:  # An altered file can make its parser raise any exception.
        raise create_verification_error(
            f"it cannot be read ({type(error).__name__}: {error})"
        ) from None
    return VerificationResult(
        audit, bundle.commitment, bundle.key, bundle.plan_digest, grounds, notes
    )


def _check_origin(bundle: Bundle, expected: ExpectedValues) -> None:
    """Verify the bundle's key, commitment, plan and format against the expected values."""
    verify_condition(bundle.key or not expected.key, "it is unsigned, so no key vouches for it")
    verify_condition(expected.key in ("", bundle.key), "it is not signed with the expected key")
    verify_condition(
        expected.commitment in ("", bundle.commitment),
        "its commitment is not the published one. Each version of a dataset has its own",
    )
    verify_condition(expected.plan in ("", bundle.plan_digest), "its plan is not the published one")
    if bundle.opening:  # `verify_cell_opening` later checks its statement against the commitment.
        statement = bundle.opening.statement
        verify_condition(bundle.key, "its signature was removed")
        verify_condition(bundle.key == statement.public_key, "its key is not the one committed to")
        known_formats = [*EARLIER_EVIDENCE_FORMATS, EVIDENCE_FORMAT]
        is_format_current = known_formats.index(bundle.format) >= known_formats.index(
            statement.evidence_format
        )
        verify_condition(is_format_current, "its format is older than the one committed to")


def _recompute_audit(bundle: Bundle) -> tuple[Audit, list[str]]:
    """Verify the bundle's contents, and return the recomputed audit and notes on its limits."""
    claimed, fingerprint, files = bundle.audit, bundle.fingerprint, bundle.files
    verify_condition(
        0 < claimed.alpha <= MAX_ALPHA,
        f"its alpha of {claimed.alpha:g} is not in (0, {MAX_ALPHA}]",
    )
    opening = bundle.opening
    pool_metadata, arrays = (
        verify_cell_opening(bundle, opening) if opening else verify_record_opening(bundle)
    )
    verify_plan(bundle, pool_metadata)
    notes = verify_photos(bundle)
    skipped = bundle.get_flags(names.SKIPPED_FILE, len(pool_metadata.indices))
    discounted = skipped | bundle.get_flags(names.DISCOUNTED_FILE, len(pool_metadata.indices))
    parts = FingerprintArtifacts(fingerprint, arrays, files.__getitem__, pool_metadata)
    tests = SequentialTestFactory(parts, bundle.upgraded_orders, load_influence_test(bundle))
    answers = unpack_answers(files[names.ANSWERS_FILE], create_task(fingerprint.schema).width)
    test = tests.get_test(claimed, discounted if discounted.any() else None)
    records = test.order.records[: claimed.result.queries]
    verify_word_statistics(bundle, records[~skipped[records]])
    audit = replay_audit(claimed, fingerprint, test, answers)
    recomputed, recorded = (
        MessageToDict(each.result) | {"explanation": "", "notes": []} for each in (audit, claimed)
    )
    is_bound_lower = audit.result.share.lower_bound < claimed.result.share.lower_bound
    if arrays.control_share is None and is_bound_lower:
        recorded["share"] = MessageToDict(claimed.result.share) | {"lowerBound": 0}
        recomputed["share"] = MessageToDict(audit.result.share) | {"lowerBound": 0}
        notes.append(
            "A bundle of format 2 does not say what share of the line-up are controls, so it "
            f"cannot show that at least {claimed.result.share.lower_bound:.0%} of the queried "
            "members were used."
        )
    verify_condition(
        _are_close(recomputed, recorded), "the recorded answers do not give the recorded result"
    )
    return audit, notes


def _are_close(recomputed: object, recorded: object) -> bool:
    """Return whether two JSON values are equal, up to rounding differences between machines."""
    if isinstance(recomputed, dict) and isinstance(recorded, dict):
        return recomputed.keys() == recorded.keys() and all(
            _are_close(recomputed[key], recorded[key]) for key in recomputed
        )
    if isinstance(recomputed, list) and isinstance(recorded, list):
        return len(recomputed) == len(recorded) and all(
            map(_are_close, recomputed, recorded, strict=True)
        )
    if isinstance(recomputed, float) and isinstance(recorded, float):
        return math.isclose(recomputed, recorded, rel_tol=_RELATIVE_TOLERANCE)
    return recomputed == recorded
