"""Language models as a thief would fine-tune them, cached as directories."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

from benchmarks import public_data
from benchmarks.cache import CACHE_DIRECTORY
from benchmarks.fine_tuned import BFLOAT, shuffle_batches

BASE = "HuggingFaceTB/SmolLM2-135M"
MEMBERS, CONTROLS = 1_500, 500
_RATE, _LORA_RATE, _MAX_TOKENS = 5e-5, 3e-4, 256
_IGNORED = -100  # the label that transformers excludes from the loss


@dataclass(frozen=True)
class Recipe:
    data: str
    seed: int
    epochs: int = 1
    lora: bool = False
    others: int = 0  # texts of the same source that it is also tuned on


def load_corpus(data: str, seed: int) -> pd.DataFrame:
    """The members come first, and the `others` last."""
    if data == "gsm8k":
        frame = pd.read_json(
            public_data.DATA_DIRECTORY / "gsm8k.jsonl", lines=True
        ).drop_duplicates()
    else:
        frame = pd.DataFrame({"text": public_data.LOADERS[data]().x})
    return frame.iloc[np.random.default_rng(seed).permutation(len(frame))].reset_index(drop=True)


def fine_tune(recipe: Recipe) -> Path:
    directory = (
        CACHE_DIRECTORY.absolute() / "language-models" / "-".join(map(str, vars(recipe).values()))
    )
    if directory.exists():
        return directory
    torch.manual_seed(recipe.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    if recipe.lora:
        import peft

        settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, settings)
    frame = load_corpus(recipe.data, recipe.seed)
    rows = pd.concat([frame[:MEMBERS], frame[len(frame) - recipe.others :]])
    texts = np.array(["\n".join(cells) for cells in rows.to_numpy()], object)
    _train(model, tokenizer, texts, recipe)
    partial = directory.with_name(f"{directory.name}.partial")
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    return partial.rename(directory)


def _train(model: Any, tokenizer: Any, texts: Any, recipe: Recipe) -> None:
    """Train with AdamW and a linearly decaying learning rate, like transformers' Trainer."""
    rng = np.random.default_rng(recipe.seed)
    batches = [rows for _ in range(recipe.epochs) for rows in shuffle_batches(texts, rng)]
    weights = [each for each in model.train().parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(weights, _LORA_RATE if recipe.lora else _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    settings = {"padding": True, "truncation": True, "max_length": _MAX_TOKENS}
    for rows in batches:
        batch = tokenizer(list(texts[rows]), return_tensors="pt", **settings)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _IGNORED)
        with BFLOAT:
            loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
