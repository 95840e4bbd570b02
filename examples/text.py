"""Audits a text classifier: `python examples/text.py FILE.csv`, with columns text and label."""

import sys
import tempfile

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import mefa

with tempfile.TemporaryDirectory() as store, mefa.Client.local(store) as client:
    dataset = client.seal(sys.argv[1], label="label")
    release = dataset.release()

    # Whoever gets the release trains on it. A transformers pipeline is audited in the same way.
    thief = make_pipeline(TfidfVectorizer(), LogisticRegression(alpha=0.1))
    thief.fit(release["text"], release["label"])

    result = client.audit(client.fingerprint(dataset), thief)
    print(result.verdict.name, result.explanation)
