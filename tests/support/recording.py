"""Suspects that record their queries, and checks that several audit tests share."""

import pandas as pd
import pytest

import mefa
from mefa import Verdict
from mefa_server.evidence.verification import verify_bundle

# Innocent models are audited at this level, so that no draw of the roles fails a test.
TINY_ALPHA = 1e-7


class RecordingSuspect:
    """Wraps `predict` and records each batch. It raises after `call_limit` batches."""

    def __init__(self, predict, call_limit=None):
        self.predict_batch, self.call_limit, self.batches = predict, call_limit, []

    def __call__(self, rows):
        if len(self.batches) == self.call_limit:
            raise ValueError(f"call_limit of {self.call_limit} reached")
        self.batches.append(rows)
        return self.predict_batch(rows)

    @property
    def queries(self):
        return pd.concat(self.batches, ignore_index=True)


def start_unfinished_audit(client, fingerprint, predict, **options):
    """Return an audit whose suspect failed after its first batch."""
    with pytest.raises(mefa.SuspectError) as raised:
        client.audit(fingerprint, RecordingSuspect(predict, call_limit=1), **options)
    return client.get_audit(raised.value.audit_id)


def verify_evidence(client, audit, directory):
    """Export the bundle of `audit`, assert that it verifies, and return the verification."""
    path = audit.save_evidence(directory / f"{audit.id}.zip", disclose_controls=True)
    commitment = client.get_dataset(audit.message.dataset_id).commitment
    verified = verify_bundle(path, commitment, client.public_key(), audit.plan_digest)
    assert verified.audit.result.verdict == audit.message.result.verdict
    return verified


def assert_only_treated_differently(result):
    assert result.verdict is Verdict.SUSPECTED
    assert result.difference_p_value <= result.alpha < result.p_value
    assert "to honour an opt-out, or be hiding" in result.explanation
    assert result.share_lower_bound is None
