"""Runs cases of any fuzz target on one server, with limits on time and memory."""

import random
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import grpc
import pandas as pd

from tests.support import language
from tests.support.data import FAMILIES, make_customers, make_spending
from tests.support.fuzzing import answers, files
from tests.support.http_suspects import serve_http
from tests.support.servers import Server
from tests.support.tiny_models import save_classifier

_TASKS = ("classification", "regression", "language")
TARGETS = (*files.READERS, *_TASKS, "function", "endpoint", "answers file")
_MAX_CASE_SECONDS = 45
_MAX_SERVER_BYTES = 500 * 2**20


@contextmanager
def open_fuzzer(directory):
    """Yield `run(target, seed)`, which returns the case's outcome or raises."""
    flags = (
        "--language-model",
        save_classifier(language.build_untrained_model(), directory / "tiny"),
    )
    replies = [None, None]
    with ExitStack() as stack:
        server = stack.enter_context(Server(directory / "store", *flags))
        client = stack.enter_context(server.create_client())
        channel = stack.enter_context(grpc.insecure_channel(server.address))
        url = stack.enter_context(serve_http(lambda *r: replies[0](*r), lambda path: replies[1]))

        @cache
        def get_fingerprint(task):
            if task == "language":
                texts = pd.DataFrame({"text": language.make_sentences(200, 3)})
                return client.fingerprint(client.seal(texts, withhold=50), task=task)
            if task == "regression":
                return client.fingerprint(
                    client.seal(make_spending(400, 1), label="spend"), families=FAMILIES[:2]
                )
            return client.fingerprint(
                client.seal(make_customers(400, 2), label="plan"), families=FAMILIES
            )

        cases = {
            "function": answers.fuzz_callable_answers,
            "endpoint": partial(answers.fuzz_endpoint_answers, url, replies),
            "answers file": partial(answers.fuzz_answers_file, directory),
        }
        get_token = cache(server.create_tenant_token)

        def run(target, seed):
            if target in _TASKS:
                case = partial(
                    answers.fuzz_server_predictions,
                    client,
                    channel,
                    server.token,
                    get_fingerprint(target),
                )
            else:
                case = cases.get(target) or partial(
                    files.fuzz_upload, channel, get_token(target), target
                )
            started = time.monotonic()
            outcome = case(random.Random(f"{target} {seed}"))
            assert time.monotonic() - started < _MAX_CASE_SECONDS
            assert server.get_peak_memory() < _MAX_SERVER_BYTES
            return outcome

        yield run
