"""Defines the commands for service operators. They import the server package lazily."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from mefa._common.conventions import parse_size
from mefa.cli.options import (
    DIRECTORY,
    EXISTING_FILE,
    announce_new_store,
    combine_options,
    drop_unset_options,
    exit_cleanly_on_sigterm,
    store_option,
)
from mefa.cli.output import print_table
from mefa.errors import MefaError


def _create_env_option[F: Callable[..., Any]](
    name: str, help_text: str, **attributes: Any
) -> Callable[[F], F]:
    """Return the option --`name`, which can also be set by a MEFA_* environment variable."""
    variable = f"MEFA_{name.upper().replace('-', '_')}"
    return click.option(
        f"--{name}", envvar=variable, show_envvar=True, help=help_text, **attributes
    )


@contextmanager
def server_context() -> Iterator[None]:
    """Prepare the environment for server code, and convert its unexpected errors to CLI errors."""
    from mefa_server.app.settings import configure_process

    configure_process()
    try:
        yield
    except ModuleNotFoundError as error:
        extra = "cluster" if error.name in ("boto3", "psycopg", "distributed") else "server"
        raise click.ClickException(f"This needs `pip install 'mefa[{extra}]'` ({error}).") from None
    except click.ClickException, click.Abort, MefaError:
        raise
    except Exception as error:
        from mefa_server.faults import format_operator_message

        raise click.ClickException(format_operator_message(error)) from None


def _with_location(command: Callable[..., None]) -> Callable[..., None]:
    """Add the storage options to `command`, and pass a `StoreLocation` as its first argument."""

    @combine_options(
        store_option,
        _create_env_option(
            "database",
            "The postgresql:// URL of the catalogue (default: SQLite in --store).",
            default="",
        ),
        _create_env_option(
            "files",
            "The s3://BUCKET/PREFIX URL under which to keep files (default: in --store).",
            default="",
        ),
    )
    @functools.wraps(command)
    def wrapper(store: Path, database: str, files: str, **kwargs: Any) -> None:
        with server_context():
            from mefa_server.storage.store import StoreLocation

            command(StoreLocation(store.absolute(), database, files), **kwargs)

    return wrapper


@click.command()
@_create_env_option("listen", "The HOST:PORT to listen on (default 127.0.0.1:50051).")
@_create_env_option("tls-certificate", "The server's certificate chain.", type=EXISTING_FILE)
@_create_env_option("tls-key", "The private key of --tls-certificate.", type=EXISTING_FILE)
@_create_env_option(
    "tls-client-ca", "Require client certificates signed by this CA.", type=EXISTING_FILE
)
@_create_env_option(
    "behind-proxy",
    "Allow plaintext on a non-loopback address, because a proxy terminates TLS.",
    is_flag=True,
)
@_create_env_option(
    "first-token-file",
    "A file with the owner token for a store that has never had a token (default: generate one).",
    type=EXISTING_FILE,
)
@_create_env_option(
    "workers",
    "The number of processes that train models (default: one per core).",
    type=click.IntRange(1),
)
@_create_env_option(
    "file-memory",
    "The memory limit for reading uploads and writing downloads (default: half of the total "
    "memory).",
    type=parse_size,
    metavar="SIZE",
)
@_create_env_option("dask", "Train models on the Dask scheduler at this address.")
@_create_env_option(
    "text-encoder",
    "The text encoder, as a hub name, a directory or none (default all-MiniLM-L6-v2).",
)
@_create_env_option(
    "photo-encoder", "The photo encoder, as a hub name, a directory or none (default dinov2-small)."
)
@_create_env_option(
    "language-model",
    "The reference language model to fine-tune, as a hub name or a directory (default distilgpt2).",
)
@_create_env_option(
    "authentication-only",
    "Run no jobs, leaving them to other replicas. This mode does not need torch.",
    is_flag=True,
)
@_create_env_option("metrics", "Serve Prometheus metrics on HOST:PORT.")
@_create_env_option(
    "log-level",
    "The minimum level of the messages to log (default info).",
    type=click.Choice(["info", "warning", "error"]),
)
@_with_location
def serve(location: Any, **settings: Any) -> None:
    """Run the gRPC server."""
    from mefa_server.app import admin, server
    from mefa_server.app.settings import Settings

    def on_ready(store: Any, address: str) -> None:
        if path := admin.ensure_first_token(store):
            click.echo(f"The first owner's token is in {path}. Move it somewhere safe.")
        click.echo(f"Serving on {address}")

    server.serve(Settings(location=location, **drop_unset_options(**settings)), on_ready)


@click.command()
@_create_env_option(
    "server", "The server's HOST:PORT (default 127.0.0.1:50051).", default="127.0.0.1:50051"
)
@_create_env_option(
    "ca", "The CA certificate with which to verify the server, if it uses TLS.", type=EXISTING_FILE
)
@_create_env_option(
    "identity",
    "The client's certificate and private key, for mutual TLS.",
    type=EXISTING_FILE,
    nargs=2,
)
def health(server: str, ca: Path | None, identity: tuple[Path, Path] | None) -> None:
    """Check a server's health. The exit code is 0 if it is serving."""
    with server_context():
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        from mefa._transport.connection import open_channel

    with open_channel(server, None, ca, identity) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
        except grpc.RpcError as error:
            raise click.ClickException(f"{server} does not answer: {error.details()}") from None
    if reply.status != reply.SERVING:
        raise click.ClickException(f"{server} is not serving. Unless it is stopping, see its log.")
    click.echo("serving")


@click.group()
def token() -> None:
    """Create, list and revoke tokens, on the server's machine."""


@token.command("create")
@click.option(
    "--tenant",
    default="default",
    show_default=True,
    help="The tenant whose resources the token can access.",
)
@click.option(
    "--role",
    type=click.Choice(["owner", "auditor"]),
    required=True,
    help="The role, which determines the calls that the token can make.",
)
@_with_location
def create_token(location: Any, tenant: str, role: Any) -> None:
    """Create and print a token. It cannot be shown again."""
    from mefa_server.storage import credentials
    from mefa_server.storage.store import Store

    with (
        announce_new_store(location.directory),
        closing(Store(location)) as store,
        store.database.write() as connection,
    ):
        issued = credentials.issue_token(connection, credentials.Caller(tenant, role))
    click.echo(issued)


@token.command("list")
@_with_location
def list_tokens(location: Any) -> None:
    """List tokens by id, which is the part between a token's underscores."""
    from mefa_server.app import admin
    from mefa_server.storage import credentials

    with (
        admin.open_existing_store(location, read_only=True) as store,
        store.database.read() as connection,
    ):
        rows = [list(row.values()) for row in credentials.list_tokens(connection)]
    print_table(["id", "tenant", "role", "revoked"], rows)


@token.command("revoke")
@click.argument("token_id", metavar="ID")
@_with_location
def revoke_token(location: Any, token_id: str) -> None:
    """Revoke a token on every replica, and cancel its open calls."""
    from mefa_server.app import admin

    with admin.open_existing_store(location) as store:
        admin.revoke_token(store, token_id)


@click.group()
def tenant() -> None:
    """Show and limit each tenant's storage, on the server's machine."""


@tenant.command("list")
@_with_location
def list_tenants(location: Any) -> None:
    """List tenants, with their storage usage and caps in bytes."""
    from mefa_server.app import admin

    with admin.open_existing_store(location, needs_files=True, read_only=True) as store:
        tenants = admin.describe_tenants(store)
    rows = [
        [name, f"{used:,}", "none" if cap is None else f"{cap:,}"] for name, used, cap in tenants
    ]
    print_table(["tenant", "stored", "cap"], rows)


@tenant.command("cap")
@click.argument("name")
@click.argument("size", type=lambda text: None if text.lower() == "none" else parse_size(text))
@_with_location
def cap_tenant(location: Any, name: str, size: int | None) -> None:
    """Limit the storage of tenant NAME to a SIZE such as 20GB, or remove the cap with none."""
    from mefa_server.app import admin

    with admin.open_existing_store(location) as store:
        admin.set_storage_cap(store, name, size)


@click.command()
@click.argument("directory", type=DIRECTORY)
@_with_location
def backup(location: Any, directory: Path) -> None:
    """Copy the store, even while it is serving, to a new DIRECTORY."""
    from mefa_server.app import backups

    exit_cleanly_on_sigterm()
    os.nice(10)  # gives the server's calls priority
    backups.create_backup(location, directory.absolute())


@click.command()
@click.argument("directory", type=DIRECTORY)
@_with_location
def restore(location: Any, directory: Path) -> None:
    """Verify the backup in DIRECTORY, and restore it into an empty store."""
    from mefa_server.app import backups

    exit_cleanly_on_sigterm()
    if not backups.verify_backup(directory.absolute()):
        click.echo(
            f"Note: with no {backups.CHECKSUM_FILE}, the files' contents are unchecked.", err=True
        )
    with announce_new_store(location.directory):
        backups.restore_backup(directory.absolute(), location)
    click.echo(
        "Note: this store has no record of data sealed or released after the backup. Do not seal "
        "such data again: register its plain release, with the rest as controls.",
        err=True,
    )


COMMANDS = [serve, health, token, tenant, backup, restore]
