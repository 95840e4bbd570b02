"""Defines the commands that run privacy evaluations and check them against limits."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import mefa
from mefa.cli.options import (
    EXISTING_DATA,
    NEW_FILE,
    column_options,
    combine_options,
    drop_unset_options,
    format_options,
    get_audit_settings,
    header_option,
    import_object,
    json_option,
    load_suspect,
    model_options,
    parse_comma_list,
    with_client_creating_store,
    with_temporary_client,
)
from mefa.cli.output import print_notes, print_resource

_BREACH_EXIT_CODE = 13  # follows the exit codes of audits
_LIMIT_OPTIONS = ("max_auc", "max_tpr", "max_epsilon")
_READ_OPTIONS = (
    "label",
    "exclude",
    "key",
    "photos",
    "header",
    "names",
    "separator",
    "decimal",
    "encoding",
    "sheet",
)

_gate_options = combine_options(
    click.option("--max-auc", type=float, help="Fail if any attack's AUC exceeds this value."),
    click.option(
        "--max-tpr",
        type=float,
        help="Fail if any attack's TPR at 1% FPR exceeds this value, or if there are fewer than "
        "600 non-members.",
    ),
    click.option(
        "--max-epsilon",
        type=float,
        help="Fail if the advised epsilon, or the lower bound on a given model's epsilon, "
        "exceeds this value.",
    ),
    click.option("--seed", type=int, help="The random seed, for reproducible results."),
    click.option("--report", type=NEW_FILE, help="Also write the HTML report to this file."),
    json_option,
)


class _Gate:
    """Checks an evaluation against the limits given on the command line."""

    def __init__(
        self, client: mefa.Client, options: dict[str, Any], inputs: Sequence[Path | str]
    ) -> None:
        """Pop the gate's entries from `options`, and validate them before the evaluation runs."""
        from mefa._resources.evaluation import EvaluationLimits
        from mefa._resources.protected_files import check_output_paths

        self._limits = EvaluationLimits(*map(options.pop, _LIMIT_OPTIONS))
        self._report, self._as_json = options.pop("report"), options.pop("as_json")
        if self._report:
            check_output_paths(client._connection, self._report)
            if any(self._report.resolve().is_relative_to(Path(path).resolve()) for path in inputs):
                raise click.BadParameter(
                    "Writing the report there would change an input.", param_hint="--report"
                )

    def report_result(self, evaluation: mefa.Evaluation) -> None:
        """Print `evaluation`, save any report, and exit with `_BREACH_EXIT_CODE` on a breach."""
        breaches = evaluation.breaches(**vars(self._limits))
        if self._as_json:
            outcome = {"passed": not breaches, "breaches": breaches}
            click.echo(json.dumps(evaluation.to_dict() | outcome))
        else:
            print_resource(evaluation, as_json=False)
            print_notes([part for breach in breaches for part in ("", f"Failed: {breach}")])
        if self._report:
            evaluation.save_report(self._report)
        if breaches:
            sys.exit(_BREACH_EXIT_CODE)


def _create_number_list_parser(
    number_type: type,
) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """Return a click callback that parses a comma-separated list of `number_type`."""

    def parse_numbers(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
        try:
            return (
                None if value is None else [number_type(part) for part in value.split(",") if part]
            )
        except ValueError:
            raise click.BadParameter(f"Expected comma-separated numbers, got {value!r}.") from None

    return parse_numbers


@click.command()
@click.argument("dataset")
@click.option(
    "--from-file",
    is_flag=True,
    help="Read DATASET from a file or directory, using a temporary store.",
)
@click.option(
    "--epsilons",
    callback=_create_number_list_parser(float),
    help="The comma-separated privacy budgets, or '' for none (default 1,2,4,8).",
)
@click.option(
    "--delta", type=float, help="The delta of (epsilon, delta)-differential privacy (default 1e-5)."
)
@click.option(
    "--model",
    help="The model to train: mlp, logistic, cnn, pretrained, paper_mnist, paper_cifar10 or a "
    "reference family (default mlp).",
)
@click.option(
    "--train",
    metavar="MODULE:NAME",
    help="Your own training function of (x, y, epsilon), in place of --model.",
)
@click.option("--shadow-models", type=int, help="The number of shadow models (default 8).")
@click.option(
    "--attacks",
    callback=parse_comma_list,
    help="The comma-separated attacks to run (default shadow,loss,lira,rmia).",
)
@click.option(
    "--max-records", type=int, help="The maximum number of members to use (default 70000)."
)
@click.option(
    "--max-accuracy-loss",
    type=float,
    help="The maximum loss of utility, accuracy and AUC at the advised epsilon (default 0.02).",
)
@click.option(
    "--hidden",
    callback=_create_number_list_parser(int),
    help="The comma-separated widths of the hidden layers (default 128 for mlp).",
)
@click.option(
    "--noise",
    type=float,
    help="Train with this noise multiplier until each epsilon is reached, in place of --epochs.",
)
@click.option(
    "--epochs",
    type=float,
    help="Calibrate the noise to this number of epochs (default 50 for mlp).",
)
@click.option(
    "--epoch-limits",
    callback=_create_number_list_parser(float),
    help="With --noise, the comma-separated maximum number of epochs for each epsilon.",
)
@click.option(
    "--non-private-epochs",
    type=float,
    help="The number of epochs for the non-private model (default: early stopping).",
)
@click.option(
    "--batch-size",
    type=int,
    help="The expected size of a Poisson-sampled batch (default about 1000 for mlp).",
)
@click.option(
    "--clip",
    type=float,
    help="The norm to which each record's gradient is clipped (default 1 for mlp).",
)
@click.option(
    "--learning-rate",
    type=float,
    help="The learning rate of private training (default: derived from the noise).",
)
@click.option(
    "--public-dataset", help="For paper_cifar10, a dataset of public images to pre-train on."
)
@click.option(
    "--fingerprint",
    help="The fingerprint to test against simulated thieves, or '' for none (default: the latest "
    "calibrated one).",
)
@_gate_options
@column_options
@header_option
@format_options
@with_temporary_client(lambda options: options["from_file"])
def evaluate(
    client: mefa.Client, dataset: str, from_file: bool, train: str | None, **kwargs: Any
) -> None:
    """Measure utility and membership leakage at each epsilon on DATASET.

    The exit code is 13 if a privacy claim is disproved, or the advised model exceeds a limit.
    """
    gate = _Gate(client, kwargs, [dataset] if from_file else [])
    read_options = drop_unset_options(**{name: kwargs.pop(name) for name in _READ_OPTIONS})
    if read_options and not from_file:
        raise click.UsageError(f"--{next(iter(read_options))} is for a file. Add --from-file.")
    settings = drop_unset_options(train=train and import_object(train), **kwargs)
    gate.report_result(
        client.evaluate_privacy(
            client.register(dataset, **read_options) if from_file else dataset, **settings
        )
    )


@click.command("evaluate-model")
@click.argument("spec", metavar="MODEL")
@click.argument("members", type=EXISTING_DATA)
@click.argument("non_members", type=EXISTING_DATA)
@column_options
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="The prediction task (default: inferred from the label's values).",
)
@_gate_options
@click.option(
    "--train",
    metavar="MODULE:NAME",
    help="A training function of (x, y), which enables the LiRA and RMIA attacks.",
)
@click.option(
    "--shadow-models", type=int, help="With --train, the number of shadow models (default 8)."
)
@click.option(
    "--max-records",
    type=int,
    help="The maximum total number of members and non-members to use (default 50000).",
)
@click.option(
    "--delta", type=float, help="The delta of (epsilon, delta)-differential privacy (default 1e-5)."
)
@click.option("--name", help="The model's name in lists and reports.")
@click.option(
    "--probes/--no-probes",
    default=None,
    help="Whether wrong answers on easy records are an error (default: on).",
)
@click.option(
    "--has-header/--no-header",
    "header",
    default=None,
    help="Whether the files have a header row (default: detected).",
)
@format_options
@model_options
@with_client_creating_store
def evaluate_model(
    client: mefa.Client,
    spec: str,
    members: Path,
    non_members: Path,
    train: str | None,
    **kwargs: Any,
) -> None:
    """Measure how much MODEL leaks about the MEMBERS that it was trained on.

    MODEL is an ONNX file, a model directory, a URL, or MODULE:NAME. NON_MEMBERS must have been
    split off at random before training. The exit code is 13 if a limit is exceeded.
    """
    gate, model = _Gate(client, kwargs, [spec, members, non_members]), load_suspect(spec, kwargs)
    settings = get_audit_settings(kwargs | {"train": train and import_object(train)})
    gate.report_result(client.evaluate_model(model, members, non_members, **settings))


COMMANDS = [evaluate, evaluate_model]
