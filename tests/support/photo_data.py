"""Directories of synthetic photos, and a suspect that has memorised some of them."""

import hashlib
import io
from pathlib import Path

import numpy as np
from PIL import Image

from mefa._common.photos import decode_pixels

CLASSES = ["cat", "dog"]
FAMILIES = ["forest", "tree", "lr_l2"]
ORIENTATION = 0x0112
_KINDS = [("jpg", "RGB"), ("png", "RGBA"), ("webp", "RGB"), ("jpg", "L"), ("png", "P")]


def encode_image(image, suffix, **options):
    image.save(file := io.BytesIO(), Image.registered_extensions()[f".{suffix}"], **options)
    return file.getvalue()


def make_photos(count, seed, size=None, kinds=_KINDS):
    """Return `count` encoded photos by path. Photos of class "dog" are brighter on average."""
    rng, files = np.random.default_rng(seed), {}
    for number in range(count):
        suffix, mode = kinds[number % len(kinds)]
        blocks = Image.fromarray(rng.integers(0, 236, (4, 4, 3), np.uint8) + number % 2 * 20)
        image = blocks.resize(size or tuple(rng.integers(20, 130, 2).tolist())).convert(mode)
        files[f"{CLASSES[number % 2]}/{seed}-{number}.{suffix}"] = encode_image(image, suffix)
    return files


def write_files(directory, files):
    for name, contents in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(contents)
    return directory


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _hash_pixels(array):
    return hashlib.sha256(np.ascontiguousarray(array)).digest()


def build_photo_memorizer(files):
    """Return a suspect that is confident on `files`, and classifies others by brightness."""
    known = {
        _hash_pixels(decode_pixels(file)): Path(name).parent.name for name, file in files.items()
    }

    def predict(photos):
        arrays = photos.decode_arrays() if hasattr(photos, "decode_arrays") else photos
        memorised_logits = {"cat": -8, "dog": 8, None: 0}
        logits = [
            memorised_logits[known.get(_hash_pixels(each))] + (each.mean() - 128) / 20
            for each in arrays
        ]
        dog_probability = 1 / (1 + np.exp(-np.array(logits)))
        return np.column_stack([1 - dog_probability, dog_probability])

    return predict
