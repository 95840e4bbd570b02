"""Sends a monitor's alerts as webhooks, signed as the Standard Webhooks specification requires."""

import base64
import binascii
import json
from datetime import UTC, datetime
from typing import Any

import httpx
import pydantic
from standardwebhooks import Webhook

from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import Verdict

_SECRET_PREFIX = "whsec_"
_MIN_SECRET_BYTES = 24  # the specification's minimum
_TIMEOUT_SECONDS = 15


class WebhookSettings(pydantic.BaseModel):
    """A `webhook` table of a fleet file."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)

    url: pydantic.HttpUrl = pydantic.Field(strict=False, repr=False)
    secret: str = pydantic.Field(repr=False)

    @pydantic.field_validator("secret")
    @classmethod
    def _check_secret(cls, secret: str) -> str:
        try:
            key = base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
        except binascii.Error, ValueError:
            key = b""
        if len(key) < _MIN_SECRET_BYTES:
            raise ValueError(
                f"Give at least {_MIN_SECRET_BYTES} random bytes in base64, as printed by "
                f"`openssl rand -base64 32`, with or without the prefix {_SECRET_PREFIX}"
            )
        return secret


class DeliveryError(Exception):
    """A webhook was not accepted. The message has no URL, which may be a secret."""


def create_http_client() -> httpx.Client:
    """Return a client for `send_alert`, which threads can share."""
    return httpx.Client(timeout=_TIMEOUT_SECONDS)


def send_alert(
    client: httpx.Client, settings: WebhookSettings, monitor: pb.Monitor, alert: pb.Alert
) -> None:
    """Post `alert` once, or raise `DeliveryError` unless the response has a 2xx status."""
    body, now = json.dumps(_build_payload(monitor, alert)), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": alert.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.secret).sign(alert.id, now, body),
    }
    try:
        # The body of the response is never read, however large it is.
        with client.stream("POST", str(settings.url), content=body, headers=headers) as response:
            if not response.is_success:
                raise DeliveryError(f"HTTP {response.status_code}")
    except httpx.HTTPError as error:
        raise DeliveryError(type(error).__name__) from None


def describe_round(completed: pb.Round) -> dict[str, Any]:
    """Return the fields of a round for a webhook or a log line."""
    return {
        "round": completed.number,
        "verdict": Verdict.Name(completed.verdict).removeprefix("VERDICT_"),
        "audit_id": completed.audit_id,
    }


def _build_payload(monitor: pb.Monitor, alert: pb.Alert) -> dict[str, Any]:
    kind = pb.AlertKind.Name(alert.kind).removeprefix("ALERT_KIND_").lower()
    details = describe_round(alert.round) if alert.HasField("round") else {"failure": alert.failure}
    return {
        "type": f"monitor.{kind}",
        "timestamp": alert.create_time,
        "data": {"monitor": monitor.name, "monitor_id": monitor.id, "number": alert.number}
        | details,
    }
