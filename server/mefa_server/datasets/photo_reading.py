"""This module decodes and validates uploaded photos, and builds a table of them."""

import hashlib
import io
import math
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from mefa._common.photos import (
    MAX_PHOTO_BYTES,
    PHOTO_SUFFIXES,
    format_photo_size_error,
    is_dot_path,
    is_photo_record,
    is_safe_relative_path,
)
from mefa_server import limits
from mefa_server.data.readers.base import ReadOptions, TarEntry, list_tar_entries, open_table_entry
from mefa_server.data.reading import read_uploads
from mefa_server.data.record_kinds import (
    PHOTO_DIRECTORY_METADATA_KEY,
    build_array_table,
    set_photo_column,
)
from mefa_server.data.table import Table, find_column, format_values, get_value_type, make_table
from mefa_server.data.writing import WRITERS
from mefa_server.errors import InvalidInputError, LimitError, require_valid_input
from mefa_server.formats.cell_codes import compute_array_codes
from mefa_server.formats.datasets import THUMBNAIL_SIDE, PhotoListing, compute_large_photo_code

_SPLIT_NAME_PATTERN = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)([-_ ]?set)?", re.I
)

_DECODER_THREADS = 2  # Each thread holds all pixels of one photo.
_GREY_MODES = {"1", "L", "LA"}
# A small photo is coded as stored and upright, each with and without conversion to colour.
_DECODING_VARIANTS = 4

# The upload of either the members or the controls.
PhotoArchive = tuple[pa.NativeFile, ReadOptions]

# The columns of a table that is built from a directory.
_PHOTO_COLUMN, _LABEL_COLUMN = "photo", "label"
# A release uses this name if the owner's file name is unusable.
_DEFAULT_TABLE_NAME = "metadata.csv"


def get_photo_classes(paths: Sequence[str]) -> list[str]:
    """Return each path's first directory, or its second if all are under splits such as train/."""
    split_paths = [path.encode(errors="replace").decode().split("/") for path in paths]
    if not all(_SPLIT_NAME_PATTERN.fullmatch(segments[0]) for segments in split_paths):
        return [segments[0] for segments in split_paths]
    classes = []
    for segments in split_paths:
        # An unpacked archive can yield train/train/CLASS, and a class can be named "train".
        class_segments = (
            segments[2:-1] if len(segments) > 3 and segments[0] == segments[1] else segments[1:-1]
        )
        require_valid_input(
            class_segments,
            f"{'/'.join(segments)} is not in a class directory. Arrange the images as "
            f"{segments[0]}/CLASS/IMAGE.png, or pass a directory that contains only class "
            "directories.",
        )
        classes.append(class_segments[0])
    return classes


def normalize_release_paths(cells: Sequence[str]) -> list[str]:
    """Return a table's paths, normalized for a release.

    If any path leaves the table's directory, all are made relative to their common ancestor.
    """
    paths = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
    if all(map(is_safe_relative_path, paths)):
        return paths
    split_paths = [path.split("/") for path in paths]
    prefix_length = len(posixpath.commonprefix([segments[:-1] for segments in split_paths]))
    return [
        "/".join(filter(is_safe_relative_path, segments[prefix_length:]))
        for segments in split_paths
    ]


def check_release_paths(paths: Sequence[str], digests: Sequence[str]) -> None:
    """Raise InvalidInputError if a path leaves the release, or names two different files."""
    digests_by_path: dict[str, str] = {}
    for path, digest in zip(paths, digests, strict=True):
        require_valid_input(
            is_safe_relative_path(path), f"The path {path!r} leads out of its directory."
        )
        require_valid_input(
            digests_by_path.setdefault(path, digest) == digest,
            f"Two different photos would be {path!r} in a release. Rename one.",
        )


@dataclass(frozen=True)
class InspectedPhoto:
    """An uploaded file that has been decoded successfully."""

    entry: TarEntry
    digest: str
    codes: Sequence[int]  # One row of `PhotoListing.codes`.
    thumbnail: NDArray[np.uint8]
    # The shape of the upright array, or empty if the photo is too large for one.
    shape: tuple[int, ...]


def inspect_photos(entries: Sequence[TarEntry]) -> list[InspectedPhoto]:
    """Decode all `entries`. If any fail, raise the first error with the other failures' names."""
    with ThreadPoolExecutor(_DECODER_THREADS) as executor:
        results = list(executor.map(_inspect_photo, entries))
    failures = [
        (e.name, f) for e, f in zip(entries, results, strict=True) if isinstance(f, Exception)
    ]
    if failures:
        other_names = [name for name, _ in failures[1:]]
        suffix = f" Nor can {format_values(other_names, 10)} be used." if other_names else ""
        raise type(failures[0][1])(f"{failures[0][1]}{suffix} Nothing was stored.")
    return [each for each in results if isinstance(each, InspectedPhoto)]


def stack_photo_arrays(photos: Sequence[InspectedPhoto]) -> NDArray[Any] | None:
    """Return the upright pixels, or None unless all photos have one size that fits an array."""
    shapes = {each.shape for each in photos}
    max_shape = max(shapes, key=len)
    if (
        not max_shape
        or len({each[:2] for each in shapes}) > 1
        or math.prod(max_shape) > limits.MAX_COLUMNS
    ):
        return None
    arrays = (
        _to_array(ImageOps.exif_transpose(_open_image(photo.entry.read()))) for photo in photos
    )
    return np.stack(list(map(_to_three_channels, arrays) if len(shapes) > 1 else arrays))


def _inspect_photo(entry: TarEntry) -> InspectedPhoto | Exception:
    if entry.size > MAX_PHOTO_BYTES:
        return LimitError(format_photo_size_error(entry.name, entry.size))
    try:
        image = _open_image(contents := entry.read())
        if image.width * image.height > limits.MAX_PHOTO_PIXELS:
            raise Image.DecompressionBombError
        return _describe_photo(entry, hashlib.sha256(contents).hexdigest(), image)
    except Image.DecompressionBombError:
        return LimitError(
            f"{entry.name!r} has over {limits.MAX_PHOTO_PIXELS:,} pixels. Save it smaller, or "
            "leave it out."
        )
    except Exception as error:  # Each decoder raises its own exception types.
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is not a JPEG, PNG, WebP or the like" if is_unknown else str(error)[:200]
        input_error = InvalidInputError(
            f"Cannot read {entry.name!r} as an image: {cause}. Repair it, or leave it out."
        )
        input_error.__cause__ = error  # The cause may be a server fault rather than bad input.
        return input_error


def _open_image(contents: bytes) -> Image.Image:
    Image.init()
    formats = [name for name in PHOTO_SUFFIXES if name in Image.OPEN]
    return Image.open(io.BytesIO(contents), formats=formats)


def _describe_photo(entry: TarEntry, digest: str, image: Image.Image) -> InspectedPhoto:
    """Compute the codes and the thumbnail of `image`.

    The first code is that of the pixels as stored, so stripping the metadata does not change it.
    """
    if image.width * image.height <= limits.MAX_COLUMNS:
        stored, upright = _to_array(image), _to_array(ImageOps.exif_transpose(image))
        variants = (_to_three_channels(stored), stored, _to_three_channels(upright), upright)
        return InspectedPhoto(
            entry,
            digest,
            compute_array_codes(variants).tolist(),
            _compute_thumbnail(image),
            upright.shape,
        )
    plain = image if image.mode == "RGB" or _has_high_bit_depth(image) else image.convert("RGB")
    code = compute_large_photo_code(image.size, plain.tobytes())
    thumbnail = _compute_thumbnail(plain)
    # Invalid EXIF data raises here, not in a query.
    ImageOps.exif_transpose(image, in_place=True)
    return InspectedPhoto(entry, digest, [code] * _DECODING_VARIANTS, thumbnail, ())


def _has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has integer or float grey levels that a conversion would clip."""
    return image.mode[0] in "IF"


def _to_array(image: Image.Image) -> NDArray[Any]:
    if _has_high_bit_depth(image):
        return np.asarray(image)
    return np.asarray(image.convert("L" if image.mode in _GREY_MODES else "RGB"))


def _to_three_channels(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels


def _compute_thumbnail(image: Image.Image) -> NDArray[np.uint8]:
    grey = image.convert("F" if _has_high_bit_depth(image) else "L")
    small = np.nan_to_num(
        np.asarray(grey.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX), "f8")
    )
    return np.asarray((small - small.min()) * 255 / (np.ptp(small) or 1), np.uint8)


@dataclass(frozen=True)
class UploadedPhotos:
    """The photo files of an upload, which are read from its archive on demand."""

    listing: PhotoListing
    entries: dict[str, TarEntry]  # The keys are SHA-256 digests.

    def read(self, digest: str) -> bytes:
        """Return the contents of the photo `digest`."""
        return self.entries[digest].read()

    def get_size(self, digest: str) -> int:
        """Return the size in bytes of the photo `digest`."""
        return self.entries[digest].size


def read_photos(sides: Sequence[PhotoArchive]) -> tuple[Table, int, UploadedPhotos]:
    """Return the table of members and then controls, the member count, and the photo files."""
    forms = {(options.format == "photo folder", bool(options.photos)) for _, options in sides}
    require_valid_input(
        forms in ({(True, False)}, {(False, True)}),
        "Photos must be a directory of classes, or a table whose column of paths is named in "
        f"`photos`. The members and the {sides[0][1].others_name} must have the same form.",
    )
    return _read_tables(sides) if sides[0][1].photos else _read_directories(sides)


def _read_directories(sides: Sequence[PhotoArchive]) -> tuple[Table, int, UploadedPhotos]:
    excluded = sides[0][1].exclude
    require_valid_input(
        not excluded,
        "A directory of photos has no columns, so `exclude` must be empty, got "
        f"{format_values(excluded)}.",
    )
    directories = [_list_visible_entries(archive) for archive, _ in sides]
    records = [
        [each for each in directory if is_photo_record(each.name)] for directory in directories
    ]
    require_valid_input(
        all(records), "The directory has no images at paths of the form CLASS/IMAGE.png."
    )
    paths = [[each.name for each in side] for side in records]
    classes = [name for side in paths for name in get_photo_classes(side)]
    photos = inspect_photos([each for side in records for each in side])
    uploaded = _build_uploaded_photos(photos, paths, table_name="")
    if (arrays := stack_photo_arrays(photos)) is not None:
        table = make_table(build_array_table(arrays, np.array(classes)), "y", ())
        codes = np.column_stack([compute_array_codes(arrays), uploaded.listing.codes])
        uploaded = replace(uploaded, listing=replace(uploaded.listing, codes=codes))
    else:
        digests = uploaded.listing.digests
        arrow = pa.table(
            {_PHOTO_COLUMN: digests, _LABEL_COLUMN: classes},
            metadata={PHOTO_DIRECTORY_METADATA_KEY: b"1"},
        )
        table = make_table(set_photo_column(arrow, _PHOTO_COLUMN, digests), _LABEL_COLUMN, ())
    skipped = [
        e.name for directory in directories for e in directory if not is_photo_record(e.name)
    ]
    return replace(table, notes=_get_skipped_file_notes(skipped)), len(records[0]), uploaded


def _list_visible_entries(archive: pa.NativeFile) -> list[TarEntry]:
    entries = [replace(e, name=e.name.removeprefix("./")) for e in list_tar_entries(archive)]
    for entry in entries:
        require_valid_input(
            is_safe_relative_path(entry.name),
            f"{entry.name!r} is outside the directory.",
        )
    visible_entries = [each for each in entries if not is_dot_path(each.name)]
    return sorted(visible_entries, key=lambda each: each.name.split("/"))


def _get_skipped_file_notes(skipped: list[str]) -> tuple[str, ...]:
    note = (
        f"Not read as photos in a class directory, and so neither stored nor released: "
        f"{format_values(skipped, 10)}. Before you add such a file to a release, see that it names "
        "or shows no control."
    )
    return (note,) if skipped else ()


def _read_tables(sides: Sequence[PhotoArchive]) -> tuple[Table, int, UploadedPhotos]:
    table, member_count = read_uploads(
        [(open_table_entry(archive), options) for archive, options in sides]
    )
    options = sides[0][1]
    name = find_column(table.arrow.column_names, options.photos, "column of photos")
    require_valid_input(name != table.label, f"{name!r} cannot be both the photos and the label.")
    require_valid_input(
        get_value_type(table.arrow[name].type) == "TEXT", f"Column {name!r} does not hold paths."
    )
    cells = [(cell or "").strip() for cell in table.arrow[name].to_pylist()]
    require_valid_input(
        all(cells), f"{cells.count(''):,} rows have no path in {name!r}. Leave them out."
    )
    parts = [cells[:member_count], cells[member_count:]][: len(sides)]
    photos = [
        each
        for (archive, _), part in zip(sides, parts, strict=True)
        for each in _inspect_named_photos(archive, part)
    ]
    paths = [normalize_release_paths(part) for part in parts]
    uploaded = _build_uploaded_photos(photos, paths, _choose_table_name(options.file_name))
    arrow = set_photo_column(table.arrow, name, uploaded.listing.digests)
    return replace(table, arrow=arrow), member_count, uploaded


def _inspect_named_photos(archive: pa.NativeFile, cells: list[str]) -> list[InspectedPhoto]:
    entries = {each.name: each for each in list_tar_entries(archive)[1:]}
    distinct = list(dict.fromkeys(cells))
    if missing := [cell for cell in distinct if cell not in entries]:
        raise InvalidInputError(
            f"The table names files that were not sent: {format_values(missing)}."
        )
    photos = dict(zip(distinct, inspect_photos([entries[cell] for cell in distinct]), strict=True))
    return [photos[cell] for cell in cells]


def _choose_table_name(file_name: str) -> str:
    name = posixpath.basename(file_name)
    can_write = name.lower().endswith(tuple(f".{each}" for each in WRITERS if each != "npz"))
    return name if can_write and is_safe_relative_path(name) else _DEFAULT_TABLE_NAME


def _build_uploaded_photos(
    photos: list[InspectedPhoto], sides: list[list[str]], table_name: str
) -> UploadedPhotos:
    members, controls = sides[0], [path for side in sides[1:] for path in side]
    # An export contains both sides, so their paths must differ.
    if not set(members).isdisjoint(controls):
        controls = [f"controls/{path}" for path in controls]
    listing = PhotoListing(
        paths=members + controls,
        digests=[each.digest for each in photos],
        codes=np.array([each.codes for each in photos], np.uint64),
        thumbnails=np.stack([each.thumbnail for each in photos]),
        table_name=table_name,
    )
    check_release_paths(listing.paths, listing.digests)
    return UploadedPhotos(listing, {each.digest: each.entry for each in photos})
