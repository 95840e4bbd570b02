"""Credentials that an endpoint's `auth` adds appear in no error, stored audit or log."""

import pytest

import mefa
from mefa import Endpoint
from tests.support.http_suspects import V1, RenewingAuth, serve_http


def sign_url(request):
    request.url = request.url.copy_add_param("signature", "url-secret")
    return request


@pytest.mark.parametrize("auth", [RenewingAuth(), ("me", "password-secret"), sign_url])
def test_auth_credentials_are_never_stored_or_shown(client, server, array_fingerprint, auth):
    secret = {tuple: "password-secret", RenewingAuth: "token-secret-0"}.get(
        type(auth), "url-secret"
    )

    def respond(body, headers):
        return 403, {}, f"bad {secret} {headers['Authorization']}"

    with serve_http(respond) as url, pytest.raises(mefa.SuspectError) as caught:
        client.audit(array_fingerprint, endpoint := Endpoint(url + V1, auth=auth))
    audit = client.get_audit(caught.value.audit_id).message
    all_output = f"{caught.value} {endpoint} {endpoint._identity} {audit} {server.log.read_text()}"
    assert 'HTTP 403 "bad ***' in all_output
    assert "secret" not in all_output
    assert "Basic " not in all_output
