"""Stored keys are declared, so that Python names can change without changing a format."""

import dataclasses
import importlib
import pkgutil
import typing

import numpy as np
import pytest

from mefa_server import formats
from mefa_server.formats import archive
from mefa_server.formats.commitment import CohortStatement, ColumnStatement, Statement
from mefa_server.serialization import has_declared_keys, serialized_keys


def find_dataclasses(annotation):
    if not dataclasses.is_dataclass(annotation):
        return {each for part in typing.get_args(annotation) for each in find_dataclasses(part)}
    hints = typing.get_type_hints(annotation).values()
    return {annotation}.union(*map(find_dataclasses, hints))


def test_every_stored_dataclass_declares_its_keys():
    names = (f"{formats.__name__}.{each.name}" for each in pkgutil.iter_modules(formats.__path__))
    stored = {
        each
        for module in map(importlib.import_module, names)
        for name, value in vars(module).items()
        if isinstance(value, type) and not name.startswith("_")
        for each in find_dataclasses(value)
    }
    assert len(stored) >= 28
    assert [each for each in stored if not has_declared_keys(each)] == []


def test_a_renamed_field_reads_what_its_earlier_name_wrote():
    @serialized_keys(places="places")
    @dataclasses.dataclass
    class Before:
        places: np.ndarray

    @serialized_keys(indices="places")
    @dataclasses.dataclass
    class After:
        indices: np.ndarray

    assert archive.load(archive.dump(Before(np.arange(3))), After).indices.tolist() == [0, 1, 2]


def test_a_field_with_no_declared_key_is_an_error():
    with pytest.raises(TypeError, match="second"):
        serialized_keys(first="first")(dataclasses.make_dataclass("Pair", ["first", "second"]))


def test_a_commitment_hashes_the_released_keys():
    cohort = CohortStatement("r", "t", "p", [ColumnStatement("a", "root", "b", is_late=False)])
    assert Statement(1, [cohort], "mefa evidence 3", "key").compute_commitment() == (
        "07a9961bbfb6d2996894129122b6492e585e3b693a1e350596ffbb8fa9c82704"
    )
