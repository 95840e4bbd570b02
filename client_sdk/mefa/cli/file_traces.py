"""Defines the command that traces a leaked file."""

from pathlib import Path
from typing import Any

import click

import mefa
from mefa.cli.audits import exit_with_worst_outcome, print_error
from mefa.cli.options import (
    EXISTING_DATA,
    drop_unset_options,
    format_options,
    header_option,
    json_option,
    with_client,
)
from mefa.cli.output import print_fields


@click.command("trace-file")
@click.argument("dataset")
@click.argument("file", type=EXISTING_DATA)
@click.option(
    "--alpha",
    type=float,
    help="Upper bound on the probability of naming a wrong recipient (default 0.001).",
)
@click.option(
    "--independent-changes",
    is_flag=True,
    help="Declare that no copy influenced which records were deleted or erased.",
)
@click.option("--exclude", multiple=True, help="A column of FILE to ignore. It can be repeated.")
@click.option("--photos", help="A column that contains the paths of photos.")
@header_option
@format_options
@json_option
@with_client
def trace_file(client: mefa.Client, dataset: str, file: Path, as_json: bool, **kwargs: Any) -> None:
    """Identify the recipients whose copies of DATASET a leaked FILE was made from.

    The exit code is 10 if a recipient is named, 0 if nobody is, and 1 for an error.
    """
    from mefa._resources.file_trace import summarize_file_trace

    try:
        trace = client.trace_file(dataset, file, **drop_unset_options(**kwargs))
    except mefa.MefaError as error:
        print_error(error, as_json)
        return exit_with_worst_outcome({"error"})
    if as_json:
        click.echo(trace.to_json())
    else:
        print_fields(trace.message.dataset_id, summarize_file_trace(trace))
    return exit_with_worst_outcome({"TRAINED" if trace.recipients else "NO_EVIDENCE"})


COMMANDS = [trace_file]
