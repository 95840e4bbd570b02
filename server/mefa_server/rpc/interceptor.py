"""Applies access control, name resolution, limits, metrics and error conversion to every call."""

import asyncio
import dataclasses
import hmac
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status
from prometheus_client import Counter, Gauge, Histogram

from mefa._common.conventions import ERROR_DOMAIN, RESOURCE_KINDS
from mefa.v1.jobs_pb2 import Failure
from mefa_server import limits
from mefa_server.audits.auditors import redact_error, redact_message
from mefa_server.errors import (
    IdleTimeoutError,
    InvalidInputError,
    PermissionDeniedError,
    ServiceError,
    UnauthenticatedError,
)
from mefa_server.faults import report_failure
from mefa_server.rpc.lookup import ReferenceResolver, find_resource_ids
from mefa_server.rpc.scheduling import BacklogLimiter, ConcurrencyLimiter, TenantScheduler
from mefa_server.storage.credentials import (
    DEFAULT_TENANT,
    Caller,
    find_caller,
    hash_token,
    load_valid_tokens,
)
from mefa_server.storage.database import Database
from mefa_server.storage.store import Store

# Methods that are not listed here require an owner token.
_AUDITOR_METHODS = frozenset(
    {
        *("GetFingerprint", "ListFingerprints", "GetPublicKey", "ServerReflectionInfo"),
        *("CreateAudit", "GetAudit", "ListAudits", "RaiseBudget", "ListQueries", "Authenticate"),
        "ConfirmSuspect",
        *("ApplyMonitor", "GetMonitor", "ListMonitors", "RunRound"),
        *("ListAlerts", "AcknowledgeAlert"),
    }
)

_LOCAL_CALLER = Caller(DEFAULT_TENANT, "owner")
_ANONYMOUS_CALLER = Caller("", "auditor")  # a caller that has not yet presented a valid token

current_caller: ContextVar[Caller] = ContextVar("caller")

_CALL_COUNTER = Counter("mefa_calls", "Finished calls.", ["method", "status"])
_CALL_DURATION_HISTOGRAM = Histogram(
    "mefa_call_seconds", "How long calls and streams lasted.", ["method"]
)
_OPEN_STREAMS_GAUGE = Gauge("mefa_open_streams", "Streaming calls in progress.")
ANSWER_COUNTER = Counter("mefa_answers", "Answers received from suspects.")
UNFINISHED_JOBS_GAUGE = Gauge("mefa_unfinished_jobs", "Jobs queued or running, on any replica.")

_log = logging.getLogger(__name__)

ServicerContext = grpc.aio.ServicerContext[Any, Any]

_TOKEN_RECHECK_SECONDS = 0.25
_MAX_PENDING_HEALTH_CHECKS = 64  # health checks whose request has not arrived


def get_current_tenant() -> str:
    """Return the tenant of the current caller."""
    return current_caller.get().tenant


class TokenAuthenticator:
    """Maps bearer tokens to callers, and caches the mapping for scheduling."""

    def __init__(self, database: Database, local_token: str = "") -> None:
        """Accept the tokens in `database`, and `local_token` as this process's owner token."""
        self._database = database
        self._local_digest = hash_token(local_token) if local_token else ""
        self._callers_by_digest: dict[str, Caller] = {}

    def refresh_cache(self) -> set[Caller]:
        """Cache all valid tokens, and return their callers and the anonymous caller.

        The cache keeps calls with valid tokens from queuing behind a flood of invalid ones.
        """
        self._callers_by_digest = load_valid_tokens(self._database) | {
            self._local_digest: _LOCAL_CALLER
        }
        return {_ANONYMOUS_CALLER, *self._callers_by_digest.values()}

    def get_cached_caller(self, authorization: str) -> Caller | None:
        """Return the cached caller for the `authorization` header, or None, without blocking.

        The result only selects the queue that a call joins. It does not authenticate the call.
        """
        return self._callers_by_digest.get(hash_token(authorization.partition(" ")[2]))

    def authenticate(self, authorization: str) -> Caller:
        """Return the caller for the `authorization` header. This may block on the database.

        Raises:
            UnauthenticatedError: The token is missing, unknown or revoked.
        """
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise UnauthenticatedError(
                "A token is needed, as the metadata `authorization: Bearer TOKEN`. The server "
                "wrote its first one to the file owner-token in its store."
            )
        is_local = hmac.compare_digest(digest := hash_token(token), self._local_digest)
        caller = _LOCAL_CALLER if is_local else find_caller(self._database, token)
        if caller is None:
            self._callers_by_digest.pop(digest, None)
            raise UnauthenticatedError("The token is unknown or revoked. Ask for a new one.")
        self._callers_by_digest[digest] = caller
        return caller


def _authorize_method(caller: Caller, method: str) -> None:
    """Raise PermissionDeniedError unless `caller` may call the gRPC method `method`."""
    if not caller.is_owner and method not in _AUDITOR_METHODS:
        raise PermissionDeniedError(f"{method} needs an owner's token; this is an auditor's.")


def redact_for_caller(message: Any) -> None:
    """Clear the fields of `message` that the current caller may not see."""
    if not current_caller.get().is_owner:
        redact_message(message)


@dataclass
class CallRecord:
    """The caller and the resource ids of a call, as far as they are known."""

    caller: Caller = _ANONYMOUS_CALLER
    resource_ids: list[str] = dataclasses.field(default_factory=list)

    def add_resources(self, message: Any) -> None:
        """Record the ids of the resources that `message` refers to."""
        self.resource_ids += find_resource_ids(message)


async def _abort_call(context: ServicerContext, failure: Failure) -> None:
    """End the call with the status of `failure`, and a `google.rpc.ErrorInfo` in its details."""
    code = grpc.StatusCode[failure.status]
    status = Status(code=code.value[0], message=failure.message)
    status.details.add().Pack(
        ErrorInfo(reason=failure.reason or failure.status, domain=ERROR_DOMAIN)
    )
    await context.abort(code, failure.message, rpc_status.to_status(status).trailing_metadata)


@asynccontextmanager
async def report_call(method: str, context: ServicerContext) -> AsyncIterator[CallRecord]:
    """Yield the record of a call, and write it to the access log and the metrics on exit.

    An exception aborts the call with its status. The message is redacted unless the caller is an
    owner.
    """
    start_time, status, record, peer = time.monotonic(), "CANCELLED", CallRecord(), context.peer()
    try:
        yield record
        status = "OK"
    except Exception as error:
        if context.done():  # A write failed because the client has disconnected.
            return
        failure = report_failure(error)
        status = failure.status
        if not record.caller.is_owner:
            failure = Failure(status=status, message=redact_error(error, failure))
        await _abort_call(context, failure)
    finally:
        seconds = time.monotonic() - start_time
        _CALL_COUNTER.labels(method, status).inc()
        _CALL_DURATION_HISTOGRAM.labels(method).observe(seconds)
        fields = {
            "method": method,
            "status": status,
            "seconds": round(seconds, 4),
            "tenant": record.caller.tenant,
            "token_id": record.caller.token_id,
            "peer": peer,
            "resources": list(dict.fromkeys(record.resource_ids)),
        }
        _log.info("call", extra=fields)


@dataclass(frozen=True)
class _Call:
    method: str
    authorization: str
    handler: Any  # the servicer's RpcMethodHandler

    def parse_request(self, message: bytes) -> Any:
        try:
            return self.handler.request_deserializer(message)
        except DecodeError:
            raise InvalidInputError(f"The message is not a {self.method} request.") from None


class RequestInterceptor(grpc.aio.ServerInterceptor):
    """The interceptor for all calls.

    Servicers implement unary methods as blocking code, which this class runs in a thread.
    """

    def __init__(
        self, authenticator: TokenAuthenticator, store: Store, scheduler: TenantScheduler
    ) -> None:
        self._authenticator, self._store, self._scheduler = authenticator, store, scheduler
        self._stream_limiter = ConcurrencyLimiter("streams")
        self._call_limiter = ConcurrencyLimiter("calls")
        self._backlog_limiter = BacklogLimiter()
        self._pending_health_checks: list[asyncio.Timeout] = []
        _OPEN_STREAMS_GAUGE.set_function(lambda: len(self._stream_limiter))

    async def abort_revoked_streams(self) -> None:
        """Refresh the token cache, and abort the open streams of revoked tokens."""
        # Read the callers first, because a token may be issued and used during the refresh.
        callers = self._stream_limiter.callers
        self._stream_limiter.abort_calls(
            callers - await asyncio.to_thread(self._authenticator.refresh_cache)
        )

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        """Return a handler that wraps the servicer's, or None for an unknown method."""
        if (handler := await continuation(handler_call_details)) is None:
            return None
        service, _, method = handler_call_details.method.rpartition("/")
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        behavior = (
            self._handle_stream
            if handler.request_streaming or handler.response_streaming
            else self._handle_unary
        )
        if service == "/grpc.health.v1.Health":
            behavior = self._handle_health_check
        # Read all requests as streams, or gRPC would wait indefinitely on a call that sends none.
        create_handler: Any = grpc.stream_unary_rpc_method_handler
        if handler.response_streaming:
            create_handler = grpc.stream_stream_rpc_method_handler
        call = _Call(method, str(authorization), handler)
        return create_handler(
            partial(behavior, call), response_serializer=handler.response_serializer
        )

    async def _handle_unary(
        self, call: _Call, requests: AsyncIterator[bytes], context: ServicerContext
    ) -> Any:
        def handle_message(message: bytes) -> Any:
            current_caller.set(caller := self._authorize_call(call, record))
            request = ReferenceResolver(self._store, caller).resolve(call.parse_request(message))
            record.add_resources(request)
            return _finish_response(call.handler.unary_unary(request, context), record)

        async with report_call(call.method, context) as record:
            caller = self._authenticator.get_cached_caller(call.authorization)
            record.caller = caller = caller or await self._authorize_in_thread(call, record)
            async with self._call_limiter.acquire_slot(caller):
                message = await _receive_single_message(requests)
                with self._backlog_limiter.reserve_bytes(caller.tenant, message):
                    return await self._scheduler.run_blocking(
                        caller.tenant, handle_message, message
                    )

    async def _handle_stream(
        self, call: _Call, requests: AsyncIterator[bytes], context: ServicerContext
    ) -> Any:
        async with report_call(call.method, context) as record:
            current_caller.set(caller := await self._authorize_in_thread(call, record))
            handler, messages = call.handler, self._read_requests(call, record, requests)
            async with self._stream_limiter.acquire_slot(caller), aclosing(messages):
                handler_input = messages if handler.request_streaming else await anext(messages)
                if not handler.response_streaming:
                    return _finish_response(
                        await handler.stream_unary(handler_input, context), record
                    )
                respond = handler.stream_stream or handler.unary_stream
                async with aclosing(respond(handler_input, context)) as responses:
                    async for response in responses:
                        redact_for_caller(response)
                        async with _enforce_idle_timeout():
                            await context.write(response)
        return None

    async def _handle_health_check(
        self, call: _Call, requests: AsyncIterator[bytes], context: ServicerContext
    ) -> Any:
        """Handle a health check, which requires no token."""
        try:
            request = call.parse_request(await self._receive_health_request(requests))
            if call.handler.unary_unary:
                return await call.handler.unary_unary(request, context)
            async with self._stream_limiter.acquire_slot(_ANONYMOUS_CALLER):
                return await call.handler.unary_stream(request, context)
        except ServiceError as error:
            await _abort_call(context, report_failure(error))

    async def _receive_health_request(self, requests: AsyncIterator[bytes]) -> bytes:
        """Return the request of a health check.

        If too many checks are waiting for their requests, the oldest times out immediately, so that
        a new check is never rejected.
        """
        pending = self._pending_health_checks
        if len(pending) >= _MAX_PENDING_HEALTH_CHECKS and not pending[0].expired():
            pending.pop(0).reschedule(0)
        pending.append(timeout := asyncio.timeout(limits.REQUEST_TIMEOUT_SECONDS))
        try:
            return await _receive_single_message(requests, timeout)
        finally:
            with suppress(ValueError):
                pending.remove(timeout)

    def _authorize_call(self, call: _Call, record: CallRecord) -> Caller:
        record.caller = self._authenticator.authenticate(call.authorization)
        _authorize_method(record.caller, call.method)
        return record.caller

    async def _authorize_in_thread(self, call: _Call, record: CallRecord) -> Caller:
        """Authenticate and authorize `call` in a thread, within the concurrency limit."""
        cached_caller = (
            self._authenticator.get_cached_caller(call.authorization) or _ANONYMOUS_CALLER
        )
        record.caller = cached_caller  # for the log, if the limiter refuses the call
        async with self._call_limiter.acquire_slot(cached_caller):
            return await self._scheduler.run_blocking(
                cached_caller.tenant, self._authorize_call, call, record
            )

    async def _read_requests(
        self, call: _Call, record: CallRecord, requests: AsyncIterator[bytes]
    ) -> AsyncGenerator[Any]:
        """Yield a stream's resolved requests while they arrive and its token remains valid."""
        caller, authorized_at = record.caller, time.monotonic()
        resolver = ReferenceResolver(self._store, caller)
        receive = (
            _receive_next_message if call.handler.request_streaming else _receive_single_message
        )
        while (message := await receive(requests)) is not None:
            with self._backlog_limiter.reserve_bytes(caller.tenant, message):
                if time.monotonic() > authorized_at + _TOKEN_RECHECK_SECONDS:
                    await self._authorize_in_thread(call, record)
                    authorized_at = time.monotonic()
                request = call.parse_request(message)
                # Use a thread only for a lookup, because audits send many small messages.
                if resolver.needs_lookup(request):
                    await self._scheduler.run_blocking(caller.tenant, resolver.resolve, request)
                request = resolver.resolve(request)
                if not record.resource_ids:  # The first message names the stream's resources.
                    record.add_resources(request)
                yield request
            message = request = None  # Free both, because the stream may be idle for an hour.


def _finish_response(response: Any, record: CallRecord) -> Any:
    """Record the resource that a call has created or read, and redact `response`."""
    for field, value in response.ListFields():
        if field.name in RESOURCE_KINDS:
            record.add_resources(value)
    redact_for_caller(response)
    return response


async def _receive_single_message(
    requests: AsyncIterator[bytes], timeout: asyncio.Timeout | None = None
) -> bytes:
    """Return the single request of a call, which must arrive before the timeout."""
    try:
        async with timeout or asyncio.timeout(limits.REQUEST_TIMEOUT_SECONDS):
            return await anext(requests)
    except StopAsyncIteration:
        raise InvalidInputError("The call sent no request.") from None
    except TimeoutError:
        raise IdleTimeoutError(
            f"The call sent no request in {limits.REQUEST_TIMEOUT_SECONDS} seconds."
        ) from None


async def _receive_next_message(requests: AsyncIterator[bytes]) -> bytes | None:
    async with _enforce_idle_timeout():
        return await anext(requests, None)


@asynccontextmanager
async def _enforce_idle_timeout() -> AsyncIterator[None]:
    """Raise IdleTimeoutError if the block takes longer than `limits.IDLE_TIMEOUT_SECONDS`."""
    try:
        async with asyncio.timeout(limits.IDLE_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise IdleTimeoutError(
            f"The stream was idle for {limits.IDLE_TIMEOUT_SECONDS:,} seconds. Open a new one; "
            "answers already sent are kept."
        ) from None
