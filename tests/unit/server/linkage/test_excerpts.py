"""Linking an altered excerpt to the rows of a stored table."""

from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mefa_server.linkage.excerpts import AMBIGUOUS, NO_MATCH, Excerpt, link_excerpt
from tests.support.data import make_customers

STORED = make_customers(3_000, seed=0).assign(
    id=np.arange(3_000) + 10**11, day=pd.date_range("2020-01-01", periods=3_000)
)
ROWS = np.random.default_rng(0).permutation(3_000)[:300]
NUMBERS = list("abcde")


def link_rows(frame, stored=STORED):
    tables = (pa.Table.from_pandas(each, preserve_index=False) for each in (frame, stored))
    return link_excerpt(Excerpt(next(tables)), next(tables), np.arange(len(stored))).identities


def rename_columns(frame):
    return frame.sample(frac=1, axis=1, random_state=0).set_axis(
        [f"field_{n}" for n in range(frame.shape[1])], axis=1
    )


def round_half_up(value):
    return float(Decimal(str(value)).quantize(Decimal("0.001"), ROUND_HALF_UP))


ALTERATIONS = {
    "renamed": rename_columns,
    "only the key": lambda frame: frame[["id"]],
    "only a date, as text": lambda frame: frame[["day"]].astype(str).add_prefix("the "),
    "swapped names": lambda frame: frame[NUMBERS].rename(columns={"a": "b", "b": "a"}),
    "renumbered": lambda frame: frame.assign(id=STORED["id"][:300].to_numpy()),
    "rescaled column": lambda frame: frame.assign(a=frame["a"] * 3),
    "shuffled column": lambda frame: frame.assign(plan=frame["plan"].to_numpy()[::-1]),
    "float32": lambda frame: frame[NUMBERS].astype("float32"),
    "rounded to even": lambda frame: rename_columns(frame[NUMBERS].round(2)),
    "rounded half up": lambda frame: frame[NUMBERS].map(round_half_up),
    "printf": lambda frame: frame[NUMBERS].map(lambda value: float(f"{value:.3f}")),
    "significant digits": lambda frame: frame[NUMBERS].map(lambda value: float(f"{value:.3g}")),
    "extra columns": lambda frame: rename_columns(
        frame[["a", "b", "region"]].assign(flag=np.arange(300) % 2, note="x")
    ),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_an_altered_excerpt_is_linked_to_its_rows(alteration):
    assert link_rows(ALTERATIONS[alteration](STORED.iloc[ROWS])).tolist() == ROWS.tolist()


def test_rounded_columns_of_one_distribution_are_distinguished():
    stored = pd.DataFrame(np.random.default_rng(0).normal(size=(30_000, 8))).add_prefix("x")
    assert link_rows(rename_columns(stored.iloc[ROWS].round(2)), stored).tolist() == ROWS.tolist()


def test_foreign_rows_match_nothing():
    foreign = make_customers(2_700, seed=1)
    frame = rename_columns(pd.concat([STORED.iloc[ROWS][foreign.columns], foreign]).round(2))
    assert link_rows(frame).tolist() == [*ROWS, *[NO_MATCH] * 2_700]


@pytest.mark.parametrize("columns", [[*NUMBERS, "plan"], ["a", "plan"]])
def test_another_sample_of_the_population_is_not_linked(columns):
    assert (link_rows(make_customers(1_000, seed=1)[columns]) == NO_MATCH).all()


def test_a_row_that_equals_several_records_is_ambiguous():
    stored = STORED.assign(a=[0.5, 0.5, *STORED["a"][2:] + 10], b=[1.5, 1.5, *STORED["b"][2:]])
    assert link_rows(stored[["a", "b"]][:4], stored).tolist() == [AMBIGUOUS, AMBIGUOUS, 2, 3]
