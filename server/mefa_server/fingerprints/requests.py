"""Validates fingerprint requests, submits their jobs and serves their files."""

from collections.abc import Callable

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.jobs_pb2 import JOB_KIND_FINGERPRINT, Job
from mefa_server.data.table import find_column, format_values
from mefa_server.datasets.files import read_model_file
from mefa_server.datasets.schemas import (
    choose_schema,
    get_used_column_names,
)
from mefa_server.errors import NotFoundError, require_valid_input
from mefa_server.jobs import lifecycle
from mefa_server.limits import validate_name
from mefa_server.methods import METHODS
from mefa_server.storage.catalogue import IdempotencyKey, generate_id
from mefa_server.storage.store import Store

type BaseModelCheck = Callable[[Store, str, pb.GenerateFingerprintRequest], None]


def submit_fingerprint_job(
    store: Store,
    tenant: str,
    request: pb.GenerateFingerprintRequest,
    check_base_model: BaseModelCheck,
) -> Job:
    """Validate `request` and submit its job. A retried request returns the original job.

    `check_base_model` validates a request that names a base model's audit.
    """
    key = IdempotencyKey(request.request_id, request.SerializeToString())
    validate_name(request.name)
    dataset = store.get(tenant, Dataset, request.dataset_id)
    if request.base_audit_id:
        check_base_model(store, tenant, request)
    else:
        _prepare_request(store, tenant, request, dataset)

    def create_job() -> Job:
        job = lifecycle.create_job(
            JOB_KIND_FINGERPRINT, request.dataset_id, generate_id(pb.Fingerprint)
        )
        with store.write(tenant) as catalogue:
            lifecycle.submit_job(catalogue, job, request, key)
        return job

    return store.create_idempotently(tenant, Job, key, create_job)


def _prepare_request(
    store: Store, tenant: str, request: pb.GenerateFingerprintRequest, dataset: Dataset
) -> None:
    """Validate `request`, and fill in its defaults."""
    request.method = request.method or pb.METHOD_CALIBRATED
    require_valid_input(
        request.method in METHODS
        and request.external in pb.ExternalData.values()
        and request.threshold_rule in pb.ThresholdRule.values(),
        "This server does not know that method, external data or threshold rule.",
    )
    method, set_fields = METHODS[request.method], {field.name for field, _ in request.ListFields()}
    schema = choose_schema(store.files, dataset, request.label, request.columns, request.task)
    method.check_schema(schema)
    column_names = get_used_column_names(schema)
    request.independent[:] = [
        find_column(column_names, n, "independent column") for n in request.independent
    ]
    known_families = method.list_families(schema)
    require_valid_input(
        set(request.families) <= set(known_families),
        "`families` must be among those for this data and method, which are "
        f"{format_values(known_families) or 'none'}; got {format_values(request.families)}.",
    )
    for other in METHODS.values():
        unused = sorted(set_fields & other.own_options)
        require_valid_input(
            other is method or not unused,
            f"{format_values(unused)} would have no effect: they need method {other.name!r}.",
        )
    method.prepare_request(store, tenant, request, dataset, schema)


def get_model_file(store: Store, tenant: str, request: pb.DownloadModelRequest) -> bytes:
    """Return the contents of the requested file, or raise NotFoundError if it is not listed."""
    fingerprint = store.get(tenant, pb.Fingerprint, request.fingerprint_id)
    if request.file not in fingerprint.files:
        raise NotFoundError(f"The fingerprint's files are {format_values(fingerprint.files, 30)}.")
    return read_model_file(store.files, fingerprint.id, request.file)
