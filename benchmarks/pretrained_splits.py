"""The splits of text and photos, and what each suspect answers on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import fine_tuned
from benchmarks.cache import cached
from benchmarks.public_data import Records
from benchmarks.zoo_splits import load_split

# The records of the owner whom the suspects robbed. A second owner has as many more, or the rest.
OWNED = {"ag_news": 3_000, "banking77": 6_500, "flowers": 2_446}
Thief = Callable[[Records, Any, int], Any]
_TEXT: dict[str, Thief] = {
    "TF-IDF and LR": fine_tuned.predict_with_tfidf,
    "A linear head on E5-small": fine_tuned.predict_with_text_head,
    "DistilBERT, 3 epochs": partial(fine_tuned.predict_with_distilbert, epochs=3),
}
SUSPECTS: dict[str, dict[str, Thief]] = {
    "ag_news": _TEXT
    | {"DistilBERT, 1 epoch": partial(fine_tuned.predict_with_distilbert, epochs=1)},
    "banking77": _TEXT,
    "flowers": {
        "A linear head on ResNet-50": fine_tuned.predict_with_photo_head,
        "ResNet-18, 3 epochs, crops and flips": fine_tuned.predict_with_resnet,
    },
}


def get_owner_slice(data: str, seed: int, *, robbed: bool) -> slice:
    """Where an owner's records lie in the split. To the second, each suspect is innocent."""
    size = OWNED[data]
    return slice(0, size) if robbed else slice(size, min(2 * size, len(load_split(data, seed))))


def count_members(records: int) -> int:
    """Return how many of `records` are members. A tenth are controls, as in default sealing."""
    return records - records // 10


@cached
def compute_answers(data: str, seed: int, name: str) -> Any:
    """A suspect's probabilities for the records of both owners."""
    records = load_split(data, seed)
    trained_on = records.take(slice(count_members(OWNED[data])))
    return SUSPECTS[data][name](trained_on, records.x[: 2 * OWNED[data]], seed)
