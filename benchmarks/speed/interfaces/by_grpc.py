"""The features through the generated stubs alone, with queries as typed values."""

import queue
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from benchmarks.speed.interfaces import guesser, memoriser
from mefa.v1 import authentication_pb2 as audits
from mefa.v1 import (
    authentication_pb2_grpc,
    datasets_pb2,
    evaluation_pb2,
    evaluation_pb2_grpc,
    fingerprints_pb2_grpc,
    jobs_pb2,
    jobs_pb2_grpc,
)
from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.predictions_pb2 import Numbers, Predictions, Queries, TokenScores
from tests.support import raw
from tests.support.servers import Server

_CSV = datasets_pb2.Source(format=datasets_pb2.FILE_FORMAT_DELIMITED, label_name="y")
_PHOTO_DIRECTORY = datasets_pb2.Source(format=datasets_pb2.FILE_FORMAT_PHOTO_FOLDER)
_FORMATS = {".csv": _CSV.format, ".xlsx": datasets_pb2.FILE_FORMAT_EXCEL}


def _read_chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(lambda: opened.read(2**20), b"")


def _save(file: Path, responses: Iterable[Any]) -> None:
    file.write_bytes(b"".join(response.chunk for response in responses))


class GrpcInterface:
    def __init__(self, server: Server, data: str) -> None:
        channel = grpc.insecure_channel(server.address)
        self._token: Any = {"metadata": [("authorization", f"Bearer {server.token}")]}
        self._data = fingerprints_pb2_grpc.FingerprintServiceStub(channel)
        self._audits = authentication_pb2_grpc.AuthenticationServiceStub(channel)
        self._evaluations = evaluation_pb2_grpc.EvaluationServiceStub(channel)
        self._jobs = jobs_pb2_grpc.JobServiceStub(channel)
        self._suspect = getattr(guesser, data)

    def _wait_for_job(self, job: jobs_pb2.Job) -> str:
        *_, last = self._jobs.WatchJob(jobs_pb2.WatchJobRequest(id=job.id), **self._token)
        assert last.job.state == jobs_pb2.JOB_STATE_SUCCEEDED, last.job.failure
        return last.job.resource_id

    def _build_predictions(self, queries: Queries) -> Any:
        ids = queries.ids
        if self._suspect is guesser.california:
            return Predictions(query_ids=ids, numbers=Numbers(values=self._suspect(ids)))
        if self._suspect is not guesser.corpus:
            return raw.build_predictions(ids, self._suspect(ids))
        scores = TokenScores()
        texts = [text for each in queries.columns if each.name == "text" for text in each.texts]
        for tokens, values in self._suspect(texts):
            scores.MergeFrom(
                TokenScores(counts=[len(tokens)], tokens=tokens, log_probabilities=values)
            )
        return Predictions(query_ids=ids, token_scores=scores)

    def _open_audit(self, fingerprint: str, budget: int, trace: bool) -> str:
        request = audits.CreateAuditRequest(
            fingerprint_id=fingerprint, max_queries=budget, skip_probes=True, trace=trace
        )
        return self._audits.CreateAudit(request, **self._token).audit.id

    def seal(self, data: Path) -> str:
        source = _CSV if data.is_file() else _PHOTO_DIRECTORY
        data = data if data.is_file() else Path(shutil.make_archive(str(data), "tar", data))
        header = pb.SealHeader(
            source=source, fraction=0.25, size=data.stat().st_size, new_records=True
        )
        requests = [pb.SealDatasetRequest(header=header)]
        requests += [pb.SealDatasetRequest(chunk=chunk) for chunk in _read_chunks(data)]
        return self._data.SealDataset(iter(requests), **self._token).dataset.id

    def register(self, members: Path, controls: Path) -> None:
        size = members.stat().st_size + controls.stat().st_size
        header = pb.RegisterHeader(members=_CSV, controls=_CSV, random_split=True, size=size)
        requests = [pb.RegisterDatasetRequest(header=header)]
        requests += [
            pb.RegisterDatasetRequest(members_chunk=each) for each in _read_chunks(members)
        ]
        requests += [
            pb.RegisterDatasetRequest(controls_chunk=each) for each in _read_chunks(controls)
        ]
        self._wait_for_job(self._data.RegisterDataset(iter(requests), **self._token).job)

    def release(self, dataset: str, file: Path) -> None:
        request = pb.DownloadReleaseRequest(
            dataset_id=dataset, format=_FORMATS[file.suffix], recipient="acme"
        )
        _save(file, self._data.DownloadRelease(request, **self._token))

    def fingerprint(self, dataset: str, **settings: Any) -> str:
        request = pb.GenerateFingerprintRequest(dataset_id=dataset, **settings)
        return self._wait_for_job(self._data.GenerateFingerprint(request, **self._token).job)

    def fingerprint_language(self, dataset: str) -> str:
        return self.fingerprint(dataset, task=datasets_pb2.TASK_LANGUAGE, columns=["text"])

    def fingerprint_paper(self, dataset: str) -> None:
        self.fingerprint(dataset, method=pb.METHOD_PAPER, settings_per_family=1)

    def fingerprint_ownership(self, dataset: str) -> None:
        pages = self._data.DownloadPool(pb.DownloadPoolRequest(dataset_id=dataset), **self._token)
        pool = raw.decode_pages(pages)
        own = [raw.build_predictions(pool.index, memoriser.predict(pool))]
        self.fingerprint(dataset, method=pb.METHOD_OWNERSHIP, own_predictions=own)

    def audit(self, fingerprint: str, budget: int, trace: bool) -> str:
        audit, requests = self._open_audit(fingerprint, budget, trace), queue.SimpleQueue[Any]()
        requests.put(audits.AuthenticateRequest(audit_id=audit, next_queries=budget))
        for reply in self._audits.Authenticate(iter(requests.get, None), **self._token):
            answers = [self._build_predictions(reply.queries)]
            next_request = audits.AuthenticateRequest(predictions=answers, next_queries=budget)
            requests.put(next_request if reply.queries.ids else None)
        return audit

    def write_queries(self, fingerprint: str, budget: int, file: Path) -> str:
        request = audits.ListQueriesRequest(audit_id=self._open_audit(fingerprint, budget, False))
        while token := self._audits.ListQueries(request, **self._token).next_page_token:
            request.page_token = token
        return request.audit_id

    def read_answers(self, audit: str, file: Path) -> None:
        rows = np.loadtxt(file, delimiter=",", skiprows=1)
        answers = raw.build_predictions(rows[:, 0].astype(int), rows[:, 1:])
        request = audits.AuthenticateRequest(audit_id=audit, predictions=[answers])
        list(self._audits.Authenticate(iter([request]), **self._token))

    def save_report(self, audit: str, file: Path) -> None:
        request = audits.DownloadReportRequest(audit_id=audit)
        _save(file, self._audits.DownloadReport(request, **self._token))

    def save_evidence(self, audit: str, file: Path) -> None:
        request = audits.ExportEvidenceRequest(audit_id=audit, disclose_controls=True)
        _save(file, self._audits.ExportEvidence(request, **self._token))

    def evaluate(self, dataset: str) -> None:
        settings = evaluation_pb2.EvaluationSettings(dataset_id=dataset, epsilons=[1, 8])
        request = evaluation_pb2.CreateEvaluationRequest(settings=settings)
        self._wait_for_job(self._evaluations.CreateEvaluation(request, **self._token).job)

    def evaluate_model(self, members: Path, others: Path) -> None:
        header = evaluation_pb2.ModelEvaluationHeader(
            members=_CSV,
            non_members=_CSV,
            size=members.stat().st_size + others.stat().st_size,
            settings=evaluation_pb2.ModelSettings(skip_probes=True),
        )

        def upload(kind: Any) -> Iterator[Any]:
            yield kind(header=header)
            yield from (kind(members_chunk=each) for each in _read_chunks(members))
            yield from (kind(non_members_chunk=each) for each in _read_chunks(others))

        plan = upload(evaluation_pb2.PlanModelEvaluationRequest)
        requests = list(upload(submit := evaluation_pb2.SubmitModelEvaluationRequest))
        for part in self._evaluations.PlanModelEvaluation(plan, **self._token):
            if part.queries.ids:
                answers = evaluation_pb2.ModelPredictions(
                    predictions=self._build_predictions(part.queries)
                )
                requests.append(submit(model=answers))
        self._wait_for_job(
            self._evaluations.SubmitModelEvaluation(iter(requests), **self._token).job
        )

    def list_audits(self) -> None:
        self._audits.ListAudits(audits.ListAuditsRequest(), **self._token)

    def delete(self, dataset: str) -> None:
        self._data.DeleteDataset(pb.DeleteDatasetRequest(id=dataset), **self._token)
