"""Maps each kind of job to its handler.

The fork server of the job processes imports this module, and with it the training libraries. The
serving process never imports it.
"""

from functools import partial

from mefa_server.app.settings import (
    Settings,
    configure_logging,
    defer_garbage_collection,
    resume_garbage_collection,
)

defer_garbage_collection()

# ruff: noqa: E402
import torch

from mefa.v1 import jobs_pb2 as pb
from mefa.v1.fingerprints_pb2 import Fingerprint, GenerateFingerprintRequest
from mefa_server.audits.base_models import add_base_model
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.fingerprints.job import build_fingerprint
from mefa_server.jobs.execution import JobContext, JobHandler, execute_job
from mefa_server.jobs.lifecycle import JobLease
from mefa_server.jobs.parallel import WorkerConfig, map_unordered
from mefa_server.methods.registration import check_registration
from mefa_server.methods.targeting import seal_targeted
from mefa_server.models.families import import_training_libraries
from mefa_server.privacy.evaluations.job import run_evaluation
from mefa_server.privacy.evaluations.model_job import evaluate_model

_GPU_BYTES_PER_WORKER = 2 * 2**30  # for a CUDA context and a network

import_training_libraries()
resume_garbage_collection()


def run_job(settings: Settings, lease: JobLease) -> None:
    """Run the job of `lease`. The job process looks this function up by name."""
    configure_logging(settings.log_level)
    encoders = EncoderSettings(
        settings.text_encoder, settings.photo_encoder, settings.language_model
    )
    handlers: dict[int, JobHandler] = {
        pb.JOB_KIND_REGISTRATION: check_registration,
        pb.JOB_KIND_SEALING: partial(seal_targeted, encoders),
        pb.JOB_KIND_FINGERPRINT: partial(_run_fingerprint_job, encoders),
        pb.JOB_KIND_EVALUATION: partial(run_evaluation, encoders),
        pb.JOB_KIND_MODEL_EVALUATION: partial(evaluate_model, encoders),
    }
    execute_job(
        settings.location, WorkerConfig(_get_worker_count(settings), settings.dask), lease, handlers
    )


def _get_worker_count(settings: Settings) -> int:
    """Return the configured worker count, limited by free GPU memory if there is a GPU."""
    if not torch.cuda.is_available():
        return settings.workers
    # Query in a child process: a process that has used CUDA cannot fork workers that use it.
    [(_, free_bytes)] = map_unordered(WorkerConfig(1), _get_free_gpu_bytes, None, {0: None})
    return max(1, min(settings.workers, free_bytes // _GPU_BYTES_PER_WORKER))


def _get_free_gpu_bytes(shared: None, item: None) -> int:
    return torch.cuda.mem_get_info()[0]


def _run_fingerprint_job(encoders: EncoderSettings, context: JobContext) -> Fingerprint:
    if audit_id := GenerateFingerprintRequest.FromString(context.request).base_audit_id:
        return add_base_model(context, audit_id)
    return build_fingerprint(encoders, context)
