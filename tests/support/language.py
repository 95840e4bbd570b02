"""A synthetic language, n-gram models of it, and tiny transformers trained on it."""

import copy
import re
from collections import Counter, defaultdict

import numpy as np
import tokenizers
import torch
import transformers

_rng = np.random.default_rng(0)
WORDS = sorted({"".join(each) for each in _rng.choice(list("abdefgiklmnoprstu"), (120, 4))})
WORD_INDICES = {word: index for index, word in enumerate(WORDS)}
# [word, next word]. One word in six has an almost deterministic successor.
TRANSITIONS = _rng.dirichlet(np.full(len(WORDS), 0.15), len(WORDS))
TRANSITIONS[::6] = np.eye(len(WORDS))[1::6]
TRANSITIONS = 0.98 * TRANSITIONS + 0.02 / len(WORDS)


def make_sentences(count, seed, length=20):
    rng, totals = np.random.default_rng(seed), TRANSITIONS.cumsum(axis=1)
    columns = [rng.integers(len(WORDS), size=count)]
    for _ in range(length - 1):
        columns.append((totals[columns[-1]] > rng.random((count, 1))).argmax(axis=1))
    return [" ".join(WORDS[index] for index in row) for row in np.transpose(columns)]


class BigramModel:
    """Knows the language's transitions, and memorises the 4-grams of its training texts."""

    def __init__(self, texts=(), memory=0.3):
        self.memory, self.ngram_counts, self.queries = memory, defaultdict(Counter), []
        for words in map(str.split, texts):
            for index in range(3, len(words)):
                self.ngram_counts[tuple(words[index - 3 : index])][words[index]] += 1

    def get_probabilities(self, words):
        probabilities = TRANSITIONS[WORD_INDICES.get(words[-1], 2) if words else 2].copy()
        if counts := self.ngram_counts.get(tuple(words[-3:])):
            probabilities *= 1 - self.memory
            for word, count in counts.items():
                probabilities[WORD_INDICES.get(word, 0)] += self.memory * count / counts.total()
        return probabilities

    def score(self, texts):
        """Return tokens and log probabilities. A word is two tokens, unlike in any reference."""
        self.queries += texts
        return [self._score_text(text) for text in texts]

    def _score_text(self, text):
        words, tokens, values = text.split(), [], []
        for index, spaced in enumerate(re.findall(r"\s*\S+", text)):
            value = np.log(self.get_probabilities(words[:index])[WORD_INDICES.get(words[index], 0)])
            tokens += [spaced[:-2], spaced[-2:]]
            values += [0.75 * value, 0.25 * value]
        return tokens, [None, *values[1:]]

    def generate(self, prefixes):
        self.queries += prefixes
        continuations = []
        for words in map(str.split, prefixes):
            for _ in range(3):
                words.append(WORDS[self.get_probabilities(words).argmax()])
            continuations.append(" " + " ".join(words[-3:]))
        return continuations

    def candidates(self, prefix):
        probabilities = self.get_probabilities(prefix.split())
        return {
            f" {WORDS[n]}": float(np.log(probabilities[n])) for n in np.argsort(-probabilities)[:5]
        }


def build_tokenizer():
    """Return a byte-level tokenizer, which encodes any text and splits some characters."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        make_sentences(300, 1), 800, special_tokens=["<s>"], show_progress=False
    )
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, **special_tokens
    )


def build_untrained_model():
    """Return a GPT-2 and its tokenizer."""
    tokenizer = build_tokenizer()
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=256, n_embd=48, n_layer=2, n_head=2,
        bos_token_id=0, eos_token_id=0, **dropouts,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config), tokenizer


def build_pretrained_model():
    return fine_tune(
        build_untrained_model(), [f"<s>{each}" for each in make_sentences(8_000, 2)], rate=6e-3
    )


def fine_tune(base, texts, *, epochs=1, rate=5e-3):
    model, tokenizer = copy.deepcopy(base[0]), base[1]
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    texts = list(texts) * epochs
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(batch["input_ids"], labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval(), tokenizer
