"""Seeded conversations in the chat message format."""

from tests.support.language import make_sentences


def make_conversations(count, seed):
    pairs = zip(make_sentences(count, seed, 6), make_sentences(count, seed + 1), strict=True)
    return [
        [{"role": "user", "content": f'{p} "é"'}, {"role": "assistant", "content": r, "weight": 1}]
        for p, r in pairs
    ]
