"""A photo keeps its role across versions, renames and re-encoding."""

import io
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mefa
from mefa_server.formats.datasets import PACK_INDEX_FILE
from tests.support.photo_data import (
    FAMILIES,
    ORIENTATION,
    build_photo_memorizer,
    encode_image,
    make_photos,
    read_files,
    write_files,
)

pytestmark = pytest.mark.slow

FILES = make_photos(200, seed=20)
SMALL_FILES = make_photos(200, seed=21, size=(12, 10), kinds=[("png", "L")])


class Sealer:
    def __init__(self, owner, root_directory):
        self.owner, self._root_directory, self._count = owner, root_directory, 0

    def get_new_directory(self):
        self._count += 1
        return self._root_directory / f"directory{self._count}"

    def seal(self, files, **options):
        """Seal `files`, and return the dataset and the paths that its release omits."""
        dataset = self.owner.seal(write_files(self.get_new_directory(), files), **options)
        released = self.release(dataset)
        assert released.items() <= files.items()
        return dataset, files.keys() - released.keys()

    def release(self, dataset, **options):
        return read_files(dataset.save_release(self.get_new_directory(), **options))


@pytest.fixture
def sealer(owner, tmp_path):
    return Sealer(owner, tmp_path)


def open_image(file):
    return Image.open(io.BytesIO(file))


def test_roles_follow_moves_renames_growth_and_a_table(sealer, tmp_path):
    first, controls = sealer.seal(FILES, name="pets")
    assert sealer.seal(FILES) == (sealer.owner.get_dataset(first), controls)
    names = {name: f"train/{name[:3]}/{999 - n}{Path(name).suffix}" for n, name in enumerate(FILES)}
    renamed, withheld = sealer.seal({names[n]: file for n, file in FILES.items()}, name="pets")
    assert (renamed.version, renamed.kept, withheld) == (2, 200, {names[n] for n in controls})
    grown, withheld = sealer.seal(FILES | make_photos(100, seed=22), name="other")
    assert (grown.kept, grown.added, withheld & FILES.keys()) == (200, 100, controls)
    assert len(withheld) == 30
    rows = pd.DataFrame({"pet": [name[:3] for name in FILES], "file": list(FILES)})[::-1]
    rows.to_csv(path := write_files(tmp_path / "table", FILES) / "labels.csv", index=False)
    table = sealer.owner.seal(path, photos="file", label="pet")
    assert FILES.keys() - sealer.release(table).keys() == controls
    copies = (
        sealer.release(each, recipient="acme").keys() - {path.name} for each in (first, table)
    )
    assert len(set(map(frozenset, copies))) == 1
    assert sealer.owner.fingerprint(table, families=FAMILIES).basis == "SEALED"


def test_identical_photos_count_once(sealer):
    copies = {
        f"cat/copy-{n}.png": encode_image(open_image(f), "png")
        for n, f in enumerate(FILES.values())
    }
    duplicates = {f"dog/again-{n}.jpg": file for n, file in enumerate(FILES.values())}
    dataset, withheld = sealer.seal(FILES | copies | duplicates)
    roles = [[name in withheld for name in each] for each in (FILES, copies, duplicates)]
    assert roles[0] == roles[1] == roles[2]
    assert dataset.controls == 60


def test_re_encoded_photos_keep_their_roles(sealer):
    first, controls = sealer.seal(FILES, name="pets")
    smaller = {
        name: encode_image(open_image(file).convert("RGB").resize((90, 80)), "jpg", quality=60)
        for name, file in FILES.items()
    }
    as_jpeg = {str(Path(name).with_suffix(".jpg")): file for name, file in smaller.items()}
    second, withheld = sealer.seal(as_jpeg, name="pets")
    assert {Path(name).stem for name in withheld} == {Path(name).stem for name in controls}
    assert any("saved anew" in note for note in second.notes)
    sealer.owner.delete(first)
    moved, withheld = sealer.seal({f"train/{name}": file for name, file in smaller.items()})
    assert withheld == {f"train/{name}" for name in controls}
    # Every photo was overwritten, so queries need `independent_changes` and use the new files.
    with pytest.raises(mefa.RefusedError, match="independent_changes=True"):
        sealer.owner.fingerprint(moved, families=FAMILIES)
    fingerprint = sealer.owner.fingerprint(moved, families=FAMILIES, independent_changes=True)
    sealer.owner.write_queries(fingerprint, directory := sealer.get_new_directory())
    sent = {file for name, file in read_files(directory).items() if name != "queries.csv"}
    assert sent
    assert sent <= set(smaller.values())


def test_photos_that_are_resized_and_split_keep_their_roles(sealer):
    _, withheld = sealer.seal(FILES)
    split = {
        f"{'val' if n % 5 else 'train'}/{name}": encode_image(
            open_image(file).convert("RGB").resize((64, 48)), "png"
        )
        for n, (name, file) in enumerate(FILES.items())
    }
    assert {name.partition("/")[2] for name in sealer.seal(split)[1]} == withheld


def test_photos_with_stripped_metadata_keep_their_roles_under_any_name(sealer):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    images = [open_image(file) for file in FILES.values()]
    tagged = {
        f"{n % 2}/{n}.png": encode_image(each, "png", exif=exif) for n, each in enumerate(images)
    }
    untagged = {f"{n % 2}/bare-{n}.png": encode_image(each, "png") for n, each in enumerate(images)}
    controls = sealer.seal(tagged)[1]
    assert {name.replace("bare-", "") for name in sealer.seal(untagged)[1]} == controls


def test_photos_that_are_edited_and_renamed_are_refused(sealer):
    sealer.seal(FILES)
    edited = {
        f"{name}.edited.png": encode_image(open_image(file).convert("RGB").resize((64, 48)), "png")
        for name, file in list(FILES.items())[:80]
    }
    with pytest.raises(mefa.RefusedError, match=r"lacks 80 .* earlier paths.*new_records=True"):
        sealer.seal(dict(list(FILES.items())[80:]) | edited)


def test_other_photos_at_the_same_paths_are_new_by_declaration(sealer):
    sealer.seal(FILES, name="pets")
    others = dict(zip(FILES, make_photos(200, seed=23).values(), strict=True))
    with pytest.raises(mefa.RefusedError, match="new_records=True"):
        sealer.seal(others, name="pets")
    second, _ = sealer.seal(others, name="pets", new_records=True)
    assert (second.kept, second.added, second.gone) == (0, 200, 200)


def test_paths_that_were_sealed_as_text_are_not_drawn_again(owner, tmp_path):
    rows = pd.DataFrame({"file": list(FILES), "number": np.arange(200) % 9})
    rows.to_csv(path := write_files(tmp_path, FILES) / "labels.csv", index=False)
    as_text = owner.seal(path)
    with pytest.raises(mefa.RefusedError, match="as text"):
        owner.seal(path, photos="file", name="pets")
    owner.delete(as_text)
    assert owner.seal(path, photos="file").controls == 20


def test_a_new_withhold_share_redraws_controls_until_the_release(owner, tmp_path):
    first = owner.seal(directory := write_files(tmp_path / "pets", FILES))
    second = owner.seal(directory, withhold=0.4)
    assert (second.id, second.controls) == (first.id, 80)
    released = read_files(second.save_release(tmp_path / "shared"))
    fingerprint = owner.fingerprint(second, families=FAMILIES)
    assert (
        owner.audit(fingerprint, build_photo_memorizer(released), probes=False).verdict == "TRAINED"
    )
    with pytest.raises(mefa.RefusedError, match="can no longer change"):
        owner.seal(directory, withhold=0.2)


def test_small_photos_keep_the_roles_that_they_had_as_arrays(sealer, tmp_path):
    x = np.stack([np.asarray(open_image(file)) for file in SMALL_FILES.values()])
    arrays = sealer.owner.seal((x, np.array([name[:3] for name in SMALL_FILES])), name="digits")
    with pytest.raises(mefa.InvalidInputError, match=r"Name a \.npz file"):
        arrays.save_release(tmp_path / "shared")
    members = {each.tobytes() for each in arrays.release()[0]}
    controls = {
        name for name, each in zip(SMALL_FILES, x, strict=True) if each.tobytes() not in members
    }
    photo_dataset, withheld = sealer.seal(SMALL_FILES, name="digits")
    assert (photo_dataset.version, photo_dataset.columns, photo_dataset.label, withheld) == (
        2,
        ["x"],
        "y",
        controls,
    )
    with np.load(photo_dataset.save_release(tmp_path / "shared.npz")) as saved:
        assert {each.tobytes() for each in saved["x"]} == members
    for more in (
        make_photos(40, seed=24, size=(12, 10)),
        make_photos(40, seed=25),
    ):  # in colour, or larger
        assert sealer.seal(SMALL_FILES | more)[1] & SMALL_FILES.keys() == controls


def test_deleting_a_dataset_removes_only_its_own_files(server, sealer):
    first, controls = sealer.seal(FILES, name="pets")
    second, _ = sealer.seal(FILES | make_photos(50, seed=26), name="pets")
    with server.create_tenant_client() as other_tenant:
        assert other_tenant.seal(write_files(sealer.get_new_directory(), FILES)).added == 200
    with closing(server.open_store()) as store:
        assert PACK_INDEX_FILE in store.files.list_names(first.id)
        sealer.owner.delete(first)
        assert not store.files.list_names(first.id)
        assert FILES.keys() - sealer.release(second).keys() == controls
        sealer.owner.delete(second)
        assert not store.files.list_names(second.id)
