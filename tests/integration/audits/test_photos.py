"""Photos from sealing to evidence."""

import hashlib
import io
import os
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mefa
from mefa._common import photos
from mefa._common.photos import decode_pixels
from mefa._io.decoding import decode_records
from mefa._io.destinations import save_directory
from mefa.v1 import authentication_pb2, datasets_pb2, fingerprints_pb2
from mefa_server.app import backups
from mefa_server.errors import PreconditionError
from mefa_server.evidence.verification import verify_bundle
from tests.support.bundles import BundleFiles, read_signing_key
from tests.support.photo_data import (
    CLASSES,
    FAMILIES,
    ORIENTATION,
    build_photo_memorizer,
    encode_image,
    make_photos,
    read_files,
    write_files,
)
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow

FILES = make_photos(600, seed=1)
NON_PHOTO_FILES = {"LICENSE.txt": b"cat/1-0.jpg is by A", ".DS_Store": b"-", "cat/._1-0.jpg": b"-"}


@pytest.fixture(scope="module")
def photo_dataset(server, tmp_path_factory):
    """A client, the source directory, the dataset, the released files and the fingerprint."""
    directory = tmp_path_factory.mktemp("album")
    with server.create_tenant_client() as owner:
        dataset = owner.seal(write_files(directory / "pets", FILES | NON_PHOTO_FILES), withhold=0.3)
        released = read_files(dataset.save_release(directory / "shared"))
        yield (
            owner,
            directory / "pets",
            dataset,
            released,
            owner.fingerprint(dataset, families=FAMILIES),
        )


def test_the_release_is_the_original_files_without_the_controls(photo_dataset):
    _, _, dataset, released, _ = photo_dataset
    assert (dataset.classes, dataset.members, dataset.controls) == (CLASSES, 420, 180)
    assert len(released) == 420
    assert released.items() <= FILES.items()
    [note] = [each for each in dataset.notes if "LICENSE.txt" in each]
    assert "DS_Store" not in note
    checksums = "".join(
        f"{hashlib.sha256(released[n]).hexdigest()}  {n}\n" for n in sorted(released)
    )
    delivery = dataset.deliveries[0]
    assert (delivery.format, delivery.records) == ("folder", 420)
    assert delivery.sha256 == hashlib.sha256(checksums.encode()).hexdigest()
    x, y = dataset.release()
    assert {(each.ndim, each.shape[2], each.dtype.name) for each in x} == {(3, 3, "uint8")}
    assert (np.array(CLASSES)[build_photo_memorizer(released)(x).argmax(axis=1)] == y).all()


def test_an_audit_has_a_report_and_evidence_with_no_file_name(server, photo_dataset, tmp_path):
    owner, _, dataset, released, fingerprint = photo_dataset
    result = owner.audit(fingerprint, build_photo_memorizer(released), probes=False)
    assert result.verdict == "TRAINED"
    assert "without its name" in result.save_report(tmp_path / "report.html").read_text()
    path = result.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert not verify_bundle(path, dataset.commitment).notes
    bundle = BundleFiles.read(path)
    photo_names = [name for name in bundle if name.startswith("photos/")]
    assert len(photo_names) == result.queries
    assert {bundle[name] for name in photo_names} <= set(FILES.values())
    assert not any(name.encode() in file for name in list(FILES)[:50] for file in bundle.values())
    forged = (
        bundle.with_file(photo_names[0], bundle[photo_names[1]])
        .with_updated_hashes()
        .with_signature(read_signing_key(server))
    )
    with pytest.raises(PreconditionError, match="photos are not the ones committed to"):
        verify_bundle(forged.write(tmp_path / "forged.zip"))
    innocent_result = owner.audit(
        fingerprint, build_photo_memorizer(make_photos(50, seed=2)), probes=False, alpha=1e-9
    )
    assert innocent_result.verdict == "NO_EVIDENCE"


def test_offline_queries_are_a_directory_of_numbered_files(photo_dataset, tmp_path):
    owner, _, _, released, fingerprint = photo_dataset
    with pytest.raises(mefa.InvalidInputError, match="Name a new directory"):
        owner.write_queries(fingerprint, tmp_path / "queries.csv")
    audit = owner.write_queries(fingerprint, tmp_path / "out", probes=False, max_queries=300)
    table, sent = pd.read_csv(tmp_path / "out/queries.csv"), read_files(tmp_path / "out")
    assert set(sent) == {"queries.csv", *table["photo"]}
    assert [int(name.split(".")[0]) for name in table["photo"]] == list(table["query_id"])
    files = [sent[name] for name in table["photo"]]
    assert set(files) <= set(FILES.values())
    request = authentication_pb2.ListQueriesRequest(audit_id=audit.id)
    [column] = owner._connection.call(owner._connection.audits.ListQueries, request).queries.columns
    assert (column.name, list(column.photos), list(column.texts)) == ("photo", files, [])
    answers = pd.DataFrame(
        build_photo_memorizer(released)(map(decode_pixels, files)), columns=CLASSES
    )
    answers.assign(query_id=table["query_id"]).to_csv(tmp_path / "answers.csv", index=False)
    assert owner.read_answers(audit, tmp_path / "answers.csv").verdict == "TRAINED"


@pytest.mark.long
def test_a_recipients_copy_is_traced(owner, tmp_path):
    files = make_photos(1_500, seed=3, kinds=[("jpg", "RGB")])
    dataset = owner.seal(write_files(tmp_path / "pets", files))
    acme, initech, again = (
        read_files(dataset.save_release(tmp_path / str(index), recipient=name))
        for index, name in enumerate(["acme", "initech", "ACME"])
    )
    assert acme == again != initech
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    result = owner.trace(
        fingerprint, build_photo_memorizer(acme), probes=False, alpha=1e-6, max_queries=1_500
    )
    assert list(result.recipients) == ["acme"]


def test_a_release_is_not_written_to_an_occupied_or_invalid_directory(photo_dataset, tmp_path):
    _, original, dataset, released, _ = photo_dataset
    notes = write_files(tmp_path / "notes", {"todo.txt": b"-"})
    before = dataset.deliveries
    for destination, message in [
        (original, "not an empty directory"),
        (original.with_name("shared"), "not an empty directory"),
        (notes, "not an empty directory"),
        (notes / "todo.txt", "not an empty directory"),
        (original / "cat" / "shared", "is an original"),
        (original / "shared.parquet", "is an original"),
        (tmp_path / "no" / "such", "in one that exists"),
        (tmp_path / "shared.zip", "Name a new directory or a .parquet"),
        (tmp_path / "a\0b", "NUL"),
    ]:
        with pytest.raises(mefa.InvalidInputError, match=message):
            dataset.save_release(destination, recipient="acme")
    assert (read_files(original), dataset.deliveries) == (FILES | NON_PHOTO_FILES, before)
    (tmp_path / "empty").mkdir()
    assert read_files(dataset.save_release(tmp_path / "empty")) == released
    assert read_files(dataset.export(tmp_path / "all", disclose_controls=True)) == FILES


@pytest.mark.parametrize("name", ["../out.jpg", "cat/../../out.jpg", "..\\out.jpg", "C:/out.jpg"])
def test_a_path_outside_the_directory_is_refused(owner, tmp_path, name):
    with pytest.raises(mefa.InvalidInputError, match="outside the output directory"):
        save_directory(tmp_path / "release", [("cat/a.jpg", b"-"), (name, b"-")])
    assert not os.listdir(tmp_path)
    with pytest.raises(mefa.InvalidInputError, match="outside the directory"):
        seal_archive(owner, b"".join(photos.write_archive([(name, FILES["cat/1-0.jpg"])])))


def seal_archive(owner, contents):
    source = datasets_pb2.Source(format=datasets_pb2.FILE_FORMAT_PHOTO_FOLDER)
    header = fingerprints_pb2.SealHeader(source=source, size=len(contents))
    parts = [fingerprints_pb2.SealDatasetRequest(header=header)]
    parts.append(fingerprints_pb2.SealDatasetRequest(chunk=contents))
    connection = owner._connection
    return connection.upload(connection.fingerprints.SealDataset, lambda: iter(parts)).dataset


def test_any_client_can_send_a_tar_archive(owner, tmp_path):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        tar.add(write_files(tmp_path / "pets", make_photos(120, seed=4)), ".")
    assert seal_archive(owner, file.getvalue()).members == 108
    for damaged in (file.getvalue()[:20_001], b"not an archive" * 100):
        with pytest.raises(mefa.InvalidInputError, match="plain tar archive"):
            seal_archive(owner, damaged)


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (lambda: b"", mefa.InvalidInputError, "not a JPEG"),
        (lambda: b"<html>404</html>", mefa.InvalidInputError, "not a JPEG"),
        (lambda: FILES["dog/1-1.png"][:-200], mefa.InvalidInputError, "truncated"),
        (lambda: bytes(photos.MAX_PHOTO_BYTES + 1), mefa.LimitError, "at most 15,728,640"),
        (lambda: encode_image(Image.new("1", (9_000, 8_000)), "png"), mefa.LimitError, "pixels"),
    ],
)
def test_an_unusable_file_is_named_in_the_error(owner, tmp_path, contents, error, message):
    directory = write_files(
        tmp_path / "pets", make_photos(20, seed=5) | {"dog/odd.png": contents()}
    )
    with pytest.raises(error, match=rf"dog/odd\.png.*{message}"):
        owner.seal(directory)
    assert not owner.list_datasets()


def test_a_file_deleted_during_the_upload_is_named_in_the_error(owner, tmp_path, monkeypatch):
    directory = write_files(tmp_path / "pets", make_photos(20, seed=5))
    size = photos.get_archive_size

    def remove_file_and_get_size(files):
        (directory / "dog/5-1.png").unlink()
        return size(files)

    monkeypatch.setattr("mefa._io.archives.get_archive_size", remove_file_and_get_size)
    with pytest.raises(mefa.InvalidInputError, match=r"Cannot read .*5-1\.png"):
        owner.seal(directory)


def test_photos_are_decoded_upright_in_every_colour_mode(owner, tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    unusual_files = {
        "train/cat/turned.JPG": encode_image(Image.new("RGB", (300, 7)), "jpg", exif=exif),
        "train/cat/print.jpeg": encode_image(Image.new("CMYK", (301, 7), "red"), "jpg"),
        "test/dog/deep.png": encode_image(Image.new("I;16", (302, 7), 2**15), "png"),
        "test/_other/é ü.webp": encode_image(Image.new("RGBA", (303, 7), "blue"), "webp"),
    }
    files = {
        f"train/{name}": file for name, file in make_photos(120, seed=6).items()
    } | unusual_files
    dataset = owner.get_dataset(owner.register(write_files(tmp_path / "pets", files)))
    assert dataset.classes == ["_other", *CLASSES]
    assert read_files(dataset.save_release(tmp_path / "shared")) == files
    shapes = {each.shape: each for each in dataset.release()[0] if max(each.shape) >= 300}
    assert set(shapes) == {(300, 7, 3), (7, 301, 3), (7, 302, 3), (7, 303, 3)}
    assert (shapes[7, 302, 3] == 128).all()


def test_pages_of_large_photos_fit_in_a_message(owner, tmp_path):
    padded = {name: file + bytes(200_000) for name, file in make_photos(120, seed=7).items()}
    fingerprint = owner.fingerprint(owner.seal(write_files(tmp_path, padded)), families=FAMILIES)
    request = authentication_pb2.CreateAuditRequest(fingerprint_id=fingerprint.id)
    connection = owner._connection
    audit = connection.call(connection.audits.CreateAudit, request).audit
    for arrow in (False, True):
        listing = authentication_pb2.ListQueriesRequest(audit_id=audit.id, arrow=arrow)
        pages = list(connection.iter_pages(connection.audits.ListQueries, listing))
        assert len(pages) > 1
        assert max(page.ByteSize() for page in pages) < 4 * 2**20
    sent = [decode_records(page.queries.arrow, fingerprint.message.schema) for page in pages]
    assert sum(map(len, sent)) == audit.unanswered
    assert {file for page in sent for file in page.contents} <= set(padded.values())


def build_path_table(files, prefix=""):
    rows = [(n, prefix + name, name.split("/")[0], n % 7 / 2) for n, name in enumerate(files)]
    return pd.DataFrame(rows, columns=["id", "path", "pet", "weight"])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_table_of_paths_is_released_with_its_photos(owner, tmp_path, suffix):
    files = make_photos(120, seed=8)
    table, path = build_path_table(files, "images/"), tmp_path / f"labels.{suffix}"
    write_files(tmp_path / "images", files)
    write, read = {
        "csv": (lambda: table.to_csv(path, index=False), pd.read_csv),
        "jsonl": (
            lambda: table.to_json(path, orient="records", lines=True),
            lambda path: pd.read_json(path, lines=True),
        ),
        "parquet": (lambda: table.to_parquet(path), pd.read_parquet),
    }[suffix]
    write()
    dataset = owner.seal(path, photos="path", label="pet")
    released = read_files(directory := dataset.save_release(tmp_path / "shared"))
    rows = read(directory / path.name)
    assert len(rows) == 108
    assert set(released) == {path.name, *rows["path"]}
    pd.testing.assert_frame_equal(rows, table.iloc[rows["id"]].reset_index(drop=True))
    expected = [files[name.removeprefix("images/")] for name in rows["path"]]
    assert [released[name] for name in rows["path"]] == expected
    assert list(dataset.release()["path"]) == expected
    with pytest.raises(mefa.InvalidInputError, match="Give photos='path' again"):
        owner.seal(path)


def test_a_dataframe_has_photos_beside_other_columns(owner, tmp_path):
    files = make_photos(200, seed=9)
    table = build_path_table(files, f"{write_files(tmp_path / 'pets', files)}/").assign(
        home=lambda t: t.id // 2
    )
    for options, message in [
        ({"photos": "file"}, "'file', is not among"),
        ({"photos": "weight"}, "must hold the photos' paths"),
        ({"photos": "pet"}, "Cannot read cat"),
        ({"photos": "path", "key": "id"}, "take no `key`"),
    ]:
        with pytest.raises(mefa.InvalidInputError, match=message):
            owner.seal(table, **options)
    dataset = owner.seal(table, photos="path", label="pet", group="home", exclude=["id"])
    rows = pd.read_csv(dataset.save_release(tmp_path / "shared") / "metadata.csv")
    assert set(rows["path"]) < set(files)
    assert set(rows["home"].value_counts()) == {2}
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    audit = owner.write_queries(fingerprint, tmp_path / "queries")
    assert list(pd.read_csv(tmp_path / "queries/queries.csv")) == ["query_id", "path", "weight"]
    request = authentication_pb2.ListQueriesRequest(audit_id=audit.id, arrow=True)
    page = owner._connection.call(owner._connection.audits.ListQueries, request).queries
    sent = decode_records(page.arrow, fingerprint.message.schema)
    assert list(sent) == ["path", "weight"]
    assert set(sent["path"]) <= set(files.values())
    with pytest.raises(mefa.InvalidInputError, match="must not be the photo column"):
        owner.fingerprint(dataset, label="path")
    with pytest.raises(mefa.InvalidInputError, match="Photos need model"):
        owner.evaluate_privacy(dataset)


def test_supplied_controls_are_checked_on_their_photos(owner, tmp_path):
    members = make_photos(200, seed=10)
    dark = {
        name: encode_image(
            Image.open(io.BytesIO(file)).convert("RGB").point(lambda v: v // 4), "png"
        )
        for name, file in zip(members, make_photos(100, seed=11).values(), strict=False)
    }
    with pytest.raises(mefa.RefusedError, match="random"):
        owner.register(
            write_files(tmp_path / "a", members), controls=write_files(tmp_path / "b", dark)
        )


def test_the_cli_seals_and_releases_a_directory(server, tmp_path):
    files = make_photos(120, seed=12)
    write_files(tmp_path / "pets", files)
    env = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.create_tenant_token("photos")}

    def run_command(*arguments, **options):
        return run_cli(*arguments, env=env, cwd=tmp_path, **options)

    assert run_command("seal", "pets", "--release", "pets/shared", check=False).returncode == 2
    run_command("seal", "pets", "--release", "shared")
    run_command("release", "pets", "acme", "--recipient", "acme")
    assert run_command("release", "pets", "shared", check=False).returncode == 2
    shared = read_files(tmp_path / "shared")
    assert len(shared) == 108
    assert read_files(tmp_path / "acme").items() <= shared.items()


def test_a_backup_includes_the_photo_files(tmp_path):
    files = make_photos(120, seed=13)
    with mefa.Client.local(tmp_path / "store") as owner:
        released = read_files(
            owner.seal(write_files(tmp_path / "a", files)).save_release(tmp_path / "b")
        )
    backups.create_backup(backups.StoreLocation(tmp_path / "store"), tmp_path / "backup")
    with mefa.Client.local(tmp_path / "backup") as owner:
        assert read_files(owner.get_dataset("a").save_release(tmp_path / "c")) == released
