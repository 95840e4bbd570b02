"""Query language models behind an OpenAI-compatible API."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from mefa._adapters.http.protocols.base import (
    HttpProtocol,
    JsonFetcher,
    RequestBody,
    encode_json_body,
)
from mefa._adapters.interface import OutageError, RejectedError
from mefa._adapters.language_messages import (
    CANDIDATE_COUNT,
    MAX_NEW_TOKENS,
    Continuation,
    LanguageQuery,
    format_prompt,
    parse_language_queries,
)
from mefa._io.decoding import Records
from mefa.errors import InvalidInputError, SuspectError

COMPLETIONS_PATH, CHAT_PATH = "/completions", "/chat/completions"
TRIAL_QUERY = LanguageQuery([], "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12", "1, 2, 3, 4, 5, 6,")
_TRIAL_CONTINUATION = "7"
_CONTINUE_INSTRUCTION = (
    "Continue this text exactly as it goes on. Write only the words that come next."
)
_DEFAULT_USER_TURN = {"role": "user", "content": "Write the text."}
# These options are specific to vLLM.
_CONTINUE_FINAL_OPTIONS = {"continue_final_message": True, "add_generation_prompt": False}
_GREEDY_OPTIONS = {"max_tokens": MAX_NEW_TOKENS, "temperature": 0}
# Newer models that require this parameter may reject `temperature`.
_COMPLETION_LIMIT_OPTIONS = {"max_completion_tokens": 4 * MAX_NEW_TOKENS}

_MAX_MODELS_SHOWN = 10
_PARSE_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_log = logging.getLogger("mefa")


class RequestStrategy(ABC):
    """A strategy for querying an OpenAI-compatible server, to score or to continue a text."""

    path: ClassVar[str] = COMPLETIONS_PATH
    is_generative: ClassVar[bool] = True

    @abstractmethod
    def build_request(self, query: LanguageQuery) -> dict[str, Any]:
        """Return the JSON request for `query`, without the model's name."""

    @abstractmethod
    def parse_response(self, body: Any) -> Any:
        """Return the answer in the parsed response `body`."""

    def is_supported(self, answer: Any) -> bool:
        """Return whether this strategy works, judging by its `answer` to `TRIAL_QUERY`."""
        return True


@dataclass(frozen=True)
class _EchoStrategy(RequestStrategy):
    """Scores a text by requesting the log-probabilities of the echoed prompt."""

    prompt_format: str | None
    includes_generated: bool  # If true, the generated tokens follow the prompt's tokens.
    is_generative = False

    def build_request(self, query: LanguageQuery) -> dict[str, Any]:
        # llama-cpp-python treats a `max_tokens` of 0 as unlimited.
        prompt = format_prompt(query.turns, query.text, self.prompt_format)
        return {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}

    def parse_response(self, body: Any) -> tuple[list[str], list[Any]]:
        if body.get("prompt"):  # This is Together's format.
            return _parse_logprobs(body["prompt"][0]["logprobs"])
        tokens, values = _parse_logprobs(body["choices"][0]["logprobs"])
        generated_count = (body.get("usage") or {}).get("completion_tokens", 1)
        echoed_count = len(tokens) - generated_count * self.includes_generated
        return tokens[:echoed_count], values[:echoed_count]

    def is_supported(self, answer: Any) -> bool:
        """Return whether the whole text was echoed, which one generated token cannot imitate."""
        tokens, values = answer
        return (
            _extract_digits("".join(tokens)).endswith(_extract_digits(TRIAL_QUERY.text))
            and values[-1] is not None
        )


@dataclass(frozen=True)
class _CompletionStrategy(RequestStrategy):
    """Continues a prefix through the completions API."""

    prompt_format: str | None
    options: dict[str, Any]

    def build_request(self, query: LanguageQuery) -> dict[str, Any]:
        return {
            "prompt": format_prompt(query.turns, query.prefix, self.prompt_format),
            **self.options,
        }

    def parse_response(self, body: Any) -> Continuation:
        choice = body["choices"][0]
        return Continuation(choice["text"], _parse_candidates(choice))


@dataclass(frozen=True)
class _ChatStrategy(RequestStrategy):
    """Continues a prefix through the chat API."""

    options: dict[str, Any]
    # If true, the prefix starts the assistant's reply, which not every server supports.
    is_prefilled: bool
    path = CHAT_PATH

    def build_request(self, query: LanguageQuery) -> dict[str, Any]:
        partial_reply = {"role": "assistant", "content": query.prefix}
        if self.is_prefilled:
            messages = [*(query.turns or [_DEFAULT_USER_TURN]), partial_reply]
        elif query.turns:
            messages = [
                *query.turns,
                partial_reply,
                {"role": "user", "content": _CONTINUE_INSTRUCTION},
            ]
        else:
            messages = [{"role": "user", "content": f"{_CONTINUE_INSTRUCTION}\n\n{query.prefix}"}]
        return {"messages": messages, **self.options}

    def parse_response(self, body: Any) -> Continuation | None:
        choice = body["choices"][0]
        if choice["message"].get("refusal") or choice.get("finish_reason") == "content_filter":
            return None
        return Continuation(choice["message"]["content"] or "", _parse_candidates(choice))

    def is_supported(self, answer: Any) -> bool:
        generated = _extract_digits(answer.text).removeprefix(_extract_digits(TRIAL_QUERY.prefix))
        return not self.is_prefilled or generated.startswith(_TRIAL_CONTINUATION)


def list_request_strategies(prompt_format: str | None) -> list[RequestStrategy]:
    """Return all request strategies, the most informative first."""
    with_candidates = _GREEDY_OPTIONS | {"logprobs": True, "top_logprobs": CANDIDATE_COUNT}
    return [
        *(_EchoStrategy(prompt_format, includes_generated) for includes_generated in (True, False)),
        *(
            _CompletionStrategy(prompt_format, _GREEDY_OPTIONS | extra)
            for extra in ({"logprobs": CANDIDATE_COUNT}, {})
        ),
        *(
            _ChatStrategy(options | extra, is_prefilled=True)
            for extra in (_CONTINUE_FINAL_OPTIONS, {})
            for options in (with_candidates, _GREEDY_OPTIONS)
        ),
        *(
            _ChatStrategy(base_options, is_prefilled=False)
            for base_options in (with_candidates, _GREEDY_OPTIONS, _COMPLETION_LIMIT_OPTIONS)
        ),
    ]


def _parse_logprobs(logprobs: Any) -> tuple[list[str], list[Any]]:
    if entries := logprobs.get("content"):  # Some servers use this chat format for completions too.
        return [entry["token"] for entry in entries], [entry["logprob"] for entry in entries]
    return logprobs["tokens"], logprobs["token_logprobs"]


def _parse_candidates(choice: Any) -> dict[str, float]:
    logprobs = choice.get("logprobs") or {}
    if entries := logprobs.get("content"):
        return {entry["token"]: entry["logprob"] for entry in entries[0].get("top_logprobs") or []}
    return dict(next(iter(logprobs.get("top_logprobs") or []), None) or {})


def _extract_digits(text: str) -> str:
    return re.sub(r"\D", "", text)


class OpenAi(HttpProtocol):
    """The completions and chat APIs of OpenAI and of compatible servers.

    Some servers ignore the parameters that they do not support, so each request strategy is first
    tested on a text that is not a record.
    """

    is_single_query = True  # llama-cpp-python and all chat APIs accept only one query.
    is_for_language = True
    _strategy: RequestStrategy
    _root = _listed_model = ""

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return super().get_unsupported_options() | {"answer_path", "output", "layout"}

    def read_metadata(self, path: str, fetch: JsonFetcher) -> None:
        listing = None if self._options.model else fetch(f"{_get_api_root(path)}/models")
        with suppress(*_PARSE_ERRORS):
            names = [str(item["id"]) for item in listing["data"]]  # type: ignore[index]
            if len(names) > 1:
                raise InvalidInputError(
                    f"The endpoint serves {names[:_MAX_MODELS_SHOWN]}. Select one with `model`."
                )
            self._listed_model = names[0]

    def detect_capabilities(self, path: str, post: Callable[[RequestBody], bytes]) -> None:
        """Select the first request strategy that works on `TRIAL_QUERY`.

        Raises:
            SuspectError: No strategy works, or the endpoint is unavailable.
        """
        self._root, errors = _get_api_root(path), []
        route = path.rstrip("/").removeprefix(self._root)
        for strategy in list_request_strategies(self._options.prompt_format):
            if route not in ("", strategy.path):
                continue
            self._strategy = strategy
            try:
                content = post(self._build_body(strategy.build_request(TRIAL_QUERY)))
                if strategy.is_supported(strategy.parse_response(json.loads(content))):
                    return self._warn_if_generating(route)
            except OutageError:  # An outage must not be mistaken for a server that cannot score.
                raise
            except SuspectError as error:
                errors.append(error)
            except _PARSE_ERRORS:
                continue
        # Rejections come first, since they are the most informative.
        errors.sort(key=lambda item: not isinstance(item, RejectedError))
        incompatible_error = SuspectError(
            "The endpoint does not answer as OpenAI's API does. Check the URL."
        )
        raise next(iter(errors), incompatible_error)

    def _warn_if_generating(self, route: str) -> None:
        if self._strategy.is_generative:
            hint = (
                f" Its {COMPLETIONS_PATH} may give them."
                if route not in ("", COMPLETIONS_PATH)
                else ""
            )
            _log.warning(
                "The endpoint gives no log-probabilities for a given text, so it is asked to "
                "continue prefixes. That takes many more queries.%s",
                hint,
            )

    def encode_request(self, records: Records) -> RequestBody:
        return self._build_body(self._strategy.build_request(parse_language_queries(records)[0]))

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        try:
            return [self._strategy.parse_response(body)]
        except _PARSE_ERRORS:
            raise SuspectError(
                f"The endpoint's response format has changed since the first request: {body!r:.200}"
            ) from None

    def _build_body(self, request: dict[str, Any]) -> RequestBody:
        model = self._options.model or self._listed_model
        body = encode_json_body(request | ({"model": model} if model else {}))
        return body._replace(path=self._root + self._strategy.path)


def _get_api_root(path: str) -> str:
    return path.rstrip("/").removesuffix(COMPLETIONS_PATH).removesuffix("/chat")
