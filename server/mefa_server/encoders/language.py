"""Fine-tunes a small language model on texts, and computes their tokens' log-probabilities.

Only the upper layers are tuned, so that all versions share the computation of the lower layers. The
vocabulary is restricted to the tokens of the texts, since the full one takes half the time.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.nn.utils.rnn import pad_sequence

from mefa_server.encoders.pretrained import PretrainedModel, batch_by_length, has_bfloat16
from mefa_server.stats.arrays import Floats, Ints

_TUNED_FRACTION = 1 / 3  # of the layers
_LEARNING_RATE = 3e-4  # higher than is usual, as there are few steps and few layers
_MAX_CONTEXT_TOKENS = 64  # tokens before a text
_MAX_TOKENS = 256


@dataclass(frozen=True)
class TokenisedText:
    """The token ids of a start token, a context and a text."""

    ids: list[int]
    pieces: list[str]  # the substring of each token of the text, without the context
    scored_count: int  # the leading pieces that have a log-probability; a long text is truncated


class ReferenceLanguageModel(PretrainedModel):
    """A causal language model that can be tuned on subsets of the loaded texts."""

    def __init__(self, source: str) -> None:
        super().__init__(source, transformers.AutoModelForCausalLM)
        self._tokenizer, layer_count = self.load_tokenizer(), self.model.config.num_hidden_layers
        module_lists = (
            module for module in self.model.modules() if isinstance(module, torch.nn.ModuleList)
        )
        self._layers = next(module for module in module_lists if len(module) == layer_count)
        self._frozen_count = layer_count - max(round(_TUNED_FRACTION * layer_count), 1)
        self._max_tokens = min(_MAX_TOKENS, self.model.config.max_position_embeddings)
        self.model.requires_grad_(False)

    def load_texts(self, contexts: Sequence[str], texts: Sequence[str]) -> list[TokenisedText]:
        """Tokenise and store `texts`, which the other methods then identify by index."""
        self._tokens = [self._tokenise(*pair) for pair in zip(contexts, texts, strict=True)]
        self._lengths = np.array([len(text.ids) for text in self._tokens])
        self._vocabulary = torch.tensor(sorted({n for text in self._tokens for n in text.ids}))
        self._head = self.model.get_output_embeddings().weight[self._vocabulary]
        return self._tokens

    def tune_layers(self, rows: Ints, seed: int) -> Floats:
        """Return the upper layers' weights after one epoch on the texts at `rows`."""
        batches = self._create_batches(rows)
        upper_layers = self._copy_upper_layers(None).requires_grad_()
        optimiser = torch.optim.AdamW(upper_layers.parameters(), _LEARNING_RATE, fused=True)
        with self._use_upper_layers(upper_layers):
            for index in np.random.default_rng(seed).permutation(len(batches)):
                self._compute_losses(batches[index]).mean().backward()  # type: ignore[no-untyped-call]
                optimiser.step()
                optimiser.zero_grad()
        return np.asarray(parameters_to_vector(upper_layers.parameters()).detach().cpu())

    def score_texts(self, rows: Ints, tuned_weights: Sequence[Floats]) -> list[Floats]:
        """Return [version, scored piece] log-probabilities for each text at `rows`.

        Version 0 is the untuned model, and the others use the entries of `tuned_weights`.
        """
        versions = [self._copy_upper_layers(weights) for weights in (None, *tuned_weights)]
        scores: dict[int, Floats] = {}
        for batch in self._create_batches(rows):
            losses = []
            with torch.inference_mode(), _cache_outputs(self._layers[: self._frozen_count]):
                for upper_layers in versions:
                    with self._use_upper_layers(upper_layers):
                        losses.append(self._compute_losses(batch))
            ends = np.cumsum([self._tokens[row].scored_count for row in batch])
            parts = np.split(torch.stack(losses).neg().cpu().numpy(), ends[:-1], axis=1)
            scores |= dict(zip(batch.tolist(), parts, strict=True))
        return [scores[row] for row in rows.tolist()]

    def _tokenise(self, context: str, text: str) -> TokenisedText:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        start = [self._tokenizer.bos_token_id or self._tokenizer.eos_token_id or 0]
        max_context_tokens = min(_MAX_CONTEXT_TOKENS, self._max_tokens // 2)
        context_ids = self._tokenizer(context, **options)["input_ids"][-max_context_tokens:]
        encoded = self._tokenizer(text, return_offsets_mapping=True, **options)
        ends = [0, *(end for _, end in encoded["offset_mapping"][:-1]), len(text)]
        ids = (start + context_ids + encoded["input_ids"])[: self._max_tokens]
        return TokenisedText(
            ids, [text[a:b] for a, b in pairwise(ends)], len(ids) - len(context_ids) - 1
        )

    def _create_batches(self, rows: Ints) -> list[Ints]:
        order = rows[np.argsort(self._lengths[rows], kind="stable")]
        return list(batch_by_length(order, self._lengths))

    def _copy_upper_layers(self, weights: Floats | None) -> torch.nn.ModuleList:
        """Return a copy of the upper layers, with `weights` if they are given.

        The GPU is first used here, because a process that has initialised one cannot fork.
        """
        if torch.cuda.is_available():
            self.model, self._head = self.model.cuda(), self._head.cuda()
        upper_layers = copy.deepcopy(self._layers[self._frozen_count :])
        if weights is not None:
            vector_to_parameters(
                torch.tensor(weights).to(self._head.device), upper_layers.parameters()
            )
        return upper_layers

    @contextmanager
    def _use_upper_layers(self, upper_layers: torch.nn.ModuleList) -> Iterator[None]:
        original = self._layers[self._frozen_count :]
        self._set_upper_layers(upper_layers)
        yield
        self._set_upper_layers(original)

    def _set_upper_layers(self, upper_layers: torch.nn.ModuleList) -> None:
        for index, layer in enumerate(upper_layers, self._frozen_count):
            self._layers[index] = layer

    def _compute_losses(self, batch: Ints) -> torch.Tensor:
        """Return the losses of the scored tokens of each text in `batch`, concatenated.

        Padding comes last, so no scored token attends to it.
        """
        tokens, device = [self._tokens[row] for row in batch], self._head.device
        ids = pad_sequence([torch.tensor(text.ids) for text in tokens], batch_first=True)
        is_scored = torch.zeros(ids.shape, dtype=torch.bool)
        for row, text in zip(is_scored, tokens, strict=True):
            row[len(text.ids) - text.scored_count : len(text.ids)] = True
        targets = torch.searchsorted(self._vocabulary, ids[is_scored]).to(device)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16()):
            output = self.model.base_model(ids[:, :-1].to(device), use_cache=False)
        logits = output.last_hidden_state[is_scored[:, 1:]].float() @ self._head.T
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


@contextmanager
def _cache_outputs(layers: torch.nn.ModuleList) -> Iterator[None]:
    """Make each of `layers` run once and then return its cached output, within the context."""
    for layer in layers:
        layer.forward = _cache_first_call(layer.forward)
    yield
    for layer in layers:
        del layer.forward


def _cache_first_call(forward: Callable[..., Any]) -> Callable[..., Any]:
    outputs: list[Any] = []

    def call_cached(*arguments: Any, **keywords: Any) -> Any:
        outputs[:] = outputs or [forward(*arguments, **keywords)]
        return outputs[0]

    return call_cached
