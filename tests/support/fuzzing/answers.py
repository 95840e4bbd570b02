"""Fuzz targets for the server's and the SDK's answer decoders."""

import io
import json

import numpy as np
import pandas as pd

import mefa
from mefa._adapters.answers import AnswerReader
from mefa._adapters.answers_file import read_answers_file, read_language_answers
from mefa._adapters.class_map import SuspectClasses
from mefa._adapters.interface import TransientError
from mefa._adapters.language_messages import LanguageReader, parse_continuation
from mefa._adapters.options import SCALES
from mefa._adapters.suspect import build_language_suspect, build_suspect
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import Predictions
from tests.support import openai_servers, raw
from tests.support.api import EXPECTED_STATUSES, invoke_rpc
from tests.support.data import CLASSES
from tests.support.fuzzing.mutations import NUMBERS, corrupt_bytes, mutate_value
from tests.support.http_suspects import V1, V2, build_tensor
from tests.support.language import BigramModel, make_sentences

_TEXTS = ("", " ", "gold", "GOLD", "other", "\0", "\ufffd", "é" * 3_000, "1", "nan")
_VECTOR = [0.2, 0.5, 0.3]
_PROBABILITY_BY_CLASS = dict(zip(CLASSES, _VECTOR, strict=True))
_ROWS = (
    *(
        _VECTOR,
        _PROBABILITY_BY_CLASS,
        "gold",
        1,
        0.7,
        [0.7],
        {"label": "gold", "score": 0.6},
        json.dumps(_VECTOR),
    ),
    *(
        [{"label": name, "score": p} for name, p in _PROBABILITY_BY_CLASS.items()],
        ["0.5:1:gold", "0.3:2:silver"],
    ),
    *({"classes": CLASSES, "scores": _VECTOR}, {"probabilities": _VECTOR}),
)


def fuzz_server_predictions(client, channel, token, fingerprint, rng):
    """Answer the first queries of a new audit in a random form, with random corruptions."""
    audit = raw.open_audit(client, fingerprint, skip_probes=rng.random() < 0.7)
    queries = raw.download_queries(client, audit).iloc[: rng.choice([3, 50, 130])]
    batches = [
        _build_valid_predictions(fingerprint, part, rng)
        for part in (queries, queries[:2])[: rng.randint(1, 2)]
    ]
    for _ in range(rng.randint(0, 2)):
        _corrupt_predictions(rng.choice(batches), rng)
    request = pb.AuthenticateRequest(audit_id=audit.id, predictions=batches, next_queries=5)
    status, reply = invoke_rpc(channel, "Authenticate", [request], token)
    assert status in EXPECTED_STATUSES, f"{status} {reply}"
    client.delete(audit.id)
    return status


def _build_valid_predictions(fingerprint, queries, rng):
    count, ids = len(queries), {"query_ids": queries.index.tolist()}
    generator = np.random.default_rng(rng.getrandbits(32))
    if "prefix" in queries:
        model = BigramModel()
        if rng.random() < 0.5:
            texts = model.generate(list(queries["prefix"]))
            candidates = {"counts": [1] * count, "tokens": texts, "log_probabilities": [-1] * count}
            return Predictions(**ids, continuations={"texts": texts, "candidates": candidates})
        [scored] = LanguageReader().read(queries.index, model.score(list(queries["text"])))
        return scored
    scale = 10.0 ** rng.choice([0, 0, 3, -40, 30])
    forms = [
        {"numbers": {"values": generator.random(count) * scale, "monotone": rng.random() < 0.5}}
    ]
    if fingerprint.classes:
        probabilities = generator.dirichlet([rng.choice([1, 0.01])] * 3, count).ravel()
        forms += [
            {"vectors": {"probabilities": probabilities}},
            {"labels": {"classes": rng.choices(CLASSES, k=count)}},
            {
                "top_k": {
                    "counts": [3] * count,
                    "classes": CLASSES * count,
                    "probabilities": probabilities,
                }
            },
        ]
    return Predictions(**ids, **rng.choice(forms))


def _corrupt_predictions(batch, rng):
    if rng.random() < 0.3:
        for _ in range(rng.randint(1, 4)):
            names = [*CLASSES, *CLASSES, *_TEXTS]
            mapped_classes = rng.sample(names, rng.choice([0, 0, 1, 2]))
            batch.suspect_classes.add(
                name=rng.choice(names), classes=mapped_classes, other=rng.random() < 0.2
            )
        return
    values = rng.choice(list(_iterate_repeated_fields(batch)))
    candidates = {str: _TEXTS, int: (0, 1, 7, 19_999, 2**32 - 1), float: NUMBERS}[type(values[0])]
    index, replacement = rng.randrange(len(values)), rng.choice(candidates)
    end = rng.choice([index, index + 1, index + 1, len(values)])
    corrupted = list(values)
    corrupted[index:end] = [replacement] * rng.choice([end - index, end - index, 0, 1])
    values[:] = corrupted or [replacement]


def _iterate_repeated_fields(message):
    for field, value in message.ListFields():
        if field.is_repeated and not field.message_type:
            yield value
        elif field.message_type and not field.is_repeated:
            yield from _iterate_repeated_fields(value)


def _get_outcome(read):
    try:
        read()
    except (mefa.MefaError, TransientError) as error:
        return type(error).__name__
    return "OK"


def _create_reader(rng):
    dataset_classes = rng.choice([CLASSES, CLASSES, CLASSES[:2], [0, 1, 2], []])
    class_map = (
        rng.choice(
            [None, None, CLASSES[::-1], {"x": dataset_classes[:1], "y": dataset_classes[1:]}]
        )
        if dataset_classes
        else None
    )
    return AnswerReader(
        SuspectClasses(dataset_classes, class_map), rng.choice(["probability", *SCALES])
    )


def fuzz_callable_answers(rng):
    if rng.random() < 0.3:
        [(tokens, values)] = BigramModel().score(make_sentences(1, 0, 3))
        continuation = {"continuation": "a", "candidates": {"a": -1.0}}
        row = rng.choice([[tokens, values], {"tokens": tokens, "logprobs": values}, continuation])
        answers = mutate_value([row] * 3, rng, is_json=False)
        if row is continuation and isinstance(answers, list):
            return _get_outcome(
                lambda: LanguageReader().read(range(3), list(map(parse_continuation, answers)))
            )
        return _get_outcome(lambda: LanguageReader().read(range(3), answers))
    answers = mutate_value([rng.choice(_ROWS)] * 3, rng, is_json=False)
    wrap = rng.choice(
        [None, None, pd.DataFrame, pd.Series, np.array, lambda rows: {"scores": rows}]
    )
    if isinstance(answers, list) and any(
        isinstance(each, str) and each[999:] for each in answers
    ):  # pandas would make a column of each character
        wrap = None
    try:
        answers = wrap(answers) if wrap else answers
    except Exception:  # the suspect's own library would have failed first
        return fuzz_callable_answers(rng)
    return _get_outcome(lambda: _create_reader(rng).read(range(3), answers))


def fuzz_endpoint_answers(url, replies, rng):
    """Query a corrupted endpoint. This sets `replies`, the POST and GET responses of `url`."""

    def corrupt_body(body):
        if isinstance(body, tuple | bytes) or rng.random() < 0.25:
            return corrupt_bytes(body, rng) if isinstance(body, bytes) else body
        return (
            corrupt_bytes(json.dumps(body).encode(), rng)
            if rng.random() < 0.2
            else json.dumps(mutate_value(body, rng)).encode()
        )

    texts = make_sentences(2, 0, 6)
    if rng.random() < 0.3:
        server = rng.choice(
            [
                openai_servers.build_completions_handler(BigramModel(), echo=each)
                for each in ("honoured", "apart", "ignored")
            ]
            + [
                openai_servers.build_chat_handler(BigramModel(), prefill=each)
                for each in (True, False)
            ]
        )
        replies[:] = (
            lambda *request: corrupt_body(server(*request)),
            corrupt_body({"data": [{"id": "m"}]}),
        )
        records = pd.DataFrame({"messages": "[]", "text": texts, "prefix": [t[:9] for t in texts]})
        suspect = build_language_suspect(mefa.Endpoint(f"{url}/v1", retries=0))
        return _get_outcome(lambda: list(suspect.answer_queries(range(2), records)))
    rows, records = [rng.choice(_ROWS)] * 2, pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    declared = {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
    signature = {
        "inputs": {
            "x": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": "-1"}, {"size": "2"}]}}
        }
    }
    path, settings, body, metadata = rng.choice(
        [
            (
                V2,
                {},
                {"outputs": [build_tensor("probabilities", [_VECTOR] * 2)]},
                {"inputs": [declared], "outputs": [declared], "max_batch_size": 2},
            ),
            (
                V1,
                {},
                {"predictions": rows},
                {"metadata": {"signature_def": {"signature_def": {"serving_default": signature}}}},
            ),
            ("/invocations", {}, {"predictions": rows}, None),
            ("/", {"protocol": "vertex-automl"}, {"predictions": rows}, None),
            ("/", {"protocol": "csv"}, b"0.2,0.5,0.3\n0.1,0.1,0.8\n", None),
            (
                "/",
                {"template": {"x": "{{rows}}"}, "answer_path": "a.*.b"},
                {"a": [{"b": each} for each in rows]},
                None,
            ),
            *(("/", {"protocol": each}, rows, None) for each in ("hugging-face", "text")),
        ]
    )
    if settings.get("protocol") in ("hugging-face", "text"):
        records = pd.DataFrame({"text": texts})
    body = corrupt_body(body)
    replies[:] = lambda *request: body, metadata and corrupt_body(metadata)
    suspect = build_suspect(mefa.Endpoint(url + path, retries=0, **settings), CLASSES)
    return _get_outcome(lambda: list(suspect.answer_queries(range(2), records)))


def fuzz_answers_file(directory, rng):
    frame = pd.DataFrame([_VECTOR] * 5, columns=CLASSES).rename_axis("query_id")
    np.savez(arrays := io.BytesIO(), query_id=frame.index, answers=frame.to_numpy())
    line = {"query_id": 1, "tokens": ["a", " b"], "logprobs": [None, -1.0]}
    suffix, contents = rng.choice(
        [
            (".csv", frame.to_csv().encode()),
            (".csv", b"query_id,answer\n0,gold\n1,no answer\n2,\n"),
            (".parquet", frame.reset_index().to_parquet(compression=None)),
            (".npz", arrays.getvalue()),
            (".jsonl", json.dumps(mutate_value(line, rng)).encode()),
        ]
    )
    (path := directory / f"answers{suffix}").write_bytes(
        corrupt_bytes(contents, rng) if rng.random() < 0.8 else contents
    )
    if suffix == ".jsonl":
        return _get_outcome(
            lambda: LanguageReader().read(*zip(*read_language_answers(path), strict=True))
        )

    def read():
        answers = read_answers_file(path, CLASSES, ["a", "b"]).answers
        _create_reader(rng).read(answers.index, answers)

    return _get_outcome(read)
