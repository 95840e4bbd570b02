"""Defines the commands that store, release, fingerprint, export and erase datasets."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

import mefa
from mefa.cli.options import (
    EXISTING_DATA,
    EXISTING_FILE,
    NEW_FILE_OR_DIRECTORY,
    check_new_path,
    drop_unset_options,
    file_options,
    json_option,
    load_suspect,
    parse_comma_list,
    parse_name_or_position,
    with_client,
    with_client_creating_store,
)
from mefa.cli.output import print_notes, print_resource, print_table


def _check_release_path(release: Path, data: Path, *, has_paths: bool) -> None:
    from mefa._io.destinations import select_release_format
    from mefa._io.uploads import infer_release_formats

    check_new_path(release, "release")
    if release.resolve().is_relative_to(data.resolve()):
        raise click.BadParameter(f"The path must be outside {data}.", param_hint="--release")
    try:
        select_release_format(release, infer_release_formats(data, has_paths=has_paths))
    except mefa.InvalidInputError as error:
        raise click.BadParameter(str(error), param_hint="--release") from None


@click.command()
@click.argument("data", type=EXISTING_DATA)
@click.option(
    "--release",
    type=NEW_FILE_OR_DIRECTORY,
    help="Also write the release to this path, as `mefa release` does.",
)
@click.option(
    "--withhold",
    type=float,
    help="The fraction or number of new records to withhold as controls (default: as for the "
    "previous version, or 0.1 up to 2,000 records).",
)
@click.option(
    "--targeted/--no-targeted",
    default=None,
    help="Withhold among the records that training exposes most, by default 0.03 of them. It "
    "needs a label (default: as for the previous version, or off).",
)
@file_options
@json_option
@with_client_creating_store
def seal(
    client: mefa.Client,
    data: Path,
    release: Path | None,
    withhold: float | None,
    as_json: bool,
    **read_options: Any,
) -> None:
    """Store DATA and withhold controls from it, before you share it.

    Records that are already stored keep their roles, and changed data becomes the next version.
    """
    if release:  # checked first, so that a usage error stores nothing
        _check_release_path(release, data, has_paths=bool(read_options["photos"]))
    amount = int(withhold) if withhold and withhold >= 1 and withhold.is_integer() else withhold
    dataset = client.seal(data, **drop_unset_options(withhold=amount, **read_options))
    print_resource(dataset, as_json)
    if release:
        click.echo(f"Share only the release: {dataset.save_release(release)}", err=True)
    else:
        click.echo(f"To write the release, run: mefa release {dataset.id} FILE", err=True)


@click.command()
@click.argument("members", type=EXISTING_DATA)
@click.option(
    "--controls",
    type=EXISTING_DATA,
    help="A holdout set that was never shared, to use as controls.",
)
@click.option(
    "--random-split",
    is_flag=True,
    help="Declare that the holdout was split off at random, and that neither part has been "
    "filtered or cleaned since.",
)
@file_options
@json_option
@with_client_creating_store
def register(client: mefa.Client, members: Path, as_json: bool, **kwargs: Any) -> None:
    """Store MEMBERS that are already shared, with or without a holdout set."""
    print_resource(client.register(members, **drop_unset_options(**kwargs)), as_json)


@click.command("release")
@click.argument("dataset")
@click.argument("file", type=NEW_FILE_OR_DIRECTORY)
@click.option(
    "--recipient", help="Write a copy that can be traced to the recipient with this name."
)
@with_client
def release_command(client: mefa.Client, dataset: str, file: Path, recipient: str | None) -> None:
    """Write the records of DATASET that may be shared to FILE.

    FILE is .csv, .tsv, .csv.gz, .tsv.gz, .parquet, .jsonl or .xlsx; .npz, for arrays; or a new
    directory, for photos.
    """
    check_new_path(file, "release")
    click.echo(client.get_dataset(dataset).save_release(file, recipient=recipient))


@click.command()
@click.argument("dataset")
@click.option("--name", help="A name, which commands then accept in place of the fingerprint's id.")
@click.option(
    "--label",
    callback=parse_name_or_position,
    help="The column that suspects predict, by name or position (default: the dataset's label).",
)
@click.option(
    "--columns",
    callback=parse_comma_list,
    help="The comma-separated feature columns, in the suspect's order (default: all but the "
    "label, key, group and excluded columns).",
)
@click.option(
    "--task",
    type=click.Choice(["classification", "regression", "language"]),
    help="The prediction task (default: inferred from the label's values).",
)
@click.option(
    "--base",
    help="For --task language, the base model from which suspects are derived, in any form that "
    "a suspect can have.",
)
@click.option(
    "--independent",
    callback=parse_comma_list,
    help="Comma-separated columns that were added after a release, and whose values are "
    "independent of which records were released.",
)
@click.option(
    "--independent-changes",
    is_flag=True,
    help="Declare that deletions and corrections did not depend on which records were released.",
)
@click.option(
    "--mask-rare-values/--no-mask-rare-values",
    default=True,
    help="Whether to mask rare values in queries (default: on). If any are sent unmasked, the "
    "verdict is at most SUSPECTED.",
)
@click.option(
    "--method",
    type=click.Choice(["calibrated", "paper", "ownership"]),
    help="The fingerprinting method (default calibrated, or ownership with --model).",
)
@click.option(
    "--model", help="For --method ownership, your own model as a URL, an ONNX file or MODULE:NAME."
)
@click.option(
    "--external",
    help="For --method paper, the external data: controls, noise, statistics, autoencoder, a "
    "dataset or a file.",
)
@click.option(
    "--settings-per-family",
    type=int,
    help="For --method paper, the number of settings per family, from 1 to 10 (default 10).",
)
@click.option(
    "--threshold-rule",
    type=click.Choice(["search", "mean"]),
    help="For --method paper, the rule that selects the threshold (default search).",
)
@click.option(
    "--families",
    callback=parse_comma_list,
    help="The comma-separated reference model families to train (default: all).",
)
@json_option
@with_client
def fingerprint(
    client: mefa.Client,
    dataset: str,
    model: str | None,
    base: str | None,
    as_json: bool,
    **kwargs: Any,
) -> None:
    """Build the fingerprint of DATASET."""
    models = {"model": model and load_suspect(model, {}), "base": base and load_suspect(base, {})}
    print_resource(client.fingerprint(dataset, **drop_unset_options(**models, **kwargs)), as_json)


@click.command()
@click.argument("dataset")
@click.argument("keys", nargs=-1)
@click.option(
    "--from", "key_file", type=EXISTING_FILE, help="Read keys from this file, one per line."
)
@click.option("--yes", is_flag=True, help="Skip the confirmation prompt.")
@with_client
def erase(
    client: mefa.Client, dataset: str, keys: tuple[str, ...], key_file: Path | None, yes: bool
) -> None:
    """Erase the values of the records with these KEYS from every version of DATASET.

    Their keys, groups and roles stay, so an erased control is never released.
    """
    try:
        lines = key_file.read_text("utf-8-sig").splitlines() if key_file else []
    except UnicodeDecodeError:
        raise click.UsageError(f"--from takes UTF-8 text. Save {key_file} as UTF-8.") from None
    all_keys = [*keys, *filter(None, map(str.strip, lines))]
    if not all_keys:
        raise click.UsageError("Give the KEYS to erase, or a file of them with --from.")
    if yes:
        print_notes(client.erase(dataset, all_keys))
        return
    print_notes(client.erase(dataset, all_keys, dry_run=True))
    click.confirm("The values of these records will be permanently erased. Continue?", abort=True)
    client.erase(dataset, all_keys)


@click.command()
@click.argument("dataset")
@json_option
@with_client
def deliveries(client: mefa.Client, dataset: str, as_json: bool) -> None:
    """List the downloaded releases of DATASET. A name selects all of its versions."""
    latest = client.get_dataset(dataset)
    is_name = dataset.casefold() == latest.name.casefold()
    versions = (
        [stored for stored in client.list_datasets() if stored.name == latest.name]
        if is_name
        else [latest]
    )
    rows = [
        dataclasses.asdict(entry)
        | {"time": f"{entry.time:%Y-%m-%dT%H:%M:%SZ}", "version": version.version}
        for version in sorted(versions, key=lambda entry: entry.version)
        for entry in version.deliveries
    ]
    if as_json:
        click.echo(json.dumps(rows))
    elif rows:
        header = ["time", "version", "recipient", "format", "records", "sha256"]
        print_table(header, [[row[name] for name in header] for row in rows])


@click.command()
@click.argument("dataset")
@click.argument("file", type=NEW_FILE_OR_DIRECTORY)
@click.option(
    "--disclose-controls", is_flag=True, help="Confirm that the file may contain the controls."
)
@with_client
def export(client: mefa.Client, dataset: str, file: Path, disclose_controls: bool) -> None:
    """Write all of DATASET to FILE, including the controls. Do not share it."""
    check_new_path(file, "export")  # an existing file could be a release that is about to be shared
    click.echo(client.get_dataset(dataset).export(file, disclose_controls=disclose_controls))


COMMANDS = [seal, register, release_command, fingerprint, erase, deliveries, export]
