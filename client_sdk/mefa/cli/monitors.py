"""Defines the command that runs a fleet of monitors.

Its modules are imported lazily, because `mefa --help` must not load gRPC or httpx.
"""

import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

import mefa
from mefa._adapters.interface import SuspectSource
from mefa._adapters.options import is_url
from mefa.cli import options
from mefa.cli.audits import exit_with_worst_outcome
from mefa.cli.output import escape_unprintable

if TYPE_CHECKING:
    from mefa._fleet.config import MonitorEntry
    from mefa._fleet.runner import FleetRunner


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, with no authentication."
)
@click.option("--once", is_flag=True, help="Run the rounds that are due, and then exit.")
@options.with_client
def monitor(client: mefa.Client, file: Path, metrics: str | None, once: bool) -> None:
    """Monitor the deployed models that the TOML FILE lists, until stopped.

    Each round repeats a few queries, and audits a model only if its answers have changed or its
    last audit is old. Events are logged to standard error as JSON lines.

    With --once, the exit codes are those of `mefa audit`.
    """
    from mefa._fleet.config import FleetFileError

    try:
        runner = _start_runner(client, file, metrics, once=once)
    except FleetFileError as error:
        sys.exit("\n".join(f"Error: {escape_unprintable(line)}" for line in error.messages))
    runner.run(once=once)
    exit_with_worst_outcome(runner.get_outcomes())


def _start_runner(
    client: mefa.Client, file: Path, metrics: str | None, *, once: bool
) -> FleetRunner:
    """Validate `file`, serve the metrics, and create or update the monitors."""
    from mefa._fleet import config
    from mefa._fleet.runner import FleetRunner, LoadedEntry, wait_for_server

    logger = logging.getLogger("mefa.monitor")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    if not once:  # Being stopped is how a service ends.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    errors, entries = config.ErrorList(file), []
    valid_entries = config.read_fleet_file(file, errors)
    os.chdir(file.absolute().parent)  # Paths and modules in the file are relative to it.
    for entry in valid_entries:
        with errors.collect(config.describe_entry(entry.name)):
            load_source = partial(_load_entry_suspect, entry)
            is_file = os.path.exists(os.path.expanduser(entry.suspect))
            entries.append(LoadedEntry(entry, load_source(), load_source if is_file else None))
    errors.raise_errors()
    runner = FleetRunner(client)
    if metrics:
        _serve_metrics(metrics, runner)
    if once:
        runner.apply_entries(entries, errors)
    else:
        wait_for_server(lambda: runner.apply_entries(entries, config.ErrorList(file)))
    return runner


def _load_entry_suspect(entry: MonitorEntry) -> SuspectSource:
    """Return the suspect of `entry`, configured by its `endpoint` or `model` table."""
    from mefa._fleet.config import validate_arguments

    if entry.model if is_url(entry.suspect) else entry.endpoint:
        raise mefa.InvalidInputError("A URL takes `endpoint`, and any other suspect takes `model`.")
    try:
        if not is_url(entry.suspect):
            classes = mefa.OnnxFile, mefa.TransformersModel, mefa.LanguageModel
            settings = validate_arguments("model", entry.model, *classes)
            return options.load_suspect(entry.suspect, settings)
        arguments = dict(entry.endpoint)
        if isinstance(auth := arguments.get("auth"), str):
            arguments["auth"] = options.import_object(auth)
    except click.UsageError as error:
        raise mefa.InvalidInputError(error.message) from None
    return mefa.Endpoint(entry.suspect, **validate_arguments("endpoint", arguments, mefa.Endpoint))


def _serve_metrics(address: str, runner: FleetRunner) -> None:
    from prometheus_client import REGISTRY

    from mefa._common.metrics import MonitorCollector, serve_metrics

    REGISTRY.register(MonitorCollector(runner.list_monitors, "name"))
    try:
        serve_metrics(address, REGISTRY)
    except ValueError as error:
        raise click.ClickException(str(error)) from None


COMMANDS = [monitor]
