"""Defines the `mefa` command, and registers its subcommands."""

import logging
import sys

import click

from mefa._io.files import FILE_LOG
from mefa.cli import audits, datasets, evaluations, file_traces, monitors, operations, resources
from mefa.cli.output import format_error
from mefa.cli.tracing import trace_command
from mefa.errors import MefaError


class _ErrorHandlingGroup(click.Group):
    """A command group that prints a `MefaError` as a message, and exits with status 1."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except MefaError as error:
            sys.exit(f"Error: {format_error(error)}")


@click.group(
    cls=_ErrorHandlingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="mefa")
@click.pass_context
def mefa(context: click.Context) -> None:
    """Test whether a model was trained on your data, and measure its privacy leakage.

    Commands use the local store in the directory --store, or the server at --server with the
    token in MEFA_TOKEN.

    Wherever an id is expected, its first four or more digits are also accepted. A dataset's name
    selects its latest version, or that version's only fingerprint. A fingerprint's or a monitor's
    name selects it, and a suspect's name selects its only audit.
    """
    command_name = context.invoked_subcommand or ""
    # The operators' commands make no traced call, and `serve` must fork before gRPC starts.
    if mefa.commands[command_name] not in operations.COMMANDS:
        context.with_resource(trace_command(command_name))


for module in (datasets, audits, file_traces, monitors, evaluations, resources, operations):
    for command in module.COMMANDS:
        mefa.add_command(command)


def main() -> None:
    """Configure logging for the terminal, and run the `mefa` command."""
    logging.getLogger("mefa").setLevel(logging.ERROR)  # notes are printed with their resource
    FILE_LOG.setLevel(logging.WARNING)
    mefa()
