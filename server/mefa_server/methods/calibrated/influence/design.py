"""Builds the design matrix in which the influence test expresses a suspect's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa_server.data.table import decode_dictionary, get_finite_values, get_value_type
from mefa_server.stats.arrays import Floats, Ints

_NUMERIC_TYPES = ("BOOLEAN", "INTEGER", "NUMBER")
_MAX_LEVELS_PER_QUERY = 0.5  # A text column with more distinct values is not categorical.
_MAX_OTHER_LEVELS = 100
# These keep squares and their sums finite. A larger number counts as missing.
_MAX_NUMBER, _MAX_STANDARDISED_NUMBER = 1e30, 1e6


class TermKind(IntEnum):
    """The function of a column that a term of the design matrix is."""

    INTERCEPT, NUMBER, SQUARE, MISSING, LEVEL = range(5)


@dataclass(frozen=True)
class Term:
    """One column of the design matrix.

    Attributes:
        kind: The function of `column`.
        column: The name of the feature column, or an empty string for the intercept.
        centre: The value that is subtracted from a number.
        scale: The value that a centred number is divided by.
        level: The category that a term of kind `LEVEL` indicates. None stands for null.
    """

    kind: TermKind
    column: str = ""
    centre: float = 0
    scale: float = 1
    level: str | None = None


def list_terms(queries: pa.Table) -> list[Term]:
    """Return the intercept, and every term of the numeric and categorical columns of `queries`."""
    terms = [Term(TermKind.INTERCEPT)]
    for field in (each for each in queries.schema if not pa.types.is_nested(each.type)):
        name, value_type = field.name, get_value_type(field.type)
        if value_type == "TEXT":
            levels = pc.unique(_get_texts(queries[name])).to_pylist()
            if len(levels) <= _MAX_LEVELS_PER_QUERY * len(queries):
                terms += [Term(TermKind.LEVEL, name, level=level) for level in levels]
        elif value_type in _NUMERIC_TYPES and not pa.types.is_temporal(field.type):
            values = _get_numbers(queries[name])
            if len(known := values[~np.isnan(values)]):
                kinds = [TermKind.NUMBER] + [TermKind.SQUARE] * (len(np.unique(known)) > 2)
                kinds += [TermKind.MISSING] * (len(known) < len(values))
                centre, scale = float(known.mean()), float(known.std()) or 1.0
                terms += [Term(kind, name, centre, scale) for kind in kinds]
    return terms


def list_other_levels(terms: Sequence[Term], records: pa.Table) -> list[Term]:
    """Return terms for the commonest categories in `records` that the columns of `terms` lack."""
    counts = {
        term: each["counts"]
        for name in dict.fromkeys(term.column for term in terms if term.kind == TermKind.LEVEL)
        for each in pc.value_counts(_get_texts(records[name])).to_pylist()
        if (term := Term(TermKind.LEVEL, name, level=each["values"])) not in terms
    }
    return sorted(counts, key=lambda term: -counts[term])[:_MAX_OTHER_LEVELS]


def get_kinds(terms: Sequence[Term]) -> Ints:
    """Return the `TermKind` of each of `terms`."""
    return np.array([term.kind for term in terms])


def find_term(terms: Sequence[Term], kind: TermKind, column: str) -> int | None:
    """Return the index of the first of `terms` that has `kind` and `column`, or None."""
    return next((i for i, t in enumerate(terms) if (t.kind, t.column) == (kind, column)), None)


def build_design_matrix(terms: Sequence[Term], records: pa.Table) -> Floats:
    """Return the values of `terms` for `records`, as [record, term].

    A missing number is imputed with 0 if its column has a term of kind `MISSING`, and otherwise
    with its column's mean in `records`.
    """
    matrix = np.ones((len(records), len(terms)), order="F")
    for name in dict.fromkeys(term.column for term in terms if term.column):
        indices = [index for index, term in enumerate(terms) if term.column == name]
        first = terms[indices[0]]
        if first.kind == TermKind.LEVEL:
            levels = pa.array([terms[index].level for index in indices], pa.large_string())
            codes = pc.index_in(_get_texts(records[name]), levels).fill_null(-1).to_numpy()
            matrix[:, indices] = codes[:, None] == np.arange(len(indices))
            continue
        values = (_get_numbers(records[name]) - first.centre) / first.scale
        values = values.clip(-_MAX_STANDARDISED_NUMBER, _MAX_STANDARDISED_NUMBER)
        is_missing = np.isnan(values)
        has_indicator = find_term(terms, TermKind.MISSING, name) is not None
        values[is_missing] = 0 if has_indicator or is_missing.all() else values[~is_missing].mean()
        by_kind = {
            TermKind.NUMBER: values,
            TermKind.SQUARE: values**2,
            TermKind.MISSING: is_missing,
        }
        for index in indices:
            matrix[:, index] = by_kind[terms[index].kind]
    return matrix


def _get_numbers(column: pa.ChunkedArray) -> Floats:
    values = get_finite_values(column)
    return np.where(np.abs(values) > _MAX_NUMBER, np.nan, values)


def _get_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return decode_dictionary(column).cast(pa.large_string())
