"""Prints resources and errors as text, or as JSON for scripts.

The resource modules are imported lazily, because `mefa --help` must not load gRPC.
"""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import click

import mefa

_LINE_WIDTH = 100
_INDENT = " " * 14  # of a field's value; wider than the longest field name
_PROSE_FIELDS = ("note", "explanation", "advice")
_MODEL_COLUMNS = ("epsilon", "utility", "constant_utility", "test_accuracy", "leakage")
_CLAIM_COLUMNS = ("epsilon_lower_bound", "claim_disproved")
_ATTACK_COLUMNS = ("attack", "auc", "tpr_at_1_percent", "tpr_at_tenth_percent", "attack_accuracy")
_FORECAST_HEADING = (
    "Forecast: the estimated number of queries needed to convict a model of each family that was "
    "trained on 80% of the members, at alpha 0.001."
)
_CLASSIFIER_FORECAST_LEGEND = {
    "probabilities": "The model answers with class probabilities.",
    "labels only": "The model answers with predicted labels only.",
}
# A quoted value is matched too, so that it is skipped as a whole.
_KEYWORD_PATTERN = re.compile(
    r"""`(\w+)`|(?<![\w(,.-])(\w+)=(True|False|'[^']*')|(?<!\w)('|").*?\4"""
)


def replace_keywords_with_options(text: str) -> str:
    """Return `text` with the SDK's keyword arguments rewritten as command-line options."""
    root = click.get_current_context().find_root()
    group: Any = root.command
    # The running command comes last, so that its options take precedence.
    commands = [*reversed(group.commands.values()), group.commands[root.invoked_subcommand]]
    options = {
        p.name: p for command in commands for p in command.params if isinstance(p, click.Option)
    }

    def format_option(match: re.Match[str]) -> str:
        option, value = options.get(match[1] or match[2]), match[3]
        if option is None:
            return match[0]
        if value == "False":
            return option.secondary_opts[-1] if option.secondary_opts else match[0]
        return option.opts[-1] if value in (None, "True") else f"{option.opts[-1]} {value}"

    return _KEYWORD_PATTERN.sub(format_option, text)


def escape_unprintable(text: object) -> str:
    """Escape unprintable characters, so that untrusted names cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def format_error(error: mefa.MefaError) -> str:
    """Return the message of `error` for the CLI, with a --resume hint if the audit is resumable."""
    resumable = error.audit_id and not isinstance(error, mefa.RefusedError)
    resume_hint = f"\nContinue the audit with --resume {error.audit_id}" if resumable else ""
    return replace_keywords_with_options(escape_unprintable(error)) + resume_hint


def print_resource(resource: Any, as_json: bool) -> None:
    """Print `resource` as JSON, or as a summary with its tables."""
    from mefa._resources.base import summarize_resource

    if as_json:
        click.echo(json.dumps(resource.to_dict()))
        return
    print_fields(resource.id, summarize_resource(resource))
    if isinstance(resource, mefa.Fingerprint) and resource.forecast:
        _print_forecast(resource)
    if isinstance(resource, mefa.Evaluation):
        _print_evaluation(resource)


def print_fields(heading: str, fields: Sequence[tuple[str, object]]) -> None:
    """Print `heading`, and under it the name and the value of each of `fields`."""
    click.echo(heading)
    for name, value in fields:
        text = escape_unprintable(value)
        if name in _PROSE_FIELDS:
            text = replace_keywords_with_options(text)
        text = _wrap_text(text, _INDENT)
        click.echo(f"  {name}".ljust(len(_INDENT)) + text.removeprefix(_INDENT))


def print_notes(notes: Sequence[str]) -> None:
    """Print each of `notes` as a paragraph, with SDK keywords rewritten as options."""
    for note in notes:
        click.echo(_wrap_text(replace_keywords_with_options(escape_unprintable(note))))


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _LINE_WIDTH, break_on_hyphens=False, initial_indent=indent, subsequent_indent=indent
    )


def _print_forecast(fingerprint: mefa.Fingerprint) -> None:
    legend = _CLASSIFIER_FORECAST_LEGEND if fingerprint.classes else {}
    header = ["family", *(legend or ["queries"])]
    rows = [
        [family, forecast.queries, forecast.label_queries][: len(header)]
        for family, forecast in fingerprint.forecast.items()
    ]
    click.echo("\n" + _wrap_text(_FORECAST_HEADING))
    print_table(header, rows)
    lines = [f"{column}: {meaning}" for column, meaning in legend.items()]
    if any(None in row for row in rows):
        lines.append("A dash (-) means that a conviction is unlikely.")
    if lines:
        click.echo("\n" + "\n".join(lines))


def _print_evaluation(evaluation: mefa.Evaluation) -> None:
    results, is_study = evaluation.to_frame(), len(evaluation.message.targets) > 1
    models = results.drop_duplicates("epsilon")
    frames = [
        models[[*_MODEL_COLUMNS, *_CLAIM_COLUMNS]].dropna(axis=1, how="all"),
        results[["epsilon", *_ATTACK_COLUMNS]],  # a TPR that was not measured prints as "-"
        evaluation.survival_frame(),
    ]
    for frame in filter(len, frames):
        if not is_study:
            frame = frame.drop(columns=["epsilon", "claim_disproved"], errors="ignore")
        click.echo()
        cells = frame.round(4).astype(object).where(frame.notna(), None)
        print_table(list(frame.columns), cells.to_numpy().tolist())
    for model in models.to_dict("records") if is_study else ():
        text = f"epsilon {model['epsilon']:g}: {model['finding']}"
        click.echo("\n" + _wrap_text(text))


def print_resources(resources: Sequence[Any], as_json: bool) -> None:
    """Print `resources` as a JSON array, or as a table."""
    from mefa._resources.base import get_listing_row

    if as_json:
        click.echo(json.dumps([resource.to_dict() for resource in resources]))
    elif resources:
        rows = [get_listing_row(entry) for entry in resources]
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `header` and `rows` in aligned columns. None is printed as "-"."""
    cells = [
        [escape_unprintable("-" if cell is None else cell) for cell in row]
        for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
