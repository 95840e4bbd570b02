"""Sample texts and photos, and helpers that query a suspect through the SDK's adapters."""

import io

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from mefa._adapters.suspect import build_suspect
from mefa._io.decoding import PhotoFiles
from tests.support.tiny_models import make_photo

CLASSES = ["bad", "fine", "good"]
TEXTS = ["the plot was very dull " * 20, "good", "", 'a "film" {{text}}\né', "not a bad cast"]
REVIEWS = pd.DataFrame({"review": [text or None for text in TEXTS]})
(_ROTATED_EXIF := Image.Exif())[0x0112] = 6
FILES = [
    make_photo(0, exif=_ROTATED_EXIF),
    make_photo(1, (9, 30), "PNG", "P"),
    make_photo(2, (20, 20), "WEBP"),
]
PHOTOS = PhotoFiles(FILES)
UPRIGHT_IMAGES = [
    ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB") for file in FILES
]


def query_suspect(suspect, records, classes=CLASSES, **options):
    """Return the numbers that the server would receive, in the order of `classes`."""
    rows = []
    for [part] in build_suspect(suspect, classes, **options).answer_queries(
        range(len(records)), records
    ):
        if part.HasField("top_k"):
            shape = len(part.query_ids), -1
            class_by_name = {
                each.name: each.classes[0] for each in part.suspect_classes if each.classes
            }
            names = np.reshape(
                [class_by_name.get(name, name) for name in part.top_k.classes], shape
            )
            scores = np.reshape(part.top_k.probabilities, shape)
            assert {name.lower() for name in names.flat} == set(classes)
            rows += np.take_along_axis(scores, names.argsort(axis=1), 1).tolist()
        elif part.HasField("vectors"):
            rows += np.reshape(part.vectors.probabilities, (len(part.query_ids), -1)).tolist()
        else:
            rows += part.numbers.values
    return np.array(rows)


@torch.no_grad()
def compute_text_logits(classifier, *columns, **tokenizer_options):
    """Return the logits of each record, computed alone and so without padding."""
    model, tokenizer = classifier
    inputs = (
        tokenizer(*row, truncation=True, return_tensors="pt", **tokenizer_options)
        for row in zip(*columns, strict=True)
    )
    return torch.cat([model(**each).logits for each in inputs])


@torch.no_grad()
def compute_image_logits(classifier, images):
    model, processor = classifier
    return model(**processor(images=list(images), return_tensors="pt")).logits


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1e-4)
