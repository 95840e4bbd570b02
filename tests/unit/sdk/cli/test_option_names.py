"""Rewriting the SDK's keywords as CLI options in messages."""

import click
import pytest

from mefa import cli
from mefa.cli.output import replace_keywords_with_options


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("header=True or header=False.", "--header or --no-header."),
        ("Give task='language' and a `key`.", "Give --task 'language' and a --key."),
        ("Raise `max_queries`, or stop_early=False.", "Raise --max-queries, or --keep-going."),
        ("It's 'a `key` name=True', not `label`.", "It's 'a `key` name=True', not --label."),
        ("pandas.read_json(path, lines=True)", None),
        ("release(recipient='a'), `mefa fingerprint` or `all_columns`", None),
    ],
)
def test_messages_name_cli_options_instead_of_keywords(message, expected):
    with click.Context(cli.mefa) as context:
        context.invoked_subcommand = "seal"
        assert replace_keywords_with_options(message) == (expected or message)
