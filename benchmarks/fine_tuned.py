"""Text and photo classifiers as a thief would train them. Each returns probabilities."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.public_data import Records
from mefa_server.encoders.pretrained import has_bfloat16

_BATCH_SIZE, _MAX_TOKENS, _IMAGE_SIZE = 16, 96, 128
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_SORT_GROUP_SIZE = 25 * _BATCH_SIZE  # records that are sorted by length together, for less padding
BFLOAT = torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16())

Inputs = Callable[
    [Any, np.random.Generator | None], dict[str, Any]
]  # a generator enables augmentation


def predict_with_tfidf(records: Records, queries: Any, seed: int) -> Any:
    model = make_pipeline(
        TfidfVectorizer(sublinear_tf=True), LogisticRegression(alpha=0.2, max_iter=300)
    )
    return model.fit(records.x, records.y).predict_proba(queries)


def predict_with_text_head(records: Records, queries: Any, seed: int) -> Any:
    name = "intfloat/e5-small-v2"
    encoder = transformers.AutoModel.from_pretrained(name)
    inputs = _create_tokenizer(name, "query: ")

    def embed(batch: dict[str, Any]) -> Any:
        mask = batch["attention_mask"][..., None]
        return (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    return _fit_linear_head(
        _run_inference(embed, inputs, records.x), _run_inference(embed, inputs, queries), records.y
    )


def predict_with_photo_head(records: Records, queries: Any, seed: int) -> Any:
    encoder = transformers.AutoModel.from_pretrained("microsoft/resnet-50")

    def embed(batch: dict[str, Any]) -> Any:
        return encoder(**batch).pooler_output.flatten(1)

    return _fit_linear_head(
        _run_inference(embed, _preprocess_photos, records.x),
        _run_inference(embed, _preprocess_photos, queries),
        records.y,
    )


def predict_with_distilbert(records: Records, queries: Any, seed: int, *, epochs: int) -> Any:
    name = "distilbert/distilbert-base-uncased"
    kind = transformers.AutoModelForSequenceClassification
    return _fine_tune(
        kind, name, _create_tokenizer(name), records, queries, seed, epochs=epochs, rate=5e-5
    )


def predict_with_resnet(records: Records, queries: Any, seed: int) -> Any:
    name, kind = "microsoft/resnet-18", transformers.AutoModelForImageClassification
    return _fine_tune(kind, name, _preprocess_photos, records, queries, seed, epochs=3, rate=2e-4)


def _fit_linear_head(trained: Any, queries: Any, y: Any) -> Any:
    head = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=300))
    return head.fit(trained, y).predict_proba(queries)


def _fine_tune(
    kind: Any,
    name: str,
    inputs: Inputs,
    records: Records,
    queries: Any,
    seed: int,
    *,
    epochs: int,
    rate: float,
) -> Any:
    """Fine-tune all layers with AdamW and a learning rate that decays linearly to zero."""
    torch.manual_seed(seed)
    rng, (classes, y) = np.random.default_rng(seed), np.unique(records.y, return_inverse=True)
    model = kind.from_pretrained(
        name, num_labels=len(classes), ignore_mismatched_sizes=True
    ).train()
    batches = [rows for _ in range(epochs) for rows in shuffle_batches(records.x, rng)]
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    for rows in batches:
        with BFLOAT:
            loss = model(**inputs(records.x[rows], rng), labels=torch.tensor(y[rows])).loss
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.eval()
    return _run_inference(lambda batch: model(**batch).logits.float().softmax(1), inputs, queries)


def _run_inference(forward: Callable[[dict[str, Any]], Any], inputs: Inputs, x: Any) -> Any:
    by_length = np.argsort([len(each) for each in x], kind="stable")  # for less padding
    with torch.inference_mode(), BFLOAT:
        parts = [forward(inputs(x[rows], None)).float() for rows in _iterate_batches(by_length)]
    return torch.cat(parts).numpy()[by_length.argsort()]


def shuffle_batches(x: Any, rng: np.random.Generator) -> list[Any]:
    """Batches in random order, texts of about one length together."""
    order = rng.permutation(len(x))
    if isinstance(x[0], str):
        lengths = np.array([len(each) for each in x[order]])
        order = order[np.lexsort((lengths, np.arange(len(x)) // _SORT_GROUP_SIZE))]
    batches = list(_iterate_batches(order))
    return [batches[index] for index in rng.permutation(len(batches))]


def _iterate_batches(rows: Any) -> Iterator[Any]:
    return (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE))


def _create_tokenizer(name: str, prefix: str = "") -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    settings = {"padding": True, "truncation": True, "max_length": _MAX_TOKENS}
    return lambda texts, _: dict(
        tokenizer([prefix + text for text in texts], return_tensors="pt", **settings)
    )


def _preprocess_photos(files: Sequence[bytes], rng: np.random.Generator | None) -> dict[str, Any]:
    """The centre of each photo or, in training, a random crop that may be flipped."""
    crops = []
    for photo in (Image.open(io.BytesIO(each)).convert("RGB") for each in files):
        side = min(photo.size) * (rng.uniform(0.55, 1) if rng else 0.875)
        left, top = (np.array(photo.size) - side) * (rng.random(2) if rng else 0.5)
        crop = np.asarray(
            photo.resize((_IMAGE_SIZE, _IMAGE_SIZE), box=(left, top, left + side, top + side))
        )
        crops.append(crop[:, ::-1] if rng and rng.random() < 0.5 else crop)
    values = (np.stack(crops) / np.float32(255) - _IMAGENET[0]) / _IMAGENET[1]
    return {"pixel_values": torch.from_numpy(values).permute(0, 3, 1, 2)}
