"""The MeFA SDK, for dataset fingerprinting, training-data audits and privacy evaluations."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mefa._common.telemetry import disable_telemetry
from mefa.errors import (
    AccessError,
    CancelledError,
    ConflictError,
    InvalidInputError,
    LimitError,
    MefaError,
    NotFoundError,
    RefusedError,
    SuspectError,
    UnavailableError,
)

if TYPE_CHECKING:
    from mefa._adapters.http.endpoint import Endpoint
    from mefa._adapters.interface import Suspect
    from mefa._adapters.local.language_model import LanguageModel
    from mefa._adapters.local.onnx_file import OnnxFile
    from mefa._adapters.local.transformers_model import TransformersModel
    from mefa._async.client import AsyncClient
    from mefa._async.views import (
        AsyncAuditResult,
        AsyncDataset,
        AsyncEvaluation,
        AsyncFingerprint,
        AsyncJob,
        AsyncPagedList,
    )
    from mefa._client.client import Client
    from mefa._resources.audit import AuditResult, Verdict
    from mefa._resources.base import Basis
    from mefa._resources.dataset import Dataset, Delivery
    from mefa._resources.evaluation import Evaluation
    from mefa._resources.file_trace import FileTrace
    from mefa._resources.fingerprint import Fingerprint, Forecast
    from mefa._resources.job import Job
    from mefa._resources.lists import PagedList
    from mefa._resources.monitor import Monitor

    __version__: str

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # silences a log line on local server shutdown
disable_telemetry()

# These names are imported on first use, so that `mefa --help` does not load gRPC.
_MODULES = {
    "Client": "_client.client",
    "Suspect": "_adapters.interface",
    "Endpoint": "_adapters.http.endpoint",
    "LanguageModel": "_adapters.local.language_model",
    "OnnxFile": "_adapters.local.onnx_file",
    "TransformersModel": "_adapters.local.transformers_model",
    "Evaluation": "_resources.evaluation",
    "Job": "_resources.job",
    "Basis": "_resources.base",
    "Dataset": "_resources.dataset",
    "Delivery": "_resources.dataset",
    "FileTrace": "_resources.file_trace",
    "Fingerprint": "_resources.fingerprint",
    "Forecast": "_resources.fingerprint",
    "AuditResult": "_resources.audit",
    "Verdict": "_resources.audit",
    "Monitor": "_resources.monitor",
    "PagedList": "_resources.lists",
    "AsyncClient": "_async.client",
    "AsyncAuditResult": "_async.views",
    "AsyncDataset": "_async.views",
    "AsyncEvaluation": "_async.views",
    "AsyncFingerprint": "_async.views",
    "AsyncJob": "_async.views",
    "AsyncPagedList": "_async.views",
}

__all__ = [
    "AccessError",
    "AsyncAuditResult",
    "AsyncClient",
    "AsyncDataset",
    "AsyncEvaluation",
    "AsyncFingerprint",
    "AsyncJob",
    "AsyncPagedList",
    "AuditResult",
    "Basis",
    "CancelledError",
    "Client",
    "ConflictError",
    "Dataset",
    "Delivery",
    "Endpoint",
    "Evaluation",
    "FileTrace",
    "Fingerprint",
    "Forecast",
    "InvalidInputError",
    "Job",
    "LanguageModel",
    "LimitError",
    "MefaError",
    "Monitor",
    "NotFoundError",
    "OnnxFile",
    "PagedList",
    "RefusedError",
    "Suspect",
    "SuspectError",
    "TransformersModel",
    "UnavailableError",
    "Verdict",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("mefa")
        if name not in _MODULES:
            raise AttributeError(f"module 'mefa' has no attribute {name!r}")
        return getattr(importlib.import_module(f"mefa.{_MODULES[name]}"), name)
