"""Defines the gRPC servicers, which delegate each method to a feature package.

The methods are documented in `protos/`. `RequestInterceptor` has already authenticated each call
and resolved its names to ids.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial

from mefa.v1 import authentication_pb2, evaluation_pb2, fingerprints_pb2, jobs_pb2, monitors_pb2
from mefa.v1.datasets_pb2 import Dataset, Delivery
from mefa.v1.file_traces_pb2 import TraceFileRequest, TraceFileResponse
from mefa_server.audits import report
from mefa_server.audits import requests as audits
from mefa_server.audits.base_models import check_base_model
from mefa_server.audits.requests import confirm_suspect
from mefa_server.audits.session import AuditStream, StreamMessage, StreamProcessor
from mefa_server.datasets import releases, uploads
from mefa_server.datasets.resources import delete_dataset
from mefa_server.erasure import erase_records
from mefa_server.errors import IdleTimeoutError
from mefa_server.evidence import export as evidence
from mefa_server.file_traces.requests import trace_file
from mefa_server.fingerprints import loading
from mefa_server.fingerprints import requests as fingerprints
from mefa_server.jobs import lifecycle
from mefa_server.methods.ownership import stream_pool_queries
from mefa_server.monitors import requests as monitors
from mefa_server.monitors.leases import RENEWAL_INTERVAL_SECONDS
from mefa_server.monitors.session import RoundSession
from mefa_server.pools.losses import add_loss_notes
from mefa_server.privacy.evaluations import requests as evaluations
from mefa_server.privacy.evaluations.model_requests import (
    plan_model_evaluation,
    submit_model_evaluation,
)
from mefa_server.rpc.interceptor import (
    ANSWER_COUNTER,
    ServicerContext,
    current_caller,
    get_current_tenant,
    redact_for_caller,
)
from mefa_server.rpc.scheduling import Batcher, TenantScheduler
from mefa_server.rpc.transfers import TransferManager
from mefa_server.storage.credentials import get_public_key
from mefa_server.storage.store import Store

_MODEL_EVALUATION_PARTS = ("members_chunk", "non_members_chunk")

# WatchJob polls the catalogue, because the job may be running on another replica.
_POLL_SECONDS = 0.1
_MAX_POLLS_PER_SECOND = 100  # across all WatchJob calls of one tenant


class FingerprintService:
    """The servicer for datasets, releases and fingerprints."""

    def __init__(
        self, store: Store, transfers: TransferManager, wake_jobs: Callable[[], None]
    ) -> None:
        self._store, self._transfers, self._wake_jobs = store, transfers, wake_jobs

    async def SealDataset(
        self, requests: AsyncIterator[fingerprints_pb2.SealDatasetRequest], context: ServicerContext
    ) -> fingerprints_pb2.SealDatasetResponse:
        response: fingerprints_pb2.SealDatasetResponse = await self._transfers.process_upload(
            uploads.seal_dataset, requests, "chunk"
        )
        if response.HasField("job"):
            self._wake_jobs()
        return response

    async def RegisterDataset(
        self,
        requests: AsyncIterator[fingerprints_pb2.RegisterDatasetRequest],
        context: ServicerContext,
    ) -> fingerprints_pb2.RegisterDatasetResponse:
        parts = "members_chunk", "controls_chunk"
        job = await self._transfers.process_upload(uploads.register_dataset, requests, *parts)
        self._wake_jobs()
        return fingerprints_pb2.RegisterDatasetResponse(job=job)

    def GetDataset(
        self, request: fingerprints_pb2.GetDatasetRequest, context: ServicerContext
    ) -> fingerprints_pb2.GetDatasetResponse:
        return fingerprints_pb2.GetDatasetResponse(
            dataset=self._store.get(get_current_tenant(), Dataset, request.id)
        )

    def ListDatasets(
        self, request: fingerprints_pb2.ListDatasetsRequest, context: ServicerContext
    ) -> fingerprints_pb2.ListDatasetsResponse:
        page, page_token = self._store.list_page(get_current_tenant(), Dataset, request)
        return fingerprints_pb2.ListDatasetsResponse(datasets=page, next_page_token=page_token)

    def DeleteDataset(
        self, request: fingerprints_pb2.DeleteDatasetRequest, context: ServicerContext
    ) -> fingerprints_pb2.DeleteDatasetResponse:
        notes = delete_dataset(self._store, get_current_tenant(), request)
        loading.evict_stale_fingerprints(self._store)
        self._wake_jobs()
        return fingerprints_pb2.DeleteDatasetResponse(notes=notes)

    def EraseRecords(
        self, request: fingerprints_pb2.EraseRecordsRequest, context: ServicerContext
    ) -> fingerprints_pb2.EraseRecordsResponse:
        notes = erase_records(self._store, get_current_tenant(), request)
        loading.evict_stale_fingerprints(self._store)
        return fingerprints_pb2.EraseRecordsResponse(notes=notes)

    def DownloadRelease(
        self, request: fingerprints_pb2.DownloadReleaseRequest, context: ServicerContext
    ) -> AsyncIterator[fingerprints_pb2.DownloadReleaseResponse]:
        return self._transfers.stream_file(
            fingerprints_pb2.DownloadReleaseResponse, releases.release_dataset, request
        )

    def ListDeliveries(
        self, request: fingerprints_pb2.ListDeliveriesRequest, context: ServicerContext
    ) -> fingerprints_pb2.ListDeliveriesResponse:
        page, page_token = self._store.list_page(
            get_current_tenant(), Delivery, request, request.dataset_id
        )
        return fingerprints_pb2.ListDeliveriesResponse(deliveries=page, next_page_token=page_token)

    async def TraceFile(
        self, requests: AsyncIterator[TraceFileRequest], context: ServicerContext
    ) -> TraceFileResponse:
        trace = await self._transfers.process_upload(trace_file, requests, "chunk")
        return TraceFileResponse(trace=trace)

    def ExportDataset(
        self, request: fingerprints_pb2.ExportDatasetRequest, context: ServicerContext
    ) -> AsyncIterator[fingerprints_pb2.ExportDatasetResponse]:
        return self._transfers.stream_file(
            fingerprints_pb2.ExportDatasetResponse, releases.export_dataset, request
        )

    def DownloadPool(
        self, request: fingerprints_pb2.DownloadPoolRequest, context: ServicerContext
    ) -> AsyncIterator[fingerprints_pb2.DownloadPoolResponse]:
        return self._transfers.stream_messages(stream_pool_queries, request)

    def GenerateFingerprint(
        self, request: fingerprints_pb2.GenerateFingerprintRequest, context: ServicerContext
    ) -> fingerprints_pb2.GenerateFingerprintResponse:
        job = fingerprints.submit_fingerprint_job(
            self._store, get_current_tenant(), request, check_base_model
        )
        self._wake_jobs()
        threading.Thread(target=loading.import_scipy).start()  # Preload for the first audit.
        return fingerprints_pb2.GenerateFingerprintResponse(job=job)

    def GetFingerprint(
        self, request: fingerprints_pb2.GetFingerprintRequest, context: ServicerContext
    ) -> fingerprints_pb2.GetFingerprintResponse:
        fingerprint = self._store.get(
            get_current_tenant(), fingerprints_pb2.Fingerprint, request.id
        )
        add_loss_notes(self._store, get_current_tenant(), [fingerprint])
        return fingerprints_pb2.GetFingerprintResponse(fingerprint=fingerprint)

    def ListFingerprints(
        self, request: fingerprints_pb2.ListFingerprintsRequest, context: ServicerContext
    ) -> fingerprints_pb2.ListFingerprintsResponse:
        with self._store.read(get_current_tenant()) as catalogue:
            page, page_token = catalogue.list_page(
                fingerprints_pb2.Fingerprint, request, request.dataset_id, redact=redact_for_caller
            )
        add_loss_notes(self._store, get_current_tenant(), page)
        return fingerprints_pb2.ListFingerprintsResponse(
            fingerprints=page, next_page_token=page_token
        )

    def DeleteFingerprint(
        self, request: fingerprints_pb2.DeleteFingerprintRequest, context: ServicerContext
    ) -> fingerprints_pb2.DeleteFingerprintResponse:
        self._store.delete(get_current_tenant(), fingerprints_pb2.Fingerprint, request.id)
        loading.evict_stale_fingerprints(self._store)
        return fingerprints_pb2.DeleteFingerprintResponse()

    def DownloadModel(
        self, request: fingerprints_pb2.DownloadModelRequest, context: ServicerContext
    ) -> AsyncIterator[fingerprints_pb2.DownloadModelResponse]:
        return self._transfers.stream_file(
            fingerprints_pb2.DownloadModelResponse, fingerprints.get_model_file, request
        )


class AuthenticationService:
    """The servicer for audits, their queries and answers, reports and evidence."""

    def __init__(
        self,
        store: Store,
        transfers: TransferManager,
        scheduler: TenantScheduler,
        streams: StreamProcessor,
    ) -> None:
        self._store, self._transfers = store, transfers
        self._scheduler, self._streams = scheduler, streams
        self._batchers: dict[
            str, Batcher[StreamMessage, authentication_pb2.AuthenticateResponse]
        ] = {}

    def CreateAudit(
        self, request: authentication_pb2.CreateAuditRequest, context: ServicerContext
    ) -> authentication_pb2.CreateAuditResponse:
        return authentication_pb2.CreateAuditResponse(
            audit=audits.create_audit(self._store, current_caller.get(), request)
        )

    def GetAudit(
        self, request: authentication_pb2.GetAuditRequest, context: ServicerContext
    ) -> authentication_pb2.GetAuditResponse:
        return authentication_pb2.GetAuditResponse(
            audit=self._store.get(get_current_tenant(), authentication_pb2.Audit, request.id)
        )

    def ListAudits(
        self, request: authentication_pb2.ListAuditsRequest, context: ServicerContext
    ) -> authentication_pb2.ListAuditsResponse:
        scope = current_caller.get().audit_scope
        with self._store.read(get_current_tenant()) as catalogue:
            page, page_token = catalogue.list_page(
                authentication_pb2.Audit,
                request,
                request.dataset_id,
                token_id=scope,
                redact=redact_for_caller,
            )
        return authentication_pb2.ListAuditsResponse(audits=page, next_page_token=page_token)

    def RaiseBudget(
        self, request: authentication_pb2.RaiseBudgetRequest, context: ServicerContext
    ) -> authentication_pb2.RaiseBudgetResponse:
        audit = audits.raise_budget(self._store, current_caller.get(), request)
        return authentication_pb2.RaiseBudgetResponse(audit=audit)

    def DeleteAudit(
        self, request: authentication_pb2.DeleteAuditRequest, context: ServicerContext
    ) -> authentication_pb2.DeleteAuditResponse:
        self._store.delete(get_current_tenant(), authentication_pb2.Audit, request.id)
        return authentication_pb2.DeleteAuditResponse()

    def ListQueries(
        self, request: authentication_pb2.ListQueriesRequest, context: ServicerContext
    ) -> authentication_pb2.ListQueriesResponse:
        return audits.list_queries(self._store, get_current_tenant(), request)

    def ConfirmSuspect(
        self, request: authentication_pb2.ConfirmSuspectRequest, context: ServicerContext
    ) -> authentication_pb2.ConfirmSuspectResponse:
        return confirm_suspect(self._store, get_current_tenant(), request)

    def GetPublicKey(
        self, request: authentication_pb2.GetPublicKeyRequest, context: ServicerContext
    ) -> authentication_pb2.GetPublicKeyResponse:
        with self._store.database.read() as connection:
            return authentication_pb2.GetPublicKeyResponse(public_key=get_public_key(connection))

    async def Authenticate(
        self,
        requests: AsyncIterator[authentication_pb2.AuthenticateRequest],
        context: ServicerContext,
    ) -> AsyncIterator[authentication_pb2.AuthenticateResponse]:
        stream = AuditStream(get_current_tenant())
        if stream.tenant not in self._batchers:
            process_batch = partial(
                self._scheduler.run_blocking, stream.tenant, self._streams.process_messages
            )
            self._batchers[stream.tenant] = Batcher(process_batch)
        try:
            async for request in requests:
                response = await self._batchers[stream.tenant].submit((stream, request))
                ANSWER_COUNTER.inc(sum(len(part.query_ids) for part in request.predictions))
                del request  # Free the message, because the stream may now be idle for an hour.
                yield response
        finally:
            self._streams.pop_session(stream)

    def DownloadReport(
        self, request: authentication_pb2.DownloadReportRequest, context: ServicerContext
    ) -> AsyncIterator[authentication_pb2.DownloadReportResponse]:
        return self._transfers.stream_file(
            authentication_pb2.DownloadReportResponse, report.download_report, request
        )

    def ExportEvidence(
        self, request: authentication_pb2.ExportEvidenceRequest, context: ServicerContext
    ) -> AsyncIterator[authentication_pb2.ExportEvidenceResponse]:
        return self._transfers.stream_file(
            authentication_pb2.ExportEvidenceResponse, evidence.export_evidence, request
        )


class MonitorService:
    """The servicer for monitors, their rounds and their alerts."""

    def __init__(self, store: Store, scheduler: TenantScheduler, streams: StreamProcessor) -> None:
        self._store, self._scheduler, self._streams = store, scheduler, streams

    def ApplyMonitor(
        self, request: monitors_pb2.ApplyMonitorRequest, context: ServicerContext
    ) -> monitors_pb2.ApplyMonitorResponse:
        monitor = monitors.apply_monitor(self._store, current_caller.get(), request)
        return monitors_pb2.ApplyMonitorResponse(monitor=monitor)

    def GetMonitor(
        self, request: monitors_pb2.GetMonitorRequest, context: ServicerContext
    ) -> monitors_pb2.GetMonitorResponse:
        monitor = self._store.get(get_current_tenant(), monitors_pb2.Monitor, request.id)
        return monitors_pb2.GetMonitorResponse(monitor=monitor)

    def ListMonitors(
        self, request: monitors_pb2.ListMonitorsRequest, context: ServicerContext
    ) -> monitors_pb2.ListMonitorsResponse:
        scope = current_caller.get().audit_scope
        with self._store.read(get_current_tenant()) as catalogue:
            page, page_token = catalogue.list_page(
                monitors_pb2.Monitor, request, request.dataset_id, token_id=scope
            )
        return monitors_pb2.ListMonitorsResponse(monitors=page, next_page_token=page_token)

    def DeleteMonitor(
        self, request: monitors_pb2.DeleteMonitorRequest, context: ServicerContext
    ) -> monitors_pb2.DeleteMonitorResponse:
        self._store.delete(get_current_tenant(), monitors_pb2.Monitor, request.id)
        return monitors_pb2.DeleteMonitorResponse()

    async def RunRound(
        self, requests: AsyncIterator[monitors_pb2.RunRoundRequest], context: ServicerContext
    ) -> AsyncIterator[monitors_pb2.RunRoundResponse]:
        session = RoundSession(self._store, current_caller.get(), self._streams)
        run_blocking = partial(self._scheduler.run_blocking, get_current_tenant())

        async def renew_lease() -> None:
            while True:
                await asyncio.sleep(RENEWAL_INTERVAL_SECONDS)
                await asyncio.to_thread(session.renew_lease)

        renewal = asyncio.create_task(renew_lease())
        try:
            async for request in requests:
                response = await run_blocking(session.process_request, request)
                ANSWER_COUNTER.inc(sum(len(part.query_ids) for part in request.predictions))
                yield response
                if response.HasField("end"):
                    return
        except IdleTimeoutError:
            await run_blocking(session.record_timeout)
            raise
        finally:
            renewal.cancel()
            await run_blocking(session.close)

    def ListAlerts(
        self, request: monitors_pb2.ListAlertsRequest, context: ServicerContext
    ) -> monitors_pb2.ListAlertsResponse:
        alerts = monitors.list_alerts(self._store, get_current_tenant(), request.monitor_id)
        return monitors_pb2.ListAlertsResponse(alerts=alerts)

    def AcknowledgeAlert(
        self, request: monitors_pb2.AcknowledgeAlertRequest, context: ServicerContext
    ) -> monitors_pb2.AcknowledgeAlertResponse:
        monitors.acknowledge_alert(self._store, get_current_tenant(), request)
        return monitors_pb2.AcknowledgeAlertResponse()


class EvaluationService:
    """The servicer for privacy evaluations."""

    def __init__(
        self, store: Store, transfers: TransferManager, wake_jobs: Callable[[], None]
    ) -> None:
        self._store, self._transfers, self._wake_jobs = store, transfers, wake_jobs

    def CreateEvaluation(
        self, request: evaluation_pb2.CreateEvaluationRequest, context: ServicerContext
    ) -> evaluation_pb2.CreateEvaluationResponse:
        job = evaluations.create_evaluation(self._store, get_current_tenant(), request)
        self._wake_jobs()
        return evaluation_pb2.CreateEvaluationResponse(job=job)

    def PlanEvaluation(
        self, request: evaluation_pb2.PlanEvaluationRequest, context: ServicerContext
    ) -> AsyncIterator[evaluation_pb2.PlanEvaluationResponse]:
        return self._transfers.stream_messages(evaluations.plan_evaluation, request)

    async def SubmitEvaluation(
        self,
        requests: AsyncIterator[evaluation_pb2.SubmitEvaluationRequest],
        context: ServicerContext,
    ) -> evaluation_pb2.SubmitEvaluationResponse:
        job = await self._transfers.process_upload(
            evaluations.submit_evaluation, requests, has_models=True
        )
        self._wake_jobs()
        return evaluation_pb2.SubmitEvaluationResponse(job=job)

    def PlanModelEvaluation(
        self,
        requests: AsyncIterator[evaluation_pb2.PlanModelEvaluationRequest],
        context: ServicerContext,
    ) -> AsyncIterator[evaluation_pb2.PlanModelEvaluationResponse]:
        return self._transfers.stream_upload_results(
            plan_model_evaluation, requests, *_MODEL_EVALUATION_PARTS
        )

    async def SubmitModelEvaluation(
        self,
        requests: AsyncIterator[evaluation_pb2.SubmitModelEvaluationRequest],
        context: ServicerContext,
    ) -> evaluation_pb2.SubmitModelEvaluationResponse:
        job = await self._transfers.process_upload(
            submit_model_evaluation, requests, *_MODEL_EVALUATION_PARTS, has_models=True
        )
        self._wake_jobs()
        return evaluation_pb2.SubmitModelEvaluationResponse(job=job)

    def GetEvaluation(
        self, request: evaluation_pb2.GetEvaluationRequest, context: ServicerContext
    ) -> evaluation_pb2.GetEvaluationResponse:
        evaluation = self._store.get(get_current_tenant(), evaluation_pb2.Evaluation, request.id)
        return evaluation_pb2.GetEvaluationResponse(evaluation=evaluation)

    def ListEvaluations(
        self, request: evaluation_pb2.ListEvaluationsRequest, context: ServicerContext
    ) -> evaluation_pb2.ListEvaluationsResponse:
        page, page_token = self._store.list_page(
            get_current_tenant(), evaluation_pb2.Evaluation, request, request.dataset_id
        )
        return evaluation_pb2.ListEvaluationsResponse(evaluations=page, next_page_token=page_token)

    def DeleteEvaluation(
        self, request: evaluation_pb2.DeleteEvaluationRequest, context: ServicerContext
    ) -> evaluation_pb2.DeleteEvaluationResponse:
        self._store.delete(get_current_tenant(), evaluation_pb2.Evaluation, request.id)
        return evaluation_pb2.DeleteEvaluationResponse()

    def DownloadEvaluationFile(
        self, request: evaluation_pb2.DownloadEvaluationFileRequest, context: ServicerContext
    ) -> AsyncIterator[evaluation_pb2.DownloadEvaluationFileResponse]:
        response_type = evaluation_pb2.DownloadEvaluationFileResponse
        return self._transfers.stream_file(response_type, evaluations.read_evaluation_file, request)


class JobService:
    """The servicer that reads, watches and cancels jobs."""

    def __init__(
        self, store: Store, scheduler: TenantScheduler, wake_jobs: Callable[[], None]
    ) -> None:
        self._store, self._scheduler, self._wake_jobs = store, scheduler, wake_jobs
        self._watch_counts = Counter[str]()

    def GetJob(
        self, request: jobs_pb2.GetJobRequest, context: ServicerContext
    ) -> jobs_pb2.GetJobResponse:
        return jobs_pb2.GetJobResponse(
            job=self._store.get(get_current_tenant(), jobs_pb2.Job, request.id)
        )

    async def WatchJob(
        self, request: jobs_pb2.WatchJobRequest, context: ServicerContext
    ) -> AsyncIterator[jobs_pb2.WatchJobResponse]:
        last_sent, tenant_name = None, get_current_tenant()
        self._watch_counts[tenant_name] += 1
        try:
            while True:
                job = await self._scheduler.run_blocking(
                    tenant_name, self._store.get, tenant_name, jobs_pb2.Job, request.id
                )
                if job != last_sent:
                    yield jobs_pb2.WatchJobResponse(job=(last_sent := job))
                if job.state not in lifecycle.ACTIVE_STATES:
                    return
                await asyncio.sleep(
                    max(_POLL_SECONDS, self._watch_counts[tenant_name] / _MAX_POLLS_PER_SECOND)
                )
        finally:
            self._watch_counts[tenant_name] -= 1

    def CancelJob(
        self, request: jobs_pb2.CancelJobRequest, context: ServicerContext
    ) -> jobs_pb2.CancelJobResponse:
        job = lifecycle.cancel_job(self._store, get_current_tenant(), request.id)
        self._wake_jobs()
        return jobs_pb2.CancelJobResponse(job=job)

    def ListJobs(
        self, request: jobs_pb2.ListJobsRequest, context: ServicerContext
    ) -> jobs_pb2.ListJobsResponse:
        page, page_token = self._store.list_page(
            get_current_tenant(), jobs_pb2.Job, request, request.dataset_id
        )
        return jobs_pb2.ListJobsResponse(jobs=page, next_page_token=page_token)
