"""Audits a guilty and an innocent model against a running container, for `.ci/check-images`."""

import sys
import tempfile
from pathlib import Path

import mefa
from tests.support.data import make_customers, train_model


def main(address):
    with mefa.Client(address) as client, tempfile.TemporaryDirectory() as directory:
        dataset = client.seal(make_customers(3_000, 0), label="plan")
        fingerprint = (client.list_fingerprints() or [client.fingerprint(dataset)])[0]
        result = client.audit(fingerprint, train_model(dataset.release()))
        assert result.verdict is mefa.Verdict.TRAINED
        result.save_report(Path(directory, "report.html"))
        innocent = client.audit(fingerprint, train_model(make_customers(3_000, 1)), alpha=1e-6)
        assert innocent.verdict is mefa.Verdict.NO_EVIDENCE


if __name__ == "__main__":
    main(sys.argv[1])
