"""Format a language model's prompts, and convert its answers to `Predictions` messages."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mefa._io.decoding import Records
from mefa.errors import InvalidInputError
from mefa.v1 import predictions_pb2 as pb

Turns = list[dict[str, str]]
ChatTemplate = Callable[[Turns], str]  # It renders the turns up to the start of the reply.

MAX_NEW_TOKENS = 8  # This many tokens are requested from a suspect that generates.
# This many candidates are requested for the first token. It is the maximum of OpenAI's completions
# API.
CANDIDATE_COUNT = 5
_PROMPT_FIELD, _TEXT_FIELD, _RESPONSE_FIELD = "{prompt}", "{text}", "{response}"

_ANSWER_FORMAT_HINT = (
    "For each text, return its tokens and their log-probabilities, as two lists or as "
    '{"tokens": ..., "logprobs": ...}; or None, if it will not be answered.'
)
_LOG_PROBABILITY_KEYS = ("logprobs", "token_logprobs", "log_probabilities")


class LanguageQuery(NamedTuple):
    """A passage to score or continue, with the chat turns that precede it."""

    turns: Turns  # These precede `text`.
    text: str
    prefix: str  # This is a prefix of `text`.


def parse_language_queries(records: Records) -> list[LanguageQuery]:
    """Return the queries in the "messages", "text" and "prefix" columns of `records`."""
    rows = zip(records["messages"], records["text"], records["prefix"], strict=True)
    return [LanguageQuery(json.loads(turns), text, prefix) for turns, text, prefix in rows]


def check_prompt_format(prompt_format: str | None) -> None:
    """Raise InvalidInputError unless `prompt_format` is None or has {text} or {response}."""
    if prompt_format is not None and not (
        isinstance(prompt_format, str)
        and (_TEXT_FIELD in prompt_format or _RESPONSE_FIELD in prompt_format)
    ):
        raise InvalidInputError(
            "`prompt_format` must be the format of the suspect's training texts, with "
            f"{_TEXT_FIELD} or {_RESPONSE_FIELD} in it, as in 'Question: {_PROMPT_FIELD}\\nAnswer: "
            f"{_RESPONSE_FIELD}', got {prompt_format!r:.80}."
        )


def format_prompt(
    turns: Turns, text: str, prompt_format: str | None, template: ChatTemplate | None = None
) -> str:
    """Return the model's input string, which always ends with `text`.

    Args:
        turns: The chat turns that precede `text`.
        text: The passage, or its prefix.
        prompt_format: The user's format string. Anything after its text placeholder is dropped.
        template: The model's chat template, used if there are turns and no `prompt_format`. With
            neither, each turn takes one line.
    """
    if prompt_format is None and turns and template:
        return template(turns) + text
    prompt = "\n".join(turn["content"] for turn in turns)
    if prompt_format is None:
        return f"{prompt}\n{text}" if turns else text
    start = prompt_format.replace(_RESPONSE_FIELD, _TEXT_FIELD).partition(_TEXT_FIELD)[0]
    return start.replace(_PROMPT_FIELD, prompt) + text


class Continuation(NamedTuple):
    """The text that a suspect generated after a prefix."""

    text: str
    # This maps each candidate for the first token to its log-probability.
    candidates: Mapping[str, float]


class LanguageReader:
    """Converts a language model's answers to `Predictions` messages."""

    settings = ("language",)

    def read(self, ids: Sequence[int], answers: Any) -> list[pb.Predictions]:
        """Return one message each for the refused, scored and continued queries, if there are any.

        Args:
            ids: The query ids.
            answers: For each id, tokens with their log-probabilities, a `Continuation`, or None.

        Raises:
            InvalidInputError: `answers` has an unknown format or the wrong length.
        """
        refused = pb.Predictions(no_answer=pb.NoAnswer())
        scored, generated = pb.Predictions(), pb.Predictions()
        try:
            if len(answers := list(answers)) != len(ids):
                raise ValueError(f"{len(answers)} answers to {len(ids)} queries")
            for query_id, answer in zip(ids, answers, strict=True):
                if answer is None:
                    refused.query_ids.append(query_id)
                elif isinstance(answer, Continuation):
                    generated.query_ids.append(query_id)
                    generated.continuations.texts.append(_to_valid_utf8(answer.text))
                    candidates = answer.candidates
                    _append_token_scores(
                        generated.continuations.candidates, candidates, candidates.values()
                    )
                else:
                    scored.query_ids.append(query_id)
                    _append_token_scores(scored.token_scores, *_parse_token_scores(answer))
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise InvalidInputError(
                f"The suspect's answer has an unsupported format ({error}). {_ANSWER_FORMAT_HINT}"
            ) from error
        return [message for message in (refused, scored, generated) if message.query_ids]


def parse_continuation(answer: Any) -> Continuation | None:
    """Convert a generated answer to a `Continuation`. A refusal (None) is returned unchanged.

    `answer` is a string or {"continuation": ..., "candidates": {token: log-probability}}.
    """
    if answer is None or isinstance(answer, Continuation):
        return answer
    if isinstance(answer, Mapping) and isinstance(answer.get("continuation"), str):
        if not isinstance(candidates := answer.get("candidates"), Mapping | None):
            raise InvalidInputError(
                '"candidates" must map each token to its log-probability, got '
                f"{type(candidates).__name__}."
            )
        return Continuation(answer["continuation"], candidates or {})
    if not isinstance(answer, str):
        raise InvalidInputError(
            f"A suspect that generates must return a text for each prefix, got {answer!r:.80}."
        )
    return Continuation(answer, {})


def _parse_token_scores(answer: Any) -> tuple[Sequence[str], Sequence[Any]]:
    if isinstance(answer, str):
        raise InvalidInputError(
            "The suspect returned text instead of the log-probabilities of the passage. If it "
            "only generates, pass mefa.LanguageModel(function, generate=True), which sends "
            "prefixes."
        )
    if isinstance(answer, Mapping):
        key = next((key for key in _LOG_PROBABILITY_KEYS if key in answer), "logprobs")
        return answer["tokens"], answer[key]
    if len(answer) == 2 and all(isinstance(item, str) for item in answer[0]):
        return answer[0], answer[1]
    return [token for token, _ in answer], [value for _, value in answer]


def _append_token_scores(
    scores: pb.TokenScores, tokens: Iterable[str], values: Iterable[Any]
) -> None:
    texts = list(map(_to_valid_utf8, tokens))
    numbers = [math.nan if value is None else float(value) for value in values]
    if len(texts) != len(numbers):
        raise ValueError(
            f"{len(texts)} tokens and {len(numbers)} log-probabilities; use None for the first "
            "token"
        )
    scores.counts.append(len(texts))
    scores.tokens.extend(texts)
    scores.log_probabilities.extend(numbers)


def _to_valid_utf8(token: str | bytes) -> str:
    """Return `token` as a string that is valid UTF-8, replacing any invalid sequence."""
    if not isinstance(token, str | bytes):
        raise TypeError(f"a token must be str or bytes, got {type(token).__name__}")
    raw = token.encode(errors="surrogatepass") if isinstance(token, str) else token
    return raw.decode(errors="replace")
