"""Times fingerprints of text and photos, and embedding beside plain transformers."""

import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.cache import cached, open_temporary_client
from benchmarks.pretrained import DATA, SEED, to_upload
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo_splits import load_split
from mefa_server.encoders.pretrained import PhotoEncoder, TextEncoder
from mefa_server.encoders.settings import DEFAULT_ENCODERS

_RECORDS = 5_000  # or all, if there are fewer
_EMBEDDED = {"ag_news": 250, "banking77": 500, "flowers": 64}
_BATCH = 32


@cached
def time_fingerprint(data: str) -> float:
    with open_temporary_client() as owner, tempfile.TemporaryDirectory() as directory:
        owner_data = to_upload(load_split(data, SEED).take(slice(_RECORDS)), Path(directory))
        dataset, start = owner.seal(owner_data, label="label"), time.perf_counter()
        assert owner.fingerprint(dataset).encoders
        return time.perf_counter() - start


def _create_plain_embedder(kind: str, **sizes: Any) -> Callable[[list[Any]], None]:
    """As a model's card shows: float32, in the records' order, with its own preprocessing."""
    model = transformers.AutoModel.from_pretrained(DEFAULT_ENCODERS[kind]).eval()
    prepare = transformers.AutoProcessor.from_pretrained(DEFAULT_ENCODERS[kind], **sizes)

    def embed(records: list[Any]) -> None:
        for start in range(0, len(records), _BATCH):
            batch, options = records[start : start + _BATCH], {"padding": True, "truncation": True}
            if kind == "photo":
                batch, options = [Image.open(io.BytesIO(each)) for each in batch], {}
            with torch.inference_mode():
                model(**prepare(batch, return_tensors="pt", **options))

    return embed


@cached
def measure_rates(data: str) -> list[float]:
    """Records a second on one thread: ours, plain and, for photos, plain at our size."""
    torch.set_num_threads(1)
    records = list(load_split(data, SEED).x[: _EMBEDDED[data]])
    embedders: list[Callable[[list[Any]], Any]]
    if data == "flowers":
        encoder = PhotoEncoder(DEFAULT_ENCODERS["photo"])
        sizes = {
            "size": {"shortest_edge": encoder.image_size},
            "crop_size": dict.fromkeys(("height", "width"), encoder.image_size),
        }
        embedders = [
            encoder.embed,
            _create_plain_embedder("photo"),
            _create_plain_embedder("photo", **sizes),
        ]
    else:
        embedders = [TextEncoder(DEFAULT_ENCODERS["text"]).embed, _create_plain_embedder("text")]
    results = []
    for embed in embedders:
        embed(records[:4])
        start = time.process_time()
        embed(records)
        results.append(len(records) / (time.process_time() - start))
    return results


def _build_row(data: str) -> list[str]:
    mefa_rate, *others = measure_rates(data)
    return [
        f"{DATA[data]}, {len(load_split(data, SEED).y[:_RECORDS]):,}",
        f"{time_fingerprint(data):.0f}",
        f"{mefa_rate:.0f}",
        "; at our size ".join(f"{each:.0f} ({mefa_rate / each:.1f}×)" for each in others),
    ]


def main() -> None:
    header = ["Records", "Seconds to fingerprint", "Embedded a second", "By plain transformers"]
    publish_results("pretrained-speed", format_table(header, map(_build_row, DATA)))


if __name__ == "__main__":
    main()
