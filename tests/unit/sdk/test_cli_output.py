"""The CLI documents every option, and explains the forecast."""

import click

import mefa
from mefa import cli
from mefa.cli.output import print_resource
from mefa.v1 import fingerprints_pb2


def iter_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_commands(subcommand)


def print_forecast(capsys, classes, **query_counts):
    message = fingerprints_pb2.Fingerprint(
        basis="BASIS_SEALED",
        schema={"classes": classes},
        forecast=[{"family": "forest", **query_counts}],
    )
    print_resource(mefa.Fingerprint(None, message), as_json=False)
    return capsys.readouterr().out.partition("alpha 0.001.\n")[2].splitlines()


def test_the_help_of_every_option_is_a_sentence():
    for command in iter_commands(cli.mefa):
        for option in command.params:
            if isinstance(option, click.Option):
                assert option.help[0].isupper(), option
                assert option.help.endswith("."), option


def test_a_classifier_forecast_has_a_legend(capsys):
    assert print_forecast(capsys, ["a", "b"], queries=40) == [
        "family  probabilities  labels only",
        "forest  40             -",
        "",
        "probabilities: The model answers with class probabilities.",
        "labels only: The model answers with predicted labels only.",
        "A dash (-) means that a conviction is unlikely.",
    ]


def test_a_regression_forecast_has_one_column(capsys):
    assert print_forecast(capsys, [], queries=40) == ["family  queries", "forest  40"]
