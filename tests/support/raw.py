"""Calls to the gRPC API without the SDK's logic, as a client in another language makes them."""

import numpy as np
import pandas as pd

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import Predictions, Vectors


def call_rpc(client, method, request):
    return getattr(client._connection.audits, method)(request, metadata=client._connection.metadata)


def open_audit(client, fingerprint, **settings):
    request = pb.CreateAuditRequest(fingerprint_id=fingerprint.id, **settings)
    return call_rpc(client, "CreateAudit", request).audit


def download_queries(client, audit):
    """Return every unanswered query as a frame indexed by query id."""
    request = pb.ListQueriesRequest(audit_id=audit.id, page_size=300)
    return decode_pages(
        client._connection.iter_pages(client._connection.audits.ListQueries, request)
    )


def decode_pages(pages):
    frames = []
    for page in pages:
        columns = {
            c.name: list(c.numbers or c.integers or c.booleans or c.texts)
            for c in page.queries.columns
        }
        frames.append(pd.DataFrame(columns, index=list(page.queries.ids)))
    return pd.concat(frames)


def build_predictions(ids, probabilities):
    return Predictions(
        query_ids=list(ids), vectors=Vectors(probabilities=np.ravel(probabilities).tolist())
    )


def send_predictions(client, audit, *batches):
    """Sends each batch in a message of one stream, and returns the audit after each."""
    requests = [pb.AuthenticateRequest(audit_id=audit.id, predictions=[batch]) for batch in batches]
    return [response.audit for response in call_rpc(client, "Authenticate", iter(requests))]
