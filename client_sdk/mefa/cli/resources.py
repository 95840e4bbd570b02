"""Defines the commands that list, show, download and delete resources."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import mefa
from mefa.cli import output
from mefa.cli.options import DIRECTORY, json_option, with_client

_KINDS = ["datasets", "fingerprints", "audits", "monitors", "evaluations", "jobs"]


@click.command("list")
@click.argument("kind", type=click.Choice(_KINDS), default="datasets")
@click.option("--dataset", help="List only the resources of this dataset.")
@json_option
@with_client
def list_resources(client: mefa.Client, kind: str, dataset: str | None, as_json: bool) -> None:
    """List the stored resources of one kind (default datasets)."""
    resources: Sequence[Any]
    if kind == "datasets":
        resources = [client.get_dataset(dataset)] if dataset else client.list_datasets()
    else:
        resources = getattr(client, f"list_{kind}")(dataset)
    output.print_resources(resources, as_json)


@click.command()
@click.argument("resource", metavar="ID")
@json_option
@with_client
def show(client: mefa.Client, resource: str, as_json: bool) -> None:
    """Show the resource with this ID or name."""
    output.print_resource(client.get(resource), as_json)


@click.command()
@click.argument("resource", metavar="ID")
@click.argument("directory", type=DIRECTORY)
@with_client
def download(client: mefa.Client, resource: str, directory: Path) -> None:
    """Write the ONNX models of a fingerprint or an evaluation into DIRECTORY."""
    from mefa._io.files import save_file
    from mefa._resources.protected_files import check_output_paths

    target = client.get(resource)
    if not hasattr(target, "download"):
        raise click.UsageError("Only fingerprints and evaluations have models.")
    paths = {name: directory / Path(name).name for name in target.message.files}
    check_output_paths(client._connection, *paths.values())
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, path in paths.items():
        click.echo(save_file(path, target.download(name)))


@click.command()
@click.argument("resource", metavar="ID")
@click.option("--yes", is_flag=True, help="Skip the confirmation prompt.")
@with_client
def delete(client: mefa.Client, resource: str, yes: bool) -> None:
    """Delete a resource and everything derived from it, or cancel a job."""
    target = client.get(resource)
    if yes or isinstance(target, mefa.Job):
        output.print_notes(client.delete(target))
        return
    output.print_notes(client.delete(target, dry_run=True))
    description = target.id
    if isinstance(target, mefa.Dataset) and target.name:
        description += f" (version {target.version} of {target.name!r})"
    click.confirm(
        f"{description} and everything derived from it will be permanently deleted. Continue?",
        abort=True,
    )
    client.delete(target)


COMMANDS = [list_resources, show, download, delete]
