"""Listing the excerpts of a record that a language audit can query."""

import json

import pyarrow as pa

from mefa_server.tasks.language import list_candidate_excerpts
from tests.support.conversations import make_conversations


def test_a_prompt_may_be_a_conversation():
    turns = make_conversations(1, 34)[0]
    columns = [pa.chunked_array([[json.dumps([turn])]]) for turn in turns]
    [[excerpt]] = list_candidate_excerpts(columns)
    assert (excerpt.turns, excerpt.text) == (turns[:1], turns[1]["content"])
