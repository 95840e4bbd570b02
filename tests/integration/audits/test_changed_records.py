"""Changed records count as missing, and reducing another version's power requires consent."""

import uuid
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa import Basis, Verdict
from tests.support.data import FAMILIES, make_customers
from tests.support.recording import RecordingSuspect, verify_evidence
from tests.support.released.suspects import build_memorizer, guesser

pytestmark = pytest.mark.slow

ROW_COUNT, CHANGED_COUNT = 800, 24
FULL_BUDGET = {"max_queries": 2_000, "stop_early": False}
NO_FALSE_POSITIVE = {"alpha": 1e-7}


def build_table(seed):
    """The first CHANGED_COUNT rows are the only ones with `tier` "legacy"."""
    indices = np.arange(ROW_COUNT)
    tiers = np.where(indices < CHANGED_COUNT, "legacy", np.where(indices % 2, "odd", "even"))
    return make_customers(ROW_COUNT, seed).assign(
        id=[f"C{index:05}" for index in indices],
        email=[f"{index}@example.org" for index in indices],
        tier=pd.Categorical(tiers),
    )


def overwrite_values(table):
    """Overwrite `tier` in the first CHANGED_COUNT rows, and `email` in half of those and more."""
    changed = table.assign(tier=pd.Categorical(table["tier"].astype(str).replace("legacy", "odd")))
    changed.loc[CHANGED_COUNT // 2 : CHANGED_COUNT * 3 // 2 - 1, "email"] = "redacted"
    return changed


def seal_versions(client, first, second):
    """Return both versions, and a thief of the first one's release."""
    original = client.seal(first, label="plan", key="id", name="accounts", withhold=0.25)
    thief = build_memorizer(original.release())
    return original, client.seal(second, name="accounts"), thief


def assert_queries_are_rows_of(table, suspect):
    """Assert that each query is a row of `table`, and lists no category that `table` lacks."""
    queries = suspect.queries
    assert len(queries.astype({"tier": str}).merge(table.astype({"tier": str}))) == len(queries)
    for batch in suspect.batches:
        assert set(batch["tier"].cat.categories) <= set(table["tier"])


def find_notes(resource, text):
    return [note for note in resource.notes if text in note]


@pytest.fixture(scope="module")
def overwritten(server):
    """Version 2 overwrites values, and its audit had consent to take power from version 1."""
    first, tenant = build_table(310), uuid.uuid4().hex
    second = overwrite_values(first)
    with mefa.Client(server.address, token=server.create_tenant_token(tenant)) as client:
        original, current, thief = seal_versions(client, first, second)
        fingerprints = [client.fingerprint(each, families=FAMILIES) for each in (original, current)]
        audit_before = client.audit(fingerprints[0], thief, **FULL_BUDGET)
        with pytest.raises(mefa.RefusedError) as refusal:
            client.audit(fingerprints[1], thief, **FULL_BUDGET)
        audits_after_refusal = client.list_audits()
        suspect = RecordingSuspect(thief)
        audit = client.audit(fingerprints[1], suspect, allow_power_loss=True, **FULL_BUDGET)
        yield SimpleNamespace(
            client=client,
            tenant=tenant,
            table=second,
            original=original,
            fingerprints=fingerprints,
            thief=thief,
            audit_before=audit_before,
            refusal=str(refusal.value),
            audits_after_refusal=audits_after_refusal,
            suspect=suspect,
            audit=audit,
        )


def test_overwritten_records_are_not_sent_and_count_against_a_conviction(overwritten, tmp_path):
    audit, changed = overwritten.audit, overwritten.table[: CHANGED_COUNT * 3 // 2]
    assert_queries_are_rows_of(overwritten.table, overwritten.suspect)
    assert overwritten.suspect.queries.merge(changed, on=["a", "b"]).empty
    assert audit.verdict is Verdict.TRAINED
    assert find_notes(audit, "this version has deleted or changed them")
    verify_evidence(overwritten.client, audit, tmp_path)


def test_an_audit_that_reduces_another_versions_power_needs_consent(overwritten):
    assert "allow_power_loss=True" in overwritten.refusal
    assert [each.id for each in overwritten.audits_after_refusal] == [overwritten.audit_before.id]
    assert overwritten.audit.message.allow_power_loss


def test_an_auditor_cannot_consent(server, overwritten):
    token = server.create_tenant_token(overwritten.tenant, "auditor")
    with mefa.Client(server.address, token=token) as auditor:
        fingerprint_id = overwritten.fingerprints[0].id
        with pytest.raises(mefa.AccessError, match="needs an owner's token"):
            auditor.audit(fingerprint_id, guesser, allow_power_loss=True)


def test_the_other_version_gets_a_note_about_the_power_loss(overwritten, tmp_path):
    client, fingerprint = overwritten.client, overwritten.fingerprints[0]
    assert not find_notes(fingerprint, "Audits of other versions")
    assert not find_notes(overwritten.audit_before, "counted against")
    [listed] = (each for each in client.list_fingerprints() if each.id == fingerprint.id)
    for each in (client.get_fingerprint(fingerprint.id), listed):
        assert len(find_notes(each, "Audits of other versions have skipped")) == 1
    audit = client.audit(fingerprint, overwritten.thief, **FULL_BUDGET)
    assert audit.verdict is Verdict.TRAINED
    assert find_notes(audit, "an audit of another version skipped them")
    verify_evidence(client, audit, tmp_path)


def test_a_result_from_before_the_power_loss_is_unchanged(overwritten, tmp_path):
    audit = overwritten.client.get_audit(overwritten.audit_before.id)
    assert audit.message.result == overwritten.audit_before.message.result
    verify_evidence(overwritten.client, audit, tmp_path)


def test_a_raised_budget_that_reduces_power_needs_consent(owner):
    table = build_table(311)
    original, current, _ = seal_versions(owner, table, table[40:])
    fingerprint = owner.fingerprint(current, families=FAMILIES)
    # With no other version stored, the first audit takes power from none.
    owner.delete(original)
    audit = owner.audit(fingerprint, guesser, max_queries=100, **NO_FALSE_POSITIVE)
    owner.seal(table, name="accounts")
    with pytest.raises(mefa.RefusedError, match="allow_power_loss=True"):
        owner.audit(fingerprint, guesser, resume=audit, max_queries=2_000)
    assert owner.get_audit(audit.id).message.max_queries == 100
    raised = owner.audit(
        fingerprint, guesser, resume=audit, max_queries=2_000, allow_power_loss=True
    )
    assert raised.queries == fingerprint.queries


def test_a_corrected_label_or_unqueried_column_does_not_count_as_a_change(owner, tmp_path):
    table = build_table(312)
    corrected = overwrite_values(table)
    corrected.loc[:59, "plan"] = "gold"
    _, current, thief = seal_versions(owner, table, corrected)
    fingerprint = owner.fingerprint(current, columns=list("abc"), families=FAMILIES)
    suspect = RecordingSuspect(thief)
    audit = owner.audit(fingerprint, suspect, **FULL_BUDGET)
    assert audit.verdict is Verdict.TRAINED
    assert not find_notes(audit, "counted against")
    assert not suspect.queries.merge(table[:CHANGED_COUNT]).empty
    relabelled = table[CHANGED_COUNT * 3 // 2 : 60].query("plan != 'gold'")
    assert not suspect.queries.merge(relabelled).empty
    verify_evidence(owner, audit, tmp_path)


@pytest.fixture(scope="module")
def declared(server):
    """Version 2 is half of version 1, with overwritten values, and declares them independent."""
    first = build_table(313)
    second = overwrite_values(first)[: ROW_COUNT // 2]
    with server.create_tenant_client() as client:
        _, current, thief = seal_versions(client, first, second)
        fingerprint = client.fingerprint(current, independent_changes=True, families=FAMILIES)
        suspect = RecordingSuspect(thief)
        yield SimpleNamespace(
            client=client,
            table=second,
            current=current,
            fingerprint=fingerprint,
            suspect=suspect,
            audit=client.audit(fingerprint, suspect, **FULL_BUDGET),
        )


def test_a_version_with_half_the_records_needs_independent_changes(declared):
    with pytest.raises(mefa.RefusedError, match="independent_changes=True"):
        declared.client.fingerprint(declared.current, families=FAMILIES)


def test_independent_changes_send_current_values_without_penalty(declared):
    assert_queries_are_rows_of(declared.table, declared.suspect)
    assert "redacted" in set(declared.suspect.queries["email"])
    assert declared.audit.verdict is Verdict.TRAINED
    assert not find_notes(declared.audit, "counted against")


def test_the_result_report_and_bundle_name_the_declaration(declared, tmp_path):
    audit = declared.audit
    assert audit.message.independent_changes
    assert "deletions and corrections to be independent" in audit.explanation
    report = audit.save_report(tmp_path / "report.html").read_text()
    assert "declared that deletions and corrections" in report
    grounds = verify_evidence(declared.client, audit, tmp_path).grounds
    assert any("`independent_changes`" in fact for fact in grounds.owner)


def test_independent_changes_do_not_convict_an_innocent_model(declared):
    audit = declared.client.audit(declared.fingerprint, guesser, **NO_FALSE_POSITIVE)
    assert audit.verdict is Verdict.NO_EVIDENCE
    assert "declared independent" in audit.explanation


@pytest.fixture(scope="module")
def shops(server):
    """A dataset in which most values of `shop` are rare."""
    numbers = np.random.default_rng(314).integers(200, size=600)
    table = make_customers(600, 314).assign(shop=[f"S{number}" for number in numbers])
    with server.create_tenant_client() as client:
        dataset = client.seal(table, label="plan", withhold=0.25)
        yield SimpleNamespace(client=client, table=table, dataset=dataset)


def test_a_no_evidence_explanation_names_the_masked_columns(shops):
    fingerprint = shops.client.fingerprint(shops.dataset, families=FAMILIES)
    suspect = RecordingSuspect(guesser)
    audit = shops.client.audit(fingerprint, suspect, **NO_FALSE_POSITIVE)
    assert (audit.verdict, audit.basis) == (Verdict.NO_EVIDENCE, Basis.SEALED)
    assert len(suspect.queries.merge(shops.table)) < len(suspect.queries)
    assert "rare values of 'shop'" in audit.explanation
    assert "mask_rare_values=False" in audit.explanation


def test_unmasked_queries_give_at_most_suspected(shops, tmp_path):
    fingerprint = shops.client.fingerprint(shops.dataset, mask_rare_values=False, families=FAMILIES)
    suspect = RecordingSuspect(build_memorizer(shops.dataset.release()))
    audit = shops.client.audit(fingerprint, suspect)
    assert (audit.verdict, audit.basis) == (Verdict.SUSPECTED, Basis.UNMASKED)
    assert audit.p_value <= audit.alpha
    assert len(suspect.queries.merge(shops.table)) == len(suspect.queries)
    assert "rare values of" in audit.save_report(tmp_path / "report.html").read_text()
    verify_evidence(shops.client, audit, tmp_path)
