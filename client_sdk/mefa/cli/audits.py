"""Defines the commands that run audits, and that export and verify their results."""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import mefa
from mefa.cli import options
from mefa.cli.operations import server_context
from mefa.cli.options import (
    EXISTING_FILE,
    NEW_FILE,
    NEW_FILE_OR_DIRECTORY,
    combine_options,
    drop_unset_options,
    json_option,
    with_client,
)
from mefa.cli.output import escape_unprintable, format_error, print_resource

# The order is by decreasing severity. An error exits with 1, and a usage error with 2.
_EXIT_CODES = {"TRAINED": 10, "SUSPECTED": 11, "error": 1, "UNDECIDED": 12, "NO_EVIDENCE": 0}
_ATTESTATION_HEADINGS = {
    "recomputed": "Recomputed here",
    "server": "On the server's signature",
    "auditor": "On the auditor's word",
    "owner": "On the owner's word",
    "not_shown": "Not shown",
}

_owner_option = click.option(
    "--owner", metavar="NAME", help="The name of the data's owner, to show in the report."
)
_auditor_option = click.option(
    "--auditor",
    metavar="NAME",
    help="The name of the party that relayed the answers, to show in the report.",
)
audit_options = combine_options(
    click.option(
        "--max-queries",
        type=int,
        help="The maximum number of queries, each of which discloses a record (default 1000).",
    ),
    click.option(
        "--alpha", type=float, help="Upper bound on the false-positive probability (default 0.001)."
    ),
    click.option("--name", help="The suspect's name in lists and reports."),
    click.option(
        "--probes/--no-probes",
        default=None,
        help="Whether wrong answers on easy records end the audit as misconfigured (default: on).",
    ),
    click.option(
        "--stop-early/--keep-going",
        default=None,
        help="Stop at a conviction (the default), or use the whole query budget.",
    ),
    click.option(
        "--allow-power-loss",
        is_flag=True,
        help="Allow skipping deleted or changed records, which reduces the power of audits of "
        "the versions that contain them.",
    ),
    click.option("--resume", metavar="AUDIT", help="Resume an earlier audit of the same suspect."),
)


def report_and_exit(results: Iterable[mefa.AuditResult | mefa.MefaError], as_json: bool) -> None:
    """Print each audit result or error, and exit with the code of the most severe outcome."""
    outcomes = set()
    for result in results:
        if isinstance(result, mefa.MefaError):
            outcomes.add("error")
            print_error(result, as_json)
        else:
            outcomes.add(result.verdict.name if result.verdict else "error")
            print_resource(result, as_json)
    exit_with_worst_outcome(outcomes)


def print_error(error: mefa.MefaError, as_json: bool) -> None:
    """Print `error` as JSON on standard output, or as a message on standard error."""
    failure = {"error": str(error), "status": error.status, "id": error.audit_id}
    click.echo(json.dumps(failure) if as_json else f"Error: {format_error(error)}", err=not as_json)


def exit_with_worst_outcome(outcomes: set[str]) -> None:
    """Exit with the code of the most severe of `outcomes`, which are verdict names or "error"."""
    sys.exit(next(code for outcome, code in _EXIT_CODES.items() if outcome in outcomes))


@click.command()
@click.argument("fingerprint")
@click.argument("suspect", nargs=-1)
@click.option(
    "--from",
    "suspects_file",
    type=EXISTING_FILE,
    help="Read suspects from this file, one per line.",
)
@click.option(
    "--watch",
    type=float,
    metavar="SECONDS",
    help="Check the suspect at this interval, and audit it whenever it has changed, until a round "
    "finds evidence.",
)
@click.option(
    "--rounds", type=click.IntRange(1), help="With --watch, the maximum number of rounds."
)
@audit_options
@options.suspect_options
@json_option
@with_client
def audit(
    client: mefa.Client,
    fingerprint: str,
    suspect: tuple[str, ...],
    suspects_file: Path | None,
    watch: float | None,
    rounds: int | None,
    as_json: bool,
    **kwargs: Any,
) -> None:
    """Test whether SUSPECT was trained on the dataset of FINGERPRINT.

    SUSPECT is a URL, an ONNX file, a model directory, MODULE:NAME or, for a language model on the
    Hugging Face Hub, hf:NAME. With several suspects, --alpha is divided equally among them.

    The exit code is 10 for TRAINED, 11 for SUSPECTED, 0 for NO_EVIDENCE and 1 for an error.
    """
    lines = suspects_file.read_text("utf-8-sig").splitlines() if suspects_file else []
    specs = [*suspect, *(line.strip() for line in lines if line.strip()[:1] not in ("", "#"))]
    if not specs:
        raise click.UsageError(
            "Name a suspect: a URL, an ONNX file, a model directory or MODULE:NAME."
        )
    mode_count = sum([len(specs) > 1, watch is not None, bool(kwargs["resume"])])
    if mode_count > 1 or (rounds and watch is None):
        raise click.UsageError("--watch and --resume take one suspect, and --rounds needs --watch.")
    loaded = [options.load_suspect(spec, kwargs) for spec in specs]
    settings = options.get_audit_settings(kwargs)
    results: Iterable[mefa.AuditResult | mefa.MefaError]
    if watch is not None:
        results = client.watch(fingerprint, loaded[0], every=watch, rounds=rounds, **settings)
    elif len(loaded) > 1:
        results = client.audit_many(fingerprint, loaded, **settings)
    else:
        results = [_call_or_return_error(client.audit, fingerprint, loaded[0], **settings)]
    report_and_exit(results, as_json)


@click.command()
@click.argument("fingerprint")
@click.argument("suspect")
@audit_options
@options.suspect_options
@json_option
@with_client
def trace(
    client: mefa.Client, fingerprint: str, suspect: str, as_json: bool, **kwargs: Any
) -> None:
    """Identify the recipients whose copies SUSPECT was trained on.

    The exit codes are those of `mefa audit`.
    """
    loaded, settings = options.load_suspect(suspect, kwargs), options.get_audit_settings(kwargs)
    report_and_exit([_call_or_return_error(client.trace, fingerprint, loaded, **settings)], as_json)


def _call_or_return_error(
    function: Callable[..., mefa.AuditResult], *arguments: Any, **settings: Any
) -> mefa.AuditResult | mefa.MefaError:
    try:
        return function(*arguments, **settings)
    except mefa.MefaError as error:
        return error


@click.command()
@click.argument("fingerprint")
@click.argument("file", type=NEW_FILE_OR_DIRECTORY)
@click.option(
    "--trace", is_flag=True, help="Test which recipient's copy the suspect was trained on."
)
@audit_options
@json_option
@with_client
def queries(
    client: mefa.Client, fingerprint: str, file: Path, as_json: bool, **kwargs: Any
) -> None:
    """Create an offline audit, and write its queries to FILE.

    For photos, FILE must be a new directory.
    """
    created_audit = client.write_queries(fingerprint, file, **drop_unset_options(**kwargs))
    print_resource(created_audit, as_json)
    click.echo(f"To submit the answers, run: mefa answers {created_audit.id} FILE", err=True)


@click.command()
@click.argument("audit_id", metavar="AUDIT")
@click.argument("file", type=EXISTING_FILE)
@options.answer_options
@click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark of a CSV file, if its numbers are ambiguous.",
)
@json_option
@with_client
def answers(client: mefa.Client, audit_id: str, file: Path, as_json: bool, **kwargs: Any) -> None:
    """Submit the answers in FILE to an offline AUDIT.

    The exit codes are those of `mefa audit`, and 12 for UNDECIDED.
    """
    report_and_exit([client.read_answers(audit_id, file, **drop_unset_options(**kwargs))], as_json)


@click.command()
@click.argument("resource", metavar="ID")
@click.argument("file", type=NEW_FILE, required=False)
@_owner_option
@_auditor_option
@with_client
def report(
    client: mefa.Client, resource: str, file: Path | None, owner: str | None, auditor: str | None
) -> None:
    """Write the HTML report of an audit or an evaluation to FILE or ID.html.

    For a monitor, it is the report of its first conviction, or else of its latest verdict.
    """
    result = client.get(resource)
    if isinstance(result, mefa.Monitor) and result.audit_id:
        result = client.get_audit(result.convicting_audit_id or result.audit_id)
    if not isinstance(result, mefa.AuditResult | mefa.Evaluation):
        raise click.UsageError("Only audits and evaluations have reports.")
    path = file or f"{result.id}.html"
    if isinstance(result, mefa.AuditResult):
        click.echo(result.save_report(path, owner=owner, auditor=auditor))
    elif owner or auditor:
        raise click.UsageError("--owner and --auditor are for the report of an audit or a trace.")
    else:
        click.echo(result.save_report(path))


@click.command()
@click.argument("audit")
@click.argument("file", type=NEW_FILE)
@click.option(
    "--disclose-controls",
    is_flag=True,
    help="Confirm that the bundle may reveal which of the queried records are controls, and "
    "the influence test's anonymous scores.",
)
@_owner_option
@_auditor_option
@with_client
def evidence(
    client: mefa.Client,
    audit: str,
    file: Path,
    disclose_controls: bool,
    owner: str | None,
    auditor: str | None,
) -> None:
    """Write a zip FILE from which anyone can recompute the verdict of AUDIT."""
    result = client.get_audit(audit)
    click.echo(
        result.save_evidence(
            file, disclose_controls=disclose_controls, owner=owner, auditor=auditor
        )
    )


@click.command()
@with_client
def key(client: mefa.Client) -> None:
    """Print the public key with which the server signs plans and evidence."""
    click.echo(client.public_key())


def _validate_hex_digest(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> str:
    # An empty value, as from an unset variable, must not turn a check off.
    if value is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", value.strip()):
        raise click.BadParameter("The value must be 64 hexadecimal digits.")
    return (value or "").strip()


@click.command()
@click.argument("bundle", type=EXISTING_FILE)
@click.option(
    "--commitment",
    callback=_validate_hex_digest,
    help="The expected dataset commitment, as published by the owner.",
)
@click.option(
    "--key",
    callback=_validate_hex_digest,
    help="The server's expected public key, as printed by `mefa key`.",
)
@click.option(
    "--plan",
    callback=_validate_hex_digest,
    help="The expected digest of the audit plan, if it was published.",
)
@json_option
def verify(bundle: Path, commitment: str, key: str, plan: str, as_json: bool) -> None:
    """Verify an evidence BUNDLE offline.

    The exit code is 1 if verification fails.
    """
    with server_context():
        from google.protobuf.json_format import MessageToDict

        from mefa_server.evidence import verification

        verified = verification.verify_bundle(bundle, commitment, key, plan)
    audit, grounds = verified.audit, asdict(verified.grounds)
    if as_json:
        document = {
            "commitment": verified.commitment,
            "key": verified.key or None,
            "key_was_expected": bool(key),
            "plan_digest": verified.plan_digest or None,
            "audit": MessageToDict(audit, preserving_proto_field_name=True),
            "grounds": grounds,
            "notes": verified.notes,
        }
        click.echo(json.dumps(document))
        return
    caveat = "" if key else ", with no expected key" if verified.key else ", but unsigned"
    verdict = mefa.Verdict(audit.result.verdict).name
    click.echo(f"Verified{caveat}: the recorded answers give {verdict}.")
    click.echo(escape_unprintable(audit.result.explanation))
    grounds["not_shown"] += verified.notes
    for name, statements in grounds.items():
        if statements:
            click.echo(f"\n{_ATTESTATION_HEADINGS[name]}:")
        for statement in statements:
            click.echo(f"  {escape_unprintable(statement)}")


@click.command()
def demo() -> None:
    """Seal a sample dataset, then audit one guilty and one innocent model."""
    try:
        from sklearn.datasets import load_digits
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import train_test_split
    except ImportError:
        raise click.ClickException("The demo needs `pip install 'mefa[server]'`.") from None

    x, y = load_digits(return_X_y=True)
    owner_x, other_x, owner_y, other_y = train_test_split(x, y, train_size=1_000)
    with tempfile.TemporaryDirectory() as store, mefa.Client.local(store) as client:
        click.secho("Sealing 1,000 handwritten digits (Alpaydin and Kaynak, 1998)", bold=True)
        dataset = client.seal((owner_x, owner_y), name="digits")
        print_resource(dataset, as_json=False)
        click.secho("\nBuilding their fingerprint", bold=True)
        fingerprint = client.fingerprint(dataset)
        print_resource(fingerprint, as_json=False)
        forests = {
            "a forest trained on our release": dataset.release(),
            "a forest trained on other digits": (other_x, other_y),
        }
        for name, records in forests.items():
            click.secho(f"\nAuditing {name}", bold=True)
            model = RandomForestClassifier().fit(*records)
            print_resource(client.audit(fingerprint, model.predict_proba, name=name), as_json=False)


COMMANDS = [audit, trace, queries, answers, report, evidence, key, verify, demo]
