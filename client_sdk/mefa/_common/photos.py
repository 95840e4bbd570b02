"""Decodes photos, and packs them in an archive, identically in the SDK and the server."""

import io
import posixpath
import tarfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

MAX_PHOTO_BYTES = 15 * 2**20  # per photo, so that a query fits in a message of 16 MiB
# The keys are Pillow's format names. The first suffix of each is the default.
PHOTO_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".pnm", ".ppm", ".pgm", ".pbm", ".pfm"),
    "JPEG2000": (".jp2", ".j2k"),
    "TGA": (".tga",),
}
_ALL_SUFFIXES = frozenset(suffix for suffixes in PHOTO_SUFFIXES.values() for suffix in suffixes)
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def decode_rgb_image(contents: bytes, min_side: int | None = None) -> Image.Image:
    """Decode `contents` to an RGB image, and apply its EXIF orientation.

    With `min_side`, a JPEG may be decoded faster at a reduced size of at least that many pixels.
    """
    image: Image.Image = Image.open(io.BytesIO(contents))
    if min_side:
        image.draft("RGB", (min_side, min_side))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def decode_pixels(contents: bytes) -> NDArray[np.uint8]:
    """Decode `contents` to an array of shape [height, width, 3]."""
    return np.array(decode_rgb_image(contents))


def is_dot_path(path: str) -> bool:
    """Return whether any component of `path` starts with a dot, as .DS_Store does.

    A leading underscore does not count, because a class name may have one.
    """
    return any(part.startswith(".") for part in path.split("/"))


def is_photo_record(path: str) -> bool:
    """Return whether the relative `path` is a photo record.

    Files at the top level are not records, because they have no class directory.
    """
    is_photo = posixpath.splitext(path)[1].lower() in _ALL_SUFFIXES
    return is_photo and "/" in path and not is_dot_path(path)


def is_safe_relative_path(path: str) -> bool:
    """Return whether `path` is relative and cannot escape its base directory on any platform."""
    parts = path.replace("\\", "/").split("/")
    return not ({"", ".", ".."} & set(parts) or "\0" in path or parts[0][1:] == ":")


def format_photo_size_error(path: str, size: int) -> str:
    """Return the error message for a photo whose `size` exceeds `MAX_PHOTO_BYTES`."""
    return (
        f"{path!r} has {size:,} bytes, and a photo has at most {MAX_PHOTO_BYTES:,}. Save it "
        "smaller, or leave it out."
    )


def write_archive(files: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """Yield a tar stream of `files`, which are (path, contents) pairs."""
    for path, contents in files:
        yield _create_header(path, len(contents)) + contents + _create_padding(len(contents))
    yield _END_OF_ARCHIVE


def get_archive_size(files: Iterable[tuple[str, int]]) -> int:
    """Return the byte length of the tar stream for `files`, which are (path, size) pairs."""
    return sum(
        len(_create_header(path, size) + _create_padding(size)) + size for path, size in files
    ) + len(_END_OF_ARCHIVE)


def _create_header(path: str, size: int) -> bytes:
    """Return a tar header with no timestamp or owner, so that the stream is deterministic."""
    entry = tarfile.TarInfo(path)
    entry.size = size
    return entry.tobuf(encoding="utf-8")


def _create_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
