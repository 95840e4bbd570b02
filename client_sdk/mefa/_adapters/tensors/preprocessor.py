"""Read the configuration, tokenizer and image processor files of a transformers model.

This module imports optional libraries only on demand, since `mefa --help` loads it.
"""

import hashlib
import importlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from mefa.errors import InvalidInputError

LOCAL_LOADING_OPTIONS = {"local_files_only": True, "trust_remote_code": False}

# A tokenizer that was saved without a limit reports 10**30.
_UNLIMITED_LENGTH_THRESHOLD = 1_000_000
_RESERVED_POSITIONS = 2  # RoBERTa-style models start position ids after the padding token's id.

TOKENIZER_FILE, IMAGE_PROCESSOR_FILE = "tokenizer.json", "preprocessor_config.json"
_TOKENIZER_CONFIG_FILE, _MODEL_CONFIG_FILE = "tokenizer_config.json", "config.json"


def import_optional_module(name: str, dependent_name: Path | str) -> Any:
    """Import the optional module `name` on demand, so that importing the SDK stays fast.

    Raises:
        InvalidInputError: The module is not installed. The message names `dependent_name`.
    """
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InvalidInputError(
            f"{dependent_name} needs {name}: `pip install 'mefa[pretrained]'`."
        ) from None


def read_json_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InvalidInputError(f"Cannot read {path} as a JSON object: {error}") from None


def hash_files(paths: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 digest of each of `paths` that is a file, keyed by file name."""
    digests_by_name = {}
    for path in sorted(filter(Path.is_file, paths)):
        with path.open("rb") as file:
            digests_by_name[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests_by_name


def require_all_weights(source: object, loading_report: Any) -> None:
    """Raise InvalidInputError if `loading_report` lists weights that `source` lacks."""
    if missing := sorted(loading_report["missing_keys"]):
        raise InvalidInputError(
            f"{source} lacks the weights {missing!r:.200}, which would be initialized randomly. "
            "Pass the whole fine-tuned model, with its head."
        )


def get_max_token_count(tokenizer_limit: int | None, positions: int | None) -> int | None:
    """Return a model's maximum input length in tokens, or None if it is unlimited.

    Args:
        tokenizer_limit: The tokenizer's `model_max_length`.
        positions: The model's `max_position_embeddings`.
    """
    limit = (
        int(tokenizer_limit)
        if tokenizer_limit and tokenizer_limit < _UNLIMITED_LENGTH_THRESHOLD
        else None
    )
    if positions is None or positions < 1 or (limit and limit <= positions):
        return limit
    return positions - _RESERVED_POSITIONS


class Preprocessor:
    """The tokenizer and the image processor in a directory, each loaded on first use."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        names = (TOKENIZER_FILE, IMAGE_PROCESSOR_FILE, _TOKENIZER_CONFIG_FILE, _MODEL_CONFIG_FILE)
        self._digests = hash_files(directory / name for name in names)
        self._tokenizers: dict[tuple[int | None, bool], Any] = {}

    @classmethod
    def from_directory(cls, directory: Path) -> Preprocessor:
        """Return the preprocessor in `directory`, or raise InvalidInputError if it has none."""
        if not (
            (preprocessor := cls(directory)).has_file(TOKENIZER_FILE)
            or preprocessor.has_file(IMAGE_PROCESSOR_FILE)
        ):
            raise InvalidInputError(
                f"`preprocessor` must be a directory with a {TOKENIZER_FILE} or a "
                f"{IMAGE_PROCESSOR_FILE}, but {directory} has neither."
            )
        return preprocessor

    @classmethod
    def from_model_path(cls, model_path: Path) -> Preprocessor:
        """Return the preprocessor in the directory of `model_path`, which may have no files.

        Hub repositories keep the model in onnx/ and these files in its parent directory.
        """
        preprocessor = cls(directory := model_path.absolute().parent)
        return (
            cls(directory.parent)
            if directory.name == "onnx" and not preprocessor._digests
            else preprocessor
        )

    def __repr__(self) -> str:
        return f"Preprocessor({self._digests})"  # This is part of the suspect's identity.

    def has_file(self, name: str) -> bool:
        """Return whether the directory has the preprocessing file `name`."""
        return name in self._digests

    @cached_property
    def labels(self) -> list[str]:
        """The model's labels in output order, or an empty list if they are unknown."""
        if not self.has_file(TOKENIZER_FILE) and not self.has_file(IMAGE_PROCESSOR_FILE):
            return []
        labels_by_index = self._model_config.get("id2label") or {}
        return [str(labels_by_index.get(str(index))) for index in range(len(labels_by_index))]

    @cached_property
    def image_processor(self) -> Any:
        """The transformers image processor that the directory configures."""
        loader = import_optional_module(
            "transformers", self._directory / IMAGE_PROCESSOR_FILE
        ).AutoImageProcessor
        try:
            return loader.from_pretrained(self._directory, **LOCAL_LOADING_OPTIONS)
        except Exception as error:  # transformers' errors share no base class.
            raise InvalidInputError(
                f"Cannot load {self._directory / IMAGE_PROCESSOR_FILE}: {error}"
            ) from error

    def get_tokenizer(self, length: int | None, is_masked: bool) -> Any:
        """Return a tokenizer that truncates long texts.

        Args:
            length: The fixed length to truncate and pad to, if the model has one.
            is_masked: Whether the model takes an attention mask. If so, and `length` is None, a
                tokenizer that can pad on the right pads to the longest text in the batch.
        """
        if (length, is_masked) not in self._tokenizers:
            self._tokenizers[length, is_masked] = self._load_tokenizer(length, is_masked)
        return self._tokenizers[length, is_masked]

    @cached_property
    def _model_config(self) -> dict[str, Any]:
        return read_json_config(self._directory / _MODEL_CONFIG_FILE)

    def _load_tokenizer(self, length: int | None, is_masked: bool) -> Any:
        path = self._directory / TOKENIZER_FILE
        loader = import_optional_module("tokenizers", path).Tokenizer
        try:
            tokenizer = loader.from_file(str(path))
        except Exception as error:  # tokenizers raises no narrower type.
            raise InvalidInputError(f"{path} is not a tokenizer: {error}") from None
        settings = read_json_config(self._directory / _TOKENIZER_CONFIG_FILE)
        limit = get_max_token_count(
            settings.get("model_max_length"), self._model_config.get("max_position_embeddings")
        )
        truncation = tokenizer.truncation or {"max_length": limit}
        if max_length := length or truncation["max_length"]:
            tokenizer.enable_truncation(**{**truncation, "max_length": max_length})
        padding = tokenizer.padding or {
            "pad_id": self._model_config.get("pad_token_id"),
            "direction": settings.get("padding_side", "right"),
        }
        if padding["pad_id"] is None:
            padding["pad_id"] = tokenizer.token_to_id(str(settings.get("pad_token", "[PAD]")))
        if padding["pad_id"] is None and length:
            raise InvalidInputError(
                f"The model takes exactly {length} tokens, but no file in {self._directory} "
                f"specifies the padding token. Add its {_MODEL_CONFIG_FILE} or "
                f"{_TOKENIZER_CONFIG_FILE}."
            )
        # Left padding shifts the positions, so an answer would depend on its batch.
        if length or (
            is_masked and padding["pad_id"] is not None and padding["direction"] == "right"
        ):
            tokenizer.enable_padding(**{**padding, "length": length})
        return tokenizer
