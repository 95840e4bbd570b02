"""Loads pretrained models, and embeds texts and photos with them."""

import hashlib
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from mefa_server.data.encoding import crop_central_square
from mefa_server.encoders.settings import PINNED_REVISIONS
from mefa_server.stats.arrays import Floats, Ints

_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "model*.safetensors"]

_EARLY_LAYER_DEPTH = 2 / 3  # Fine-tuning mostly changes the layers above this fraction.

_MAX_TEXT_TOKENS = 128  # Classifiers learn most from the start of a text.
_MAX_TEXT_CHARACTERS = 16 * _MAX_TEXT_TOKENS  # Further text would be truncated anyway.
_TOKENS_PER_BATCH = 768  # The activations of this many tokens fit in the CPU cache.

# More patches would give slightly better embeddings, at quadratic cost.
_PATCHES_PER_SIDE, _DEFAULT_PATCH_SIZE = 8, 16
_PHOTOS_PER_BATCH = 12  # The activations of this many photos fit in the CPU cache.


class PretrainedModel:
    """A transformers model. Only safetensors weights are loaded, and no remote code is run."""

    def __init__(self, source: str, loader: Any) -> None:
        """Load `source`, a hub name or a directory. Only the model's files cross the network."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.directory = Path(source).expanduser()
        if self.directory.is_dir():
            self.name, self.revision = self.directory.resolve().name, _hash_weights(self.directory)
        else:
            name, _, revision = source.partition("@")
            self.directory = _download_model(name, revision or PINNED_REVISIONS.get(name))
            self.name, self.revision = name, self.directory.name
        self.model = loader.from_pretrained(
            self.directory, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        ).eval()

    def load_tokenizer(self) -> Any:
        """Load the tokenizer from the model's directory."""
        return transformers.AutoTokenizer.from_pretrained(self.directory, trust_remote_code=False)


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Emulation is slower than float32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def _download_model(name: str, revision: str | None) -> Path:
    """Return the model's directory. A cached copy is preferred, so that the revision is stable."""
    download = partial(snapshot_download, name, revision=revision, allow_patterns=_FILE_PATTERNS)
    with suppress(LocalEntryNotFoundError):
        cached = Path(download(local_files_only=True))
        if any(cached.glob("*.safetensors")):
            return cached
    return Path(download())


def _hash_weights(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


class Encoder(PretrainedModel, ABC):
    """A frozen pretrained model that converts records to embeddings."""

    def __init__(self, source: str) -> None:
        super().__init__(source, transformers.AutoModel)

    @abstractmethod
    def embed(self, records: Sequence[Any]) -> Floats:
        """Return [record, layer, value] for an early and the last layer, padded to one width."""

    def _run_model(self, **inputs: torch.Tensor | bool) -> tuple[torch.Tensor, Any]:
        """Run the model, and return an early layer's activations and the model's output."""
        model = self._device_model
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                inputs[name] = value.to(
                    model.device, model.dtype if value.is_floating_point() else None
                )
        with torch.inference_mode():
            output = model(**inputs, output_hidden_states=True)
        return output.hidden_states[
            round(_EARLY_LAYER_DEPTH * (len(output.hidden_states) - 1))
        ], output

    @cached_property
    def _device_model(self) -> Any:
        """The model on its device.

        It is moved on first use, because a process that has initialised a GPU cannot fork.
        """
        if torch.cuda.is_available():
            return self.model.cuda()
        return self.model.bfloat16() if has_bfloat16() else self.model


def stack_layer_embeddings(early: torch.Tensor, last: torch.Tensor) -> Floats:
    """Return `early` and `last` as [record, layer, value], padded with zeros to one width."""
    stacked = np.zeros((len(last), 2, max(early.shape[1], last.shape[1])), np.float32)
    for index, values in enumerate((early, last)):
        stacked[:, index, : values.shape[1]] = values.float().cpu().numpy()
    return stacked


class TextEncoder(Encoder):
    """Embeds each text as the mean of its tokens' activations."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._tokenizer = self.load_tokenizer()
        self._max_tokens = min(_MAX_TEXT_TOKENS, self._tokenizer.model_max_length)

    def embed(self, records: Sequence[str]) -> Floats:
        texts = [text[:_MAX_TEXT_CHARACTERS] for text in records]
        tokens = self._tokenizer(texts, truncation=True, max_length=self._max_tokens)["input_ids"]
        lengths = np.array([len(ids) for ids in tokens])
        order, parts = np.argsort(lengths, kind="stable"), []
        for rows in batch_by_length(order, lengths):
            batch = self._tokenizer.pad(
                {"input_ids": [tokens[row] for row in rows]}, return_tensors="pt"
            )
            early, output = self._run_model(**batch)
            weights = batch["attention_mask"][:, None].to(early)
            means = [
                (weights @ activations)[:, 0] / weights.sum(2).clamp(min=1)
                for activations in (early, output.last_hidden_state)
            ]
            parts.append(stack_layer_embeddings(*means))
        return np.concatenate(parts)[order.argsort()]


def batch_by_length(order: Ints, lengths: Ints) -> Iterator[Ints]:
    """Split `order`, which is sorted by `lengths`, into batches that need little padding."""
    totals = lengths[order].cumsum() // _TOKENS_PER_BATCH
    return iter(np.split(order, np.flatnonzero(np.diff(totals)) + 1))


class PhotoEncoder(Encoder):
    """Embeds each photo's central square, resized to `image_size` pixels per side."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        config = self.model.config
        patch_size = getattr(config, "patch_size", 0)
        self.image_size = _PATCHES_PER_SIDE * (
            patch_size if patch_size >= _PATCHES_PER_SIDE else _DEFAULT_PATCH_SIZE
        )
        self.image_size = min(self.image_size, getattr(config, "image_size", self.image_size))
        preprocessor_config = json.loads((self.directory / "preprocessor_config.json").read_text())
        self._mean, self._std = (
            np.float32(255) * np.array(preprocessor_config[name], np.float32)
            for name in ("image_mean", "image_std")
        )
        parameters = inspect.signature(self.model.forward).parameters
        self._forward_options = {
            name: True for name in ["interpolate_pos_encoding"] if name in parameters
        }

    def embed(self, records: Sequence[bytes]) -> Floats:
        parts = []
        for start in range(0, len(records), _PHOTOS_PER_BATCH):
            squares = [
                crop_central_square(photo, self.image_size)
                for photo in records[start : start + _PHOTOS_PER_BATCH]
            ]
            pixels = torch.from_numpy((np.stack(squares) - self._mean) / self._std)
            early, output = self._run_model(
                pixel_values=pixels.permute(0, 3, 1, 2), **self._forward_options
            )
            parts.append(
                stack_layer_embeddings(
                    _pool_activations(early), _pool_activations(output.last_hidden_state)
                )
            )
        return np.concatenate(parts)


def _pool_activations(activations: torch.Tensor) -> torch.Tensor:
    """Return a CNN's spatial mean, or a transformer's first token joined to its mean token."""
    if activations.ndim == 4:
        return activations.mean((2, 3))
    return torch.cat([activations[:, 0], activations.mean(1)], dim=1)
