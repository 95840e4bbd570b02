"""Worker threads do not block on a lock that an interrupt left with the calling thread."""

import _warnings
import warnings

import pytest

from mefa._adapters.suspect import map_concurrently


@pytest.mark.timeout(10, func_only=True)
def test_workers_run_after_an_interrupt_inside_catch_warnings():
    def square(value):
        with warnings.catch_warnings():
            return value**2

    _warnings._acquire_lock()  # the state after an interrupt in `catch_warnings.__enter__`
    assert sorted(map_concurrently(square, [1, 2, 3], 1)) == [1, 4, 9]
