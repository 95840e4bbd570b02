"""Selection of the output to read, among a model's outputs."""

import numpy as np
import pytest

import mefa
from mefa import Endpoint
from tests.support.http_suspects import V2, build_tensor, serve_http

P = [[0.25, 0.75], [0.875, 0.125]]
BY_CLASS = [{"no": 0.25, "yes": 0.75}, {"no": 0.875, "yes": 0.125}]
PROBABILITIES, LOGITS = build_tensor("p", P), build_tensor("logits", [[-1, 2], [3, 0]])
EMBEDDING = build_tensor("embedding", [[1, 2, 3], [4, 5, 6]])
LABELS, CODES = build_tensor("label", ["yes", "no"], "BYTES"), build_tensor("code", [1, 0], "INT64")
NO, YES = build_tensor("no", [0.25, 0.875]), build_tensor("yes", [0.75, 0.125])
TOP_SCORES = build_tensor("scores", [[0.75, 0.25], [0.875, 0.125]])
SPEND = build_tensor("spend", [[120], [80]])


def query_endpoint(outputs, expected="probabilities", **options):
    with serve_http(lambda body, headers: {"outputs": outputs}) as url:
        return Endpoint(url + V2, **options).create_task_predictor(expected, ["no", "yes"])(
            np.ones((2, 1))
        )


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([PROBABILITIES, CODES, EMBEDDING, LOGITS], P),
        ([build_tensor("attention", [[0.5, 0.25, 0.25]] * 2), PROBABILITIES], P),
        ([LOGITS, LABELS], LOGITS["data"]),
        ([YES, NO], BY_CLASS),
        ([SPEND, NO, YES, LABELS], BY_CLASS),
        ([NO], [{"no": 0.25}, {"no": 0.875}]),
        ([NO | {"name": "A"}, YES | {"name": "B"}], [dict(zip("AB", p, strict=True)) for p in P]),
        ([LABELS, YES | {"name": "score"}], YES["data"]),
        ([TOP_SCORES, build_tensor("classes", [["yes", "no"], ["no", "yes"]], "BYTES")], BY_CLASS),
        ([PROBABILITIES, build_tensor("ranking", [[1, 0], [0, 1]], "INT64")], P),
        (
            [build_tensor("p", [[None, None], P[1]]), CODES],
            [[pytest.approx(np.nan, nan_ok=True)] * 2, P[1]],
        ),
    ],
)
def test_the_probabilities_are_found_in_any_output_order(outputs, expected):
    assert query_endpoint(outputs) == expected == query_endpoint(outputs[::-1])


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([LOGITS, EMBEDDING], "probabilities"),
        ([PROBABILITIES, TOP_SCORES], "probabilities"),
        ([LABELS, build_tensor("confidence", [0.75, 0.875])], "probabilities"),
        ([SPEND, build_tensor("variance", [3, 4])], "number"),
        ([CODES, PROBABILITIES], "number"),
    ],
)
def test_an_ambiguous_output_is_refused_until_it_is_named(outputs, expected):
    first, second = (each["name"] for each in outputs)
    with pytest.raises(mefa.InvalidInputError, match=f"`output` to one of '{first}'.*'{second}'"):
        query_endpoint(outputs, expected)
    assert query_endpoint(outputs, expected, output=second) == outputs[1]["data"]


def test_an_output_that_does_not_exist_is_refused():
    with pytest.raises(mefa.InvalidInputError, match=r"no output 'q'.*\['p', 'label'\]"):
        query_endpoint([PROBABILITIES, LABELS], output="q")


def test_a_number_is_not_asked_for_as_probabilities():
    def respond(body, headers):
        return {"outputs": [PROBABILITIES] if "outputs" in body else [LABELS, SPEND]}

    with serve_http(respond) as url:
        endpoint = Endpoint(url + V2)
        assert endpoint.create_task_predictor("number", [])(np.ones((2, 1))) == [120, 80]
        assert endpoint(np.ones((2, 1))) == P


def test_a_subclass_keeps_its_overridden_call():
    class Reversed(Endpoint):
        def __call__(self, records):
            return [row[::-1] for row in super().__call__(records)]

    with serve_http(lambda body, headers: {"outputs": [PROBABILITIES]}) as url:
        predict = Reversed(url + V2).create_task_predictor("probabilities", [])
        assert predict(np.ones((2, 1))) == [row[::-1] for row in P]
