"""Defines the options that commands share, and builds clients and suspects from them."""

import functools
import importlib
import json
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import click

import mefa
from mefa._adapters.http.protocols import format_protocol_names
from mefa._adapters.interface import SuspectSource
from mefa._adapters.options import LAYOUTS, MODEL_DTYPES, SCALES, is_url
from mefa._common.conventions import format_missing_store_error, is_store

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DATA = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
NEW_FILE_OR_DIRECTORY = click.Path(path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
_HUB_PREFIX = "hf:"  # before the hub name of a language model
_DIRECTORY_OPTIONS = ("output", "inputs", "device", "dtype")
_LANGUAGE_MODEL_OPTIONS = ("prompt_format", "revision", "device", "dtype")

store_option = click.option(
    "--store",
    type=DIRECTORY,
    default="mefa-store",
    envvar="MEFA_STORE",
    show_default=True,
    help="The directory of the local store.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def combine_options[F: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine `decorators` into one, which keeps their order."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def drop_unset_options(**values: Any) -> Any:
    """Return the options that the user set, so that the others keep the SDK's defaults."""
    return {name: value for name, value in values.items() if value not in (None, ())}


@contextmanager
def announce_new_store(directory: Path) -> Iterator[None]:
    """Print a notice if the block creates a store in `directory`, even if it then fails."""
    existed = is_store(directory)
    try:
        yield
    finally:
        if not existed and is_store(directory):
            click.echo(f"Created a store in {directory}", err=True)


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Pass a connected client as the first argument of `command`. A local store must exist."""
    return _with_client(command, may_create=False)


def with_client_creating_store(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` as `with_client` does, but create a local store if there is none."""
    return _with_client(command, may_create=True)


def with_temporary_client[F: Callable[..., Any]](
    predicate: Callable[[dict[str, Any]], bool],
) -> Callable[[F], Any]:
    """Return a decorator like `with_client` that uses a temporary store if `predicate(options)`."""
    return functools.partial(_with_client, may_create=False, needs_temporary_store=predicate)


@contextmanager
def _open_temporary_client() -> Iterator[mefa.Client]:
    with tempfile.TemporaryDirectory() as directory, mefa.Client.local(directory) as client:
        yield client


def _open_local_client(store: Path, may_create: bool) -> mefa.Client:
    directory = store.expanduser().absolute()
    if not (may_create or is_store(directory)):
        raise click.ClickException(format_missing_store_error(directory))
    with announce_new_store(directory):
        return mefa.Client.local(directory)


def _with_client(
    command: Callable[..., None],
    *,
    may_create: bool,
    needs_temporary_store: Callable[[dict[str, Any]], bool] = lambda _: False,
) -> Callable[..., None]:
    @combine_options(
        store_option,
        click.option(
            "--server",
            envvar="MEFA_SERVER",
            help="Connect to the server at HOST:PORT instead of using --store.",
        ),
        click.option(
            "--token-file",
            type=EXISTING_FILE,
            help="Read the token from this file instead of MEFA_TOKEN.",
        ),
        click.option(
            "--tls/--no-tls",
            default=None,
            help="Whether to use TLS (default: on with --ca, --identity or a non-local server).",
        ),
        click.option(
            "--ca",
            type=EXISTING_FILE,
            envvar="MEFA_CA",
            help="The CA certificate with which to verify the server.",
        ),
        click.option(
            "--identity",
            type=EXISTING_FILE,
            nargs=2,
            help="The client's certificate and private key, for mutual TLS.",
        ),
    )
    @functools.wraps(command)
    def wrapper(
        store: Path,
        server: str | None,
        token_file: Path | None,
        tls: bool | None,
        ca: Path | None,
        identity: tuple[Path, Path] | None,
        **kwargs: Any,
    ) -> None:
        get_source = click.get_current_context().get_parameter_source
        explicit_options = {
            name
            for name in ("store", "server")
            if get_source(name) is click.core.ParameterSource.COMMANDLINE
        }
        if len(explicit_options) == 2:
            raise click.UsageError("Give --store or --server, not both.")
        exit_cleanly_on_sigterm()
        client_context: AbstractContextManager[mefa.Client]
        if needs_temporary_store(kwargs):
            client_context = _open_temporary_client()
        elif server and "store" not in explicit_options:
            token = token_file.read_text() if token_file else None
            client_context = mefa.Client(server, token=token, tls=tls, ca=ca, identity=identity)
        else:
            client_context = _open_local_client(store, may_create)
        with client_context as client:
            command(client, **kwargs)

    return wrapper


def exit_cleanly_on_sigterm() -> None:
    """Make SIGTERM run the `finally` blocks, which remove partial files and temporary stores."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated before the command finished."))


def check_new_path(path: Path, description: str) -> None:
    """Raise a usage error if `path` exists and is not an empty directory."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise click.UsageError(f"{path} exists. Give the {description} a new name.")


def parse_name_or_position(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> Any:
    """Parse a column option as an integer position if it is one, and otherwise as a name."""
    return int(value) if value and re.fullmatch(r"-?[0-9]{1,6}", value) else value


def parse_comma_list(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    """Parse a comma-separated option as a list of strings."""
    return None if value is None else [part.strip() for part in value.split(",")]


column_options = combine_options(
    click.option(
        "--label",
        callback=parse_name_or_position,
        help="The label column, by name or by position (such as -1).",
    ),
    click.option(
        "--exclude",
        multiple=True,
        help="A column to exclude from the features. It can be repeated.",
    ),
    click.option("--key", help="A column that identifies each record."),
    click.option("--photos", help="A column that contains the paths of photos."),
)
format_options = combine_options(
    click.option(
        "--names",
        callback=parse_comma_list,
        help="Comma-separated column names, for a file with no header row.",
    ),
    click.option("--separator", help="The field separator of a text file (default: detected)."),
    click.option(
        "--decimal",
        type=click.Choice([".", ","]),
        help="The decimal mark of a text file (default: detected).",
    ),
    click.option("--encoding", help="The encoding of a text file (default UTF-8)."),
    click.option("--sheet", help="The name of the Excel sheet to read."),
)
header_option = click.option(
    "--header/--no-header",
    default=None,
    help="Whether the file has a header row (default: detected).",
)
file_options = combine_options(
    column_options,
    click.option("--name", help="The dataset's name (default: that of the file or directory)."),
    click.option(
        "--group",
        help="A column, such as a customer id. Records with the same value get the same role.",
    ),
    click.option(
        "--new-records",
        is_flag=True,
        help="Declare that rows that match no stored record are new records, not changed ones.",
    ),
    header_option,
    format_options,
)


def _parse_classes(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    if value is None or not value.lstrip().startswith(("[", "{")):
        return value and [name.strip() for name in value.split(",")]
    try:
        return json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"The value is not valid JSON: {error}") from None


def _parse_inputs(
    context: click.Context, parameter: click.Parameter, lines: tuple[str, ...]
) -> Any:
    if not all("=" in line for line in lines):
        raise click.BadParameter("Each value must have the form INPUT=COLUMN.")
    columns: dict[str, list[str]] = {}
    for name, _, column in (line.partition("=") for line in lines):
        columns.setdefault(name, []).append(column)
    return columns or None


def _unescape_newlines(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    return text and text.replace("\\n", "\n")


def _load_auth(context: click.Context, parameter: click.Parameter, spec: str | None) -> Any:
    return spec and import_object(spec)


def _parse_headers(
    context: click.Context, parameter: click.Parameter, lines: tuple[str, ...]
) -> Any:
    if not all(":" in line for line in lines):
        raise click.BadParameter("Each header must have the form 'Name: value'.")
    pairs = (os.path.expandvars(line).partition(":") for line in lines)
    return {name.strip(): value.strip() for name, _, value in pairs} or None


answer_options = combine_options(
    click.option(
        "--classes",
        callback=_parse_classes,
        help="The comma-separated classes of the model's output columns, or a JSON object that "
        "maps its class names to the dataset's.",
    ),
    click.option(
        "--scale",
        type=click.Choice(SCALES),
        help="The scale of the model's outputs (default probability).",
    ),
)
_MODEL_OPTIONS = {
    "output": click.option(
        "--output", help="The name of the model output, or of the single label, to read."
    ),
    "layout": click.option(
        "--layout", type=click.Choice(LAYOUTS), help="The axis order of the model's image input."
    ),
    "inputs": click.option(
        "--input",
        "inputs",
        multiple=True,
        callback=_parse_inputs,
        metavar="INPUT=COLUMN",
        help="Pass a column to one of the model's inputs. It can be repeated.",
    ),
    "preprocessor": click.option(
        "--preprocessor",
        type=click.Path(exists=True, file_okay=False),
        help="The directory that contains the model's tokenizer.json or preprocessor_config.json.",
    ),
}
_ENDPOINT_OPTIONS = {
    **_MODEL_OPTIONS,
    "protocol": click.option(
        "--protocol", help=f"The endpoint's protocol: {format_protocol_names()}."
    ),
    "template": click.option(
        "--template", help='A JSON request template, such as {"inputs": "{{rows}}"}.'
    ),
    "answer_path": click.option(
        "--answer-path",
        help="The path to the answers in the JSON response, such as results.*.scores.",
    ),
    "model": click.option(
        "--model",
        help="For the openai protocol, the model to query (default: the only one served).",
    ),
    "prompt_format": click.option(
        "--prompt-format",
        callback=_unescape_newlines,
        help="A language model's prompt template, such as 'Q: {prompt}\\nA: {text}'.",
    ),
    "metadata": click.option(
        "--metadata/--no-metadata",
        default=None,
        help="Whether to request the endpoint's input metadata (default: on).",
    ),
    "headers": click.option(
        "-H",
        "--header",
        "headers",
        multiple=True,
        callback=_parse_headers,
        help="An HTTP header or gRPC metadata as 'Name: value', in which $VARIABLES are "
        "expanded. It can be repeated.",
    ),
    "auth": click.option(
        "--auth",
        callback=_load_auth,
        metavar="MODULE:NAME",
        help="An httpx authentication object that signs each request.",
    ),
    "verify": click.option(
        "--verify",
        type=click.Path(exists=True),
        help="The CA certificates with which to verify the endpoint.",
    ),
    "no_verify": click.option(
        "--no-verify",
        is_flag=True,
        default=None,
        help="Skip verification of the endpoint's certificate.",
    ),
    "cert": click.option(
        "--cert", type=EXISTING_FILE, help="A client certificate for the endpoint."
    ),
    "cert_key": click.option(
        "--cert-key",
        type=EXISTING_FILE,
        help="The private key of --cert, if it is in a separate file.",
    ),
    "concurrency": click.option(
        "--concurrency", type=int, help="The maximum number of concurrent requests (default 1)."
    ),
    "rate": click.option("--rate", type=float, help="The maximum number of requests per second."),
    "timeout": click.option(
        "--timeout", type=float, help="The timeout of each request, in seconds (default 30)."
    ),
    "retries": click.option(
        "--retries", type=int, help="The maximum number of retries of a failed request (default 6)."
    ),
    "skip_refused": click.option(
        "--skip-refused",
        is_flag=True,
        default=None,
        help="Record a query that the endpoint rejects as no answer, and continue.",
    ),
}
_LOADING_OPTIONS = {
    "revision": click.option(
        "--revision", help="The branch, tag or commit of a model on the hub (default main)."
    ),
    "device": click.option(
        "--device", help="The PyTorch device of a transformers model, such as cpu or cuda:1."
    ),
    "dtype": click.option(
        "--dtype", type=click.Choice(MODEL_DTYPES), help="The precision of a transformers model."
    ),
    "providers": click.option(
        "--providers",
        callback=parse_comma_list,
        help="The comma-separated execution providers of an ONNX file, in order of preference.",
    ),
}
_SUSPECT_OPTIONS = _ENDPOINT_OPTIONS | _LOADING_OPTIONS
model_options = combine_options(
    answer_options,
    click.option("--batch-size", type=int, help="The maximum number of queries per request."),
    *_SUSPECT_OPTIONS.values(),
)
suspect_options = combine_options(
    model_options,
    click.option(
        "--generate",
        is_flag=True,
        help="Treat the suspect as a language model that only generates text.",
    ),
)


def load_suspect(spec: str, settings: Mapping[str, Any]) -> SuspectSource:
    """Return the suspect that `spec` names, configured by the command's `settings`.

    `spec` is a URL, an ONNX file, a model directory, hf:NAME, or MODULE:NAME for code that can be
    imported from the working directory.

    Raises:
        click.UsageError: An option does not apply to that kind of suspect, or an import fails.
    """
    set_options = drop_unset_options(**{name: settings.get(name) for name in _SUSPECT_OPTIONS})
    if is_url(spec):
        if settings.get("generate"):
            raise click.UsageError(
                "An endpoint takes no --generate, because its capabilities are detected."
            )
        _reject_other_options(set_options, _ENDPOINT_OPTIONS, "An endpoint")
        return mefa.Endpoint(spec, **_merge_tls_options(**set_options))
    if spec.startswith(_HUB_PREFIX) or settings.get("generate") or "prompt_format" in set_options:
        return _load_language_model(spec, generate=bool(settings.get("generate")), **set_options)
    local_options = _MODEL_OPTIONS | _LOADING_OPTIONS
    if url_options := [name for name in set_options if name not in local_options]:
        raise click.UsageError(f"Only a URL takes {', '.join(url_options)}.")
    if (directory := Path(spec).expanduser()).is_dir():
        _reject_other_options(set_options, _DIRECTORY_OPTIONS, "A model directory")
        if set_options.keys() & _LOADING_OPTIONS and _is_language_model(directory):
            return _load_language_model(str(directory), generate=False, **set_options)
        return mefa.TransformersModel(spec, **set_options) if set_options else spec
    if ":" not in spec or Path(spec).exists():
        _reject_other_options(set_options, [*_MODEL_OPTIONS, "providers"], "An ONNX file")
        return mefa.OnnxFile(spec, **set_options) if set_options else spec
    if set_options:
        raise click.UsageError(
            f"Only a URL, an ONNX file or a directory takes {', '.join(set_options)}."
        )
    suspect: SuspectSource = import_object(spec)
    return suspect


def _reject_other_options(names: Iterable[str], supported: Container[str], subject: str) -> None:
    if unsupported := [name for name in names if name not in supported]:
        raise click.UsageError(f"{subject} takes no {', '.join(unsupported)}.")


def _is_language_model(directory: Path) -> bool:
    """Return whether `directory` holds a model that generates text, or an adapter."""
    return any((directory / f"{kind}_config.json").exists() for kind in ("generation", "adapter"))


def _load_language_model(spec: str, generate: bool, **options: Any) -> mefa.LanguageModel:
    _reject_other_options(options, _LANGUAGE_MODEL_OPTIONS, "A language model")
    is_code = ":" in spec and not (spec.startswith(_HUB_PREFIX) or Path(spec).exists())
    model = import_object(spec) if is_code else spec.removeprefix(_HUB_PREFIX)
    return mefa.LanguageModel(model, generate=generate, **options)


def _merge_tls_options(
    no_verify: bool = False, cert_key: Path | None = None, **settings: Any
) -> Any:
    """Return `settings` with --no-verify merged into `verify`, and --cert-key into `cert`."""
    if no_verify and "verify" in settings:
        raise click.UsageError("Give --verify or --no-verify, not both.")
    if cert_key and "cert" not in settings:
        raise click.UsageError("--cert-key needs --cert.")
    if no_verify:
        settings["verify"] = False
    if cert_key:
        settings["cert"] = (settings["cert"], cert_key)
    return settings


def import_object(spec: str) -> Any:
    """Import the object that `spec` names as MODULE:NAME, searching the working directory first."""
    module, _, name = spec.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), name)
    except Exception as error:  # the user's code may raise anything
        raise click.UsageError(
            f"Cannot load {spec} as MODULE:NAME ({error!r}). A URL starts with http:// or "
            "https://, or with grpc:// or grpcs://."
        ) from None


def get_audit_settings(settings: Mapping[str, Any]) -> Any:
    """Return the options that the user set, except those that configure the suspect."""
    suspect_option_names = {*_SUSPECT_OPTIONS, "generate"}
    return drop_unset_options(
        **{name: value for name, value in settings.items() if name not in suspect_option_names}
    )
