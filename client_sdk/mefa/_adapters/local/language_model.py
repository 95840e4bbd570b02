"""Load and query a causal language model in this process."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from mefa._adapters.interface import SuspectSource
from mefa._adapters.language_messages import (
    CANDIDATE_COUNT,
    MAX_NEW_TOKENS,
    ChatTemplate,
    Continuation,
    Turns,
    check_prompt_format,
    format_prompt,
    parse_continuation,
    parse_language_queries,
)
from mefa._adapters.local.loading_options import LoadingOptions
from mefa._adapters.local.transformers_model import use_eval_mode
from mefa._adapters.options import ModelDtype
from mefa._adapters.tensors.preprocessor import (
    hash_files,
    import_optional_module,
    read_json_config,
    require_all_weights,
)
from mefa._adapters.user_functions import call_user_function
from mefa._common.cancellation import raise_if_cancelled
from mefa._io.decoding import Records
from mefa.errors import InvalidInputError, MefaError

_NO_REMOTE_CODE = {"trust_remote_code": False}

_MAX_BATCH_TOKENS = 1_024  # Each token has a logit for every entry of the vocabulary.


def load_model(source: str, options: LoadingOptions) -> Any:
    """Load a full model or a LoRA adapter from `source`, a directory or a hub name.

    Only safetensors weights are loaded, and no custom code runs. By default, the model is moved to
    the GPU if there is one.
    """
    transformers, torch = (
        import_optional_module(name, source) for name in ("transformers", "torch")
    )
    if (Path(source) / "adapter_config.json").exists():
        import_optional_module("peft", source)
    options = replace(
        options, device=options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    )
    try:
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            use_safetensors=True,
            output_loading_info=True,
            revision=options.revision or "main",
            dtype=options.dtype or ("float32" if options.device == "cpu" else "auto"),
            **_NO_REMOTE_CODE,
        )
    except Exception as error:  # transformers' errors share no base class.
        raise InvalidInputError(
            f"{source!r} cannot be loaded as a causal language model from safetensors without "
            f"custom code: {error!s:.300} If you trust it, load it yourself and pass that."
        ) from error
    require_all_weights(source, loading_info)
    return options.move_model(model)


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    """Load the tokenizer of `source`. An adapter saved without one uses its base model's."""
    transformers, directory = import_optional_module("transformers", source), Path(source)
    if directory.is_dir() and not any(directory.glob("tokenizer*")):
        source = read_json_config(directory / "adapter_config.json").get(
            "base_model_name_or_path", ""
        )
    try:
        if not source:
            raise InvalidInputError(
                f"The model {directory.name!r} has no tokenizer. Give `tokenizer`."
            )
        return transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, **_NO_REMOTE_CODE
        )
    except MefaError:
        raise
    except Exception as error:
        raise InvalidInputError(
            f"The tokenizer of {source!r} cannot be loaded: {error!s:.300} Give `tokenizer`."
        ) from error


class CausalModelRunner:
    """Scores and continues texts with a causal transformers model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self._tokenizer = model, tokenizer
        self._torch = import_optional_module("torch", "A language model")
        self._context_length = getattr(model.config, "max_position_embeddings", None) or sys.maxsize

    @property
    def has_chat_template(self) -> bool:
        """Whether the tokenizer has a chat template."""
        return bool(self._tokenizer.chat_template)

    def apply_chat_template(self, turns: Turns) -> str:
        """Render `turns` with the tokenizer's chat template, up to the start of the reply."""
        apply = self._tokenizer.apply_chat_template
        return str(apply(turns, tokenize=False, add_generation_prompt=True))

    def score_texts(self, texts: Sequence[str]) -> list[tuple[list[str], list[float]]]:
        """Return each text's tokens and their log-probabilities, of which the first is NaN."""
        encoded, results = [self._tokenize(text, reserved_tokens=0) for text in texts], {}
        for rows in _batch_by_length([len(ids) for ids, _ in encoded]):
            raise_if_cancelled()
            width = max(len(encoded[row][0]) for row in rows)
            # Padding is on the right, so no token of a text attends to it.
            ids = self._to_tensor([(encoded[row][0] + [0] * width)[:width] for row in rows])
            with use_eval_mode(self.model), self._torch.no_grad():
                logits = self.model(input_ids=ids, use_cache=False).logits[:, :-1]
                values = logits.float().log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
            for row, row_values in zip(rows, values.tolist(), strict=True):
                substrings = encoded[row][1]
                results[row] = substrings, [math.nan, *row_values[: len(substrings) - 1]]
        return [results[row] for row in range(len(texts))]

    def generate_continuations(self, prefixes: Sequence[str]) -> list[Continuation]:
        """Return each prefix's greedy continuation, with the top candidates for its first token."""
        encoded = [self._tokenize(item, reserved_tokens=MAX_NEW_TOKENS)[0] for item in prefixes]
        results = {}
        for rows in _batch_by_length([len(ids) + MAX_NEW_TOKENS for ids in encoded]):
            raise_if_cancelled()
            batch_ids = [encoded[row] for row in rows]
            width = max(map(len, batch_ids))
            with use_eval_mode(self.model), self._torch.no_grad():
                output = self.model.generate(
                    input_ids=self._to_tensor([([0] * width + ids)[-width:] for ids in batch_ids]),
                    attention_mask=self._to_tensor(
                        [([0] * width + [1] * len(e))[-width:] for e in batch_ids]
                    ),
                    max_new_tokens=MAX_NEW_TOKENS,
                    do_sample=False,
                    repetition_penalty=1.0,
                    pad_token_id=self._tokenizer.eos_token_id or 0,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
            top_candidates = output.logits[0].float().log_softmax(1).topk(CANDIDATE_COUNT)
            for row, new_ids, values, ids in zip(
                rows, output.sequences[:, width:], *top_candidates, strict=True
            ):
                tokens = [self._tokenizer.decode([item]) for item in ids.tolist()]
                text = self._tokenizer.decode(new_ids, skip_special_tokens=True)
                results[row] = Continuation(text, dict(zip(tokens, values.tolist(), strict=True)))
        return [results[row] for row in range(len(prefixes))]

    def _tokenize(self, text: str, reserved_tokens: int) -> tuple[list[int], list[str]]:
        """Return the token ids of `text`, and the substring that each token covers.

        A long text is truncated on the left, leaving `reserved_tokens` positions of the context
        free.
        """
        has_bos_token = bool(bos_token := self._tokenizer.bos_token) and text.startswith(bos_token)
        encoded = self._tokenizer(
            text, add_special_tokens=not has_bos_token, return_offsets_mapping=True
        )
        ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        while len(ends) > 1 and not ends[-1]:  # Drop an end token that the tokenizer added.
            ids, ends = ids[:-1], ends[:-1]
        substrings = [text[a:b] for a, b in pairwise([0, *ends[:-1], len(text)])]
        kept_count = min(len(ids), self._context_length - reserved_tokens)
        return ids[-kept_count:], substrings[-kept_count:]

    def _to_tensor(self, rows: list[list[int]]) -> Any:
        return self._torch.tensor(rows, device=self.model.device)


def _batch_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, grouping similar lengths to minimize padding."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[row] > _MAX_BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(row)
    yield from filter(None, [batch])


class LanguageModel:
    """A suspect for a fingerprint with task="language". A directory or a function is one too.

    Example:
        suspect = mefa.LanguageModel("their-model", prompt_format="Q: {prompt}\\nA: {response}")
        client.audit(fingerprint, suspect)
    """

    def __init__(
        self,
        model: SuspectSource,
        *,
        tokenizer: Any = None,
        prompt_format: str | None = None,
        generate: bool = False,
        revision: str | None = None,
        device: str | None = None,
        dtype: ModelDtype | None = None,
    ) -> None:
        """Wrap a loaded model, or load one from safetensors without running its custom code.

        Args:
            model: The hub name or directory of a causal model or a LoRA adapter; such a model,
                loaded; a "text-generation" pipeline; or a function that takes a list of texts
                and returns for each its tokens and their log-probabilities.
            tokenizer: A tokenizer, its hub name or its directory. By default the model's own.
            prompt_format: The format of its training texts, with "{prompt}" and with "{text}"
                or "{response}". By default its chat template if there is a prompt and it has
                one, and else a line for each turn.
            generate: Send prefixes, and read only what it generates after them. A function then
                returns a text for each.
            revision: The branch, tag or commit of a model on the hub. By default "main".
            device: The PyTorch device, such as "cpu" or "cuda:1". By default a GPU if there is one.
            dtype: The precision. By default "float32" on the CPU, and else that of the weights.

        Raises:
            InvalidInputError: It cannot be loaded, or `prompt_format` has no text placeholder.
        """
        check_prompt_format(prompt_format)
        self._prompt_format, self._is_generative = prompt_format, generate
        self._template: ChatTemplate | None = None
        # Only a directory that is used with its own tokenizer has an identity.
        self._identity: str | None = None
        self._model: Any = model
        source, options = "", LoadingOptions(revision, device, dtype)
        if not isinstance(model, str | os.PathLike):
            options.reject_for_loaded_model()
        if isinstance(model, str | os.PathLike):
            source = os.path.expanduser(model)
            if revision is not None and os.path.isdir(source):
                raise InvalidInputError("A directory takes no `revision`, which is for a hub name.")
            if tokenizer is None and os.path.isdir(source):
                self._identity = repr(
                    [
                        hash_files(Path(source).iterdir()),
                        prompt_format,
                        generate,
                        *options.get_specified().items(),
                    ]
                )
            self._model = load_model(source, options)
        elif hasattr(model, "task") and hasattr(model, "model"):  # This is a pipeline.
            pipeline: Any = model
            self._model, tokenizer = pipeline.model, tokenizer or pipeline.tokenizer
        if hasattr(self._model, "config") and hasattr(self._model, "forward"):
            self._predict_texts = self._create_predictor(
                source or self._model.config.name_or_path, tokenizer, revision
            )
        elif callable(self._model):
            self._predict_texts = self._model
            self.suspect_name = getattr(self._model, "__name__", type(self._model).__name__)
        else:
            raise InvalidInputError(
                "A language model must be a hub name, a directory, a transformers model or a "
                f"function, got {type(self._model).__name__}."
            )

    def _create_predictor(
        self, source: str, tokenizer: Any, revision: str | None
    ) -> Callable[[list[str]], Any]:
        """Return the function that scores or continues texts with the loaded transformers model.

        This also sets the chat template and `suspect_name`.
        """
        if not (hasattr(self._model, "generate") and not self._model.config.is_encoder_decoder):
            raise InvalidInputError(
                f"{type(self._model).__name__} is not a causal language model. Load it with "
                "AutoModelForCausalLM, or pass a function that scores texts."
            )
        if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(
                os.path.expanduser(tokenizer or source), None if tokenizer else revision
            )
        runner, is_directory = CausalModelRunner(self._model, tokenizer), os.path.isdir(source)
        self._template = runner.apply_chat_template if runner.has_chat_template else None
        name = Path(source).absolute().name if is_directory else source
        self.suspect_name = name or type(self._model).__name__
        return runner.generate_continuations if self._is_generative else runner.score_texts

    def __repr__(self) -> str:
        return f"LanguageModel({self.suspect_name!r})"

    def __call__(self, queries: Records) -> Any:
        """Run the model on a batch of queries.

        Args:
            queries: A DataFrame with the columns "messages", "text" and "prefix".

        Returns:
            For each query, the tokens and their log-probabilities, or the generated text.
        """
        texts = [
            format_prompt(
                turns, prefix if self._is_generative else text, self._prompt_format, self._template
            )
            for turns, text, prefix in parse_language_queries(queries)
        ]
        answers = call_user_function(self._predict_texts, texts)
        return list(map(parse_continuation, answers)) if self._is_generative else answers
