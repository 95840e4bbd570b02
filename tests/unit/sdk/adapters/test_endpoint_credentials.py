"""Endpoints behind signed requests, expiring tokens and private certificate authorities."""

import ssl

import click
import numpy as np
import pytest
import trustme
from click.testing import CliRunner

import mefa
from mefa import Endpoint
from mefa._adapters.suspect import build_suspect
from mefa.cli.options import get_audit_settings, load_suspect, suspect_options
from tests.support.http_suspects import V1, RenewingAuth, serve_http

RECORD, ANSWER = np.ones((1, 1)), {"predictions": [0.5]}


RENEWING = RenewingAuth()


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """The URL of a server that requires a client certificate, and the certificate directory."""
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    client_certificate = authority.issue_cert("client.example")
    authority.cert_pem.write_to_path(directory / "ca")
    client_certificate.private_key_and_cert_chain_pem.write_to_path(directory / "both")
    client_certificate.cert_chain_pems[0].write_to_path(directory / "cert")
    client_certificate.private_key_pem.write_to_path(directory / "key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=directory / "ca")
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve_http(lambda body, headers: ANSWER, tls=context) as url:
        yield url + V1, directory


def test_a_token_that_expires_is_renewed():
    valid = ["token-secret-0", "token-secret-1"]

    def respond(body, headers):
        return ANSWER if headers["X-Token"] == valid[0] and valid.pop(0) else (401, {}, {})

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V1, auth=RenewingAuth())
        assert endpoint(RECORD) == endpoint(RECORD) == [0.5]
    assert not valid


def test_a_broken_auth_is_named_but_not_quoted():
    def failing_auth(request):
        raise KeyError("client-secret")

    with (
        serve_http(lambda body, headers: ANSWER) as url,
        pytest.raises(mefa.SuspectError) as raised,
    ):
        Endpoint(url + V1, auth=failing_auth)(RECORD)
    with pytest.raises(mefa.InvalidInputError) as refused:
        Endpoint(url + V1, auth="token-secret")
    for caught in (raised, refused):
        assert "`auth`" in str(caught.value)
        assert "secret" not in str(caught.value)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_private_authority_and_a_client_certificate_are_used(tls_server):
    url, directory = tls_server
    for options in (
        {"verify": str(directory / "ca"), "cert": directory / "both"},
        {"verify": directory / "ca", "cert": (directory / "cert", directory / "key")},
        {"verify": ssl.create_default_context(cafile=directory / "ca"), "cert": directory / "both"},
        {"verify": False, "cert": directory / "both"},
    ):
        assert Endpoint(url, **options)(RECORD) == [0.5]
    with pytest.raises(mefa.SuspectError, match=r"not trusted.*`verify`"):
        Endpoint(url, cert=directory / "both")(RECORD)
    with pytest.raises(mefa.SuspectError, match="still fails"):
        Endpoint(url, verify=directory / "ca", retries=0)(RECORD)


@pytest.mark.parametrize("option", ["verify", "cert"])
@pytest.mark.parametrize("file", ["absent", "key"])
def test_a_file_that_holds_no_certificate_is_refused(tls_server, option, file):
    url, directory = tls_server
    with pytest.raises(mefa.InvalidInputError, match=f"Cannot load `{option}`"):
        Endpoint(url, **{option: directory / file})


def test_a_key_differs_with_credentials_and_with_how_records_are_sent(tls_server):
    url, directory = tls_server
    options = [
        *(
            {"auth": auth}
            for auth in (None, ("a", "1"), ("a", "2"), RenewingAuth(), RenewingAuth())
        ),
        *(
            {"cert": directory / "both"},
            {"verify": ssl.create_default_context(cafile=directory / "ca")},
        ),
        *({"layout": "channels-first"}, {"inputs": {"x": "a"}}, {"metadata": False}),
    ]
    keys = {
        build_suspect(Endpoint(url, **each), ["no", "yes"]).compute_key("f") for each in options
    }
    assert len(keys) == len(options)


def test_the_cli_accepts_the_tls_and_auth_options(tls_server):
    url, directory = tls_server

    @click.command()
    @suspect_options
    def query_endpoint(**settings):
        print(load_suspect(url, settings)(RECORD), get_audit_settings(settings))

    def run(*flags):
        return CliRunner().invoke(query_endpoint, list(map(str, flags))).output

    pair = "--cert", directory / "cert", "--cert-key", directory / "key"
    assert (
        run("--verify", directory / "ca", *pair, "--auth", f"{__name__}:RENEWING") == "[0.5] {}\n"
    )
    assert run("--no-verify", *pair, "--no-metadata", "--input", "x=0") == "[0.5] {}\n"
    assert "needs --cert" in run(*pair[2:])
    assert "INPUT=COLUMN" in run("--input", "x")
