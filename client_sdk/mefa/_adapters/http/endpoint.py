"""Query a suspect behind an HTTP or gRPC API. The `protocols` package defines the wire formats."""

import ssl
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from mefa._adapters.http.client import Cert, HttpSender, Verify, create_ssl_context
from mefa._adapters.http.protocols import choose_grpc_protocol, choose_protocol
from mefa._adapters.http.protocols.base import ProtocolOptions
from mefa._adapters.interface import generate_identity_token
from mefa._adapters.language_messages import check_prompt_format
from mefa._adapters.options import (
    GRPC_SCHEMES,
    URL_SCHEMES,
    InputMap,
    InputOptions,
    Layout,
    OutputKind,
    PredictionSpec,
    sanitize_url,
)
from mefa._adapters.record_formats import to_records
from mefa._adapters.remote.sender import RequestSender
from mefa._adapters.remote.session import SINGLE_RECORD_SAMPLE_SIZE, EndpointSession
from mefa._io.decoding import Records
from mefa._io.files import FilePath
from mefa.errors import InvalidInputError

type Auth = httpx.Auth | tuple[str, str] | Callable[[httpx.Request], httpx.Request]


class Endpoint:
    """A model behind an HTTP or gRPC API. It is called from this process, never from the server.

    Example:
        suspect = mefa.Endpoint(
            "https://example.com/score",
            template={"items": "{{records}}"},
            answer_path="results.*.probabilities",
        )
        client.audit(fingerprint, suspect)
    """

    def __init__(
        self,
        url: str,
        *,
        protocol: str | None = None,
        template: Any = None,
        answer_path: str = "",
        output: str = "",
        layout: Layout | None = None,
        inputs: InputMap | None = None,
        preprocessor: FilePath | None = None,
        model: str = "",
        prompt_format: str | None = None,
        metadata: bool = True,
        headers: Mapping[str, str] | None = None,
        auth: Auth | None = None,
        verify: Verify = True,
        cert: Cert | None = None,
        batch_size: int = 100,
        concurrency: int = 1,
        rate: float | None = None,
        timeout: float = 30.0,
        retries: int = 6,
        skip_refused: bool = False,
    ) -> None:
        """Configure the endpoint. No request is sent until it is called.

        Args:
            url: Where to post queries. Its user and query parts are never stored or logged,
                except for parameters that select a model, such as `model` and `version`. For
                the Open Inference Protocol over gRPC, it is "grpc://HOST:PORT/MODEL", or
                "grpcs://..." with TLS, and may end in "/versions/VERSION".
            protocol: A name from docs/reference/endpoints.md, such as "mlflow". By default
                "json" if there is a `template`, and otherwise the protocol that the URL's suffix
                implies.
            template: A JSON request in which "{{rows}}", "{{records}}", "{{texts}}" or
                "{{images}}" stands for the batch; "{{row}}", "{{record}}", "{{text}}" or
                "{{image}}" for one query a request; and "{{columns}}" for the column names.
            answer_path: Where the answers are in the response, such as "results.*.scores". By
                default, where the protocol puts them.
            output: The output to read. By default the probabilities, or a regressor's number.
            layout: "channels-first" or "channels-last", where the model's metadata does not say.
            inputs: The column or columns that each input takes, where its name does not say.
            preprocessor: The directory with the model's tokenizer.json or
                preprocessor_config.json, if it takes tokens or image tensors.
            model: For "openai": the model to query. By default the server's only one.
            prompt_format: For "openai": the format of its training texts, as in
                `LanguageModel`. By default a line for each turn.
            metadata: Whether to ask the server how the model takes its inputs.
            headers: Sent with each request, as metadata over gRPC, and never stored or logged.
            auth: A user and a password, an `httpx.Auth`, or a function that signs a request. It
                runs for each request, and is never stored or logged. It is for HTTP only.
            verify: A file or directory of certificate authorities to trust, an `ssl.SSLContext`,
                or False to trust any certificate. gRPC takes only a file or a directory.
            cert: A client certificate: one PEM file, (certificate, key) or
                (certificate, key, password). gRPC takes no password.
            batch_size: The maximum number of queries per request.
            concurrency: The maximum number of concurrent requests.
            rate: The maximum number of requests per second. By default there is no limit.
            timeout: Seconds to wait for a response.
            retries: The maximum number of retries after a timeout, an incomplete response, or a
                status such as HTTP 429 or 503 or gRPC UNAVAILABLE. Retry-After is honoured up to
                an hour.
            skip_refused: Split a batch that gets HTTP 400, 413 or 422 or gRPC INVALID_ARGUMENT,
                and record the queries that are still rejected as "no answer". This also applies
                to an error that the model raises, as long as it answers queries for other records.

        Raises:
            InvalidInputError: A setting is malformed, or no protocol fits the settings.
        """
        _check_auth(auth)
        context = create_ssl_context(verify, cert)
        try:
            parts, parsed_url, parsed_headers = (
                urlsplit(url),
                httpx.URL(url),
                httpx.Headers(headers),
            )
        except ValueError, TypeError, AttributeError, httpx.InvalidURL:
            raise InvalidInputError(
                "The endpoint's URL or one of its headers is malformed."
            ) from None
        if f"{parts.scheme}://" not in URL_SCHEMES or not parts.hostname:
            raise InvalidInputError(
                "An endpoint's URL must start with http:// or https://, or with grpc:// or "
                "grpcs://, followed by a host."
            )
        _check_limits(batch_size, concurrency, rate, timeout, retries)
        check_prompt_format(prompt_format)
        self.suspect_name = sanitize_url(
            str(parsed_url.copy_set_param("model", model)) if model else url
        )
        self._options = ProtocolOptions(
            template,
            answer_path,
            output,
            InputOptions.from_arguments(layout, inputs, preprocessor),
            model,
            prompt_format,
        )
        self._sender: RequestSender
        if f"{parts.scheme}://" in GRPC_SCHEMES:
            from mefa._adapters.grpc.client import GrpcSender, create_channel

            if auth is not None:
                raise InvalidInputError(
                    "A gRPC endpoint takes no `auth`. Put a token in `headers`."
                )
            self._protocol = choose_grpc_protocol(protocol, self._options)
            self._sender = GrpcSender(
                create_channel(parsed_url, verify, cert),
                parsed_url.path,
                name=self.suspect_name,
                metadata=parsed_headers.multi_items(),
                timeout=timeout,
                rate=rate,
                retries=retries,
            )
        else:
            self._protocol = choose_protocol(parts.path, protocol, self._options)
            self._sender = HttpSender(
                httpx.Client(headers=headers, auth=auth, verify=context, timeout=timeout),
                parsed_url,
                name=self.suspect_name,
                passwords=[parsed_url.password, *(auth[1:] if isinstance(auth, tuple) else ())],
                rate=rate,
                retries=retries,
            )
        self._metadata, self._skip_refused = metadata, skip_refused
        # Credentials may select the model, and those in an object or a file cannot be compared.
        has_credentials = auth or cert or isinstance(verify, ssl.SSLContext)
        self._identity = repr(
            [
                url,
                sorted(parsed_headers.multi_items()),
                self._protocol.__name__,
                self._options,
                metadata,
                skip_refused,
                generate_identity_token() if has_credentials else None,
            ]
        )
        is_single_query = self._protocol(self._options, PredictionSpec()).is_single_query
        # A model fault is attributed to a record only if another record is answered.
        single_query_count = SINGLE_RECORD_SAMPLE_SIZE if skip_refused else 1
        self.queries_per_request = single_query_count if is_single_query else batch_size
        self.max_concurrent_requests = concurrency
        self._default_session = self._create_session(PredictionSpec())

    def close(self) -> None:
        """Close its connections, after which it takes no queries. A `with` block calls this.

        They are also closed when the endpoint is garbage collected.
        """
        self._sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Endpoint({self.suspect_name!r})"

    def __call__(self, records: Records) -> list[Any]:
        """Query the endpoint for a batch of records, with rate limiting and retries.

        Args:
            records: A DataFrame, an array with the records along its first axis, or a list of
                texts or of images.

        Returns:
            An answer for each record, or None where there is none.

        Raises:
            SuspectError: The endpoint refuses, keeps failing or answers in an unknown form.
            InvalidInputError: A header is malformed, the records do not fit the model's inputs, or
                its output is ambiguous.
        """
        return self._default_session(to_records(records))

    def create_task_predictor(
        self, output_kind: OutputKind, classes: Sequence[str]
    ) -> Callable[[Records], Any]:
        """Return the prediction function for one audit.

        The function detects the model's capabilities again, and shares the endpoint's rate limit.

        Args:
            output_kind: "probabilities", or "number" for a regressor or one score per record; or
                "language".
            classes: The dataset's class names, used to select the model's output.
        """
        if self._protocol.is_for_language != (output_kind == "language"):
            raise InvalidInputError(
                "The protocol \"openai\" is required for a fingerprint with task='language', and "
                "supports no other task. For another API, pass a function that calls it."
            )
        if type(self).__call__ is not Endpoint.__call__:  # A subclass overrides `__call__`.
            return self
        return self._create_session(PredictionSpec(output_kind, classes))

    def _create_session(self, spec: PredictionSpec) -> EndpointSession:
        protocol = self._protocol(self._options, spec)
        return EndpointSession(
            self._sender, protocol, metadata=self._metadata, skip_refused=self._skip_refused
        )


def _check_auth(auth: object) -> None:
    is_pair = isinstance(auth, tuple) and [type(item) for item in auth] == [str, str]
    is_signer = isinstance(auth, httpx.Auth) or (callable(auth) and not isinstance(auth, type))
    if not (auth is None or is_pair or is_signer):
        raise InvalidInputError(
            "`auth` must be (user, password), an instance of httpx.Auth, or a function that signs "
            f"a request, got {type(auth).__name__}. Put a fixed token in `headers`."
        )


def _check_limits(
    batch_size: int, concurrency: int, rate: float | None, timeout: float, retries: int
) -> None:
    counts = ("batch_size", batch_size, 1), ("concurrency", concurrency, 1), ("retries", retries, 0)
    for name, count, minimum in counts:
        if count < minimum:
            raise InvalidInputError(f"`{name}` must be at least {minimum}, got {count}.")
    for name, value in (("rate", 1 if rate is None else rate), ("timeout", timeout)):
        if value <= 0:
            raise InvalidInputError(f"`{name}` must be above zero, got {value}.")
