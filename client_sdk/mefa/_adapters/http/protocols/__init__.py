"""This package defines the request and response formats of model servers.

To add a protocol, write a subclass of `HttpProtocol` and list it in `_PROTOCOLS`.
"""

import importlib
import re
from typing import TYPE_CHECKING, NamedTuple

from mefa.errors import InvalidInputError

if TYPE_CHECKING:
    from mefa._adapters.http.protocols.base import HttpProtocol, ProtocolOptions

_CUSTOM_TEMPLATE_PROTOCOL = "json"
_SAGEMAKER_PATH = re.compile(r"/endpoints/[^/]+/invocations")


class _ProtocolEntry(NamedTuple):
    name: str
    url_suffix: str | tuple[str, ...] | None
    # This is a string, so that `mefa --help` lists the names without importing pandas.
    class_path: str

    def load_class(self) -> type[HttpProtocol]:
        """Import and return the protocol's class."""
        module, _, name = self.class_path.partition(":")
        protocol_class: type[HttpProtocol] = getattr(
            importlib.import_module(f".{module}", __package__), name
        )
        return protocol_class


_PROTOCOLS = (
    _ProtocolEntry("open-inference", "/infer", "open_inference:OpenInference"),
    _ProtocolEntry("tf-serving", ":predict", "tf_serving:TfServing"),
    _ProtocolEntry("mlflow", "/invocations", "template:Mlflow"),
    _ProtocolEntry("vertex-automl", None, "template:VertexAutoMl"),
    _ProtocolEntry("csv", None, "template:CsvRows"),
    _ProtocolEntry("image", None, "single_query:RawImage"),
    _ProtocolEntry("text", None, "single_query:RawText"),
    _ProtocolEntry("hugging-face", None, "single_query:HuggingFace"),
    _ProtocolEntry("openai", ("/completions", "/v1", "/v1/"), "openai:OpenAi"),
    _ProtocolEntry(_CUSTOM_TEMPLATE_PROTOCOL, None, "template:OwnTemplate"),
)
_GRPC_PROTOCOL = _ProtocolEntry("open-inference", None, "open_inference_grpc:GrpcOpenInference")


def format_protocol_names() -> str:
    """Return the names of the protocols that need no template, as a phrase for help and errors."""
    *others, last = (entry.name for entry in _PROTOCOLS if entry.name != _CUSTOM_TEMPLATE_PROTOCOL)
    return f"{', '.join(others)} or {last}"


def choose_protocol(path: str, name: str | None, options: ProtocolOptions) -> type[HttpProtocol]:
    """Return the protocol `name`, or else the one that a template or the URL's `path` implies.

    Raises:
        InvalidInputError: No protocol matches, or it does not support one of `options`.
    """
    name = name or (
        _infer_protocol_name(path) if options.template is None else _CUSTOM_TEMPLATE_PROTOCOL
    )
    entry = next((candidate for candidate in _PROTOCOLS if candidate.name == name), None)
    if entry is None or (name == _CUSTOM_TEMPLATE_PROTOCOL) != (options.template is not None):
        raise InvalidInputError(
            f"For {path!r}, give either a `protocol` ({format_protocol_names()}) "
            "or a request `template` with its `answer_path`."
        )
    return _load_protocol(entry, options)


def choose_grpc_protocol(name: str | None, options: ProtocolOptions) -> type[HttpProtocol]:
    """Return the protocol of a gRPC endpoint.

    Raises:
        InvalidInputError: `name` is another protocol, or one of `options` is not supported.
    """
    if name and name != _GRPC_PROTOCOL.name:
        raise InvalidInputError(
            f"The `protocol` of a gRPC endpoint must be {_GRPC_PROTOCOL.name!r}, got {name!r}."
        )
    return _load_protocol(_GRPC_PROTOCOL, options)


def _load_protocol(entry: _ProtocolEntry, options: ProtocolOptions) -> type[HttpProtocol]:
    protocol_class = entry.load_class()
    language_options = set() if protocol_class.is_for_language else {"model", "prompt_format"}
    if unused := sorted(
        (protocol_class.get_unsupported_options() | language_options)
        & options.get_specified_names()
    ):
        raise InvalidInputError(f"The protocol {entry.name!r} takes no `{unused[0]}`. Omit it.")
    return protocol_class


def _infer_protocol_name(path: str) -> str | None:
    if _SAGEMAKER_PATH.fullmatch(path):
        raise InvalidInputError(
            f"{path!r} is SageMaker's, where the model's container decides the format. Give "
            'protocol="csv" for a built-in algorithm such as XGBoost; "mlflow", "tf-serving" or '
            '"open-inference" for those servers; "hugging-face"; "image"; or a request `template`.'
        )
    for entry in _PROTOCOLS:
        if entry.url_suffix and path.endswith(entry.url_suffix):
            return entry.name
    return None
