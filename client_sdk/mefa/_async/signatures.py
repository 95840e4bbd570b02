"""Gives asynchronous methods the parameters and documentation of the blocking ones."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

type Method[**P, R] = Callable[Concatenate[Any, P], R]
type AsyncMethod[**P, R] = Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]


def copy_metadata[F: Callable[..., Any]](source: Callable[..., Any], target: F) -> F:
    """Make `help` and `inspect.signature` describe `target` as they do the blocking `source`.

    Any docstring of `target` is appended to that of `source`.
    """
    docstrings = [inspect.getdoc(source), inspect.getdoc(target)]
    functools.update_wrapper(target, source, assigned=("__name__",))
    target.__qualname__ = f"Async{source.__qualname__}"
    target.__doc__ = "\n\n".join(filter(None, docstrings))
    return target


class CopyParameters[**P]:
    """A decorator that gives a method the parameters of a blocking class or class method."""

    def __init__(self, source: Callable[P, object]) -> None:
        self._source: Any = source

    def __call__[R](self, target: Callable[..., R]) -> Method[P, R]:
        is_class = isinstance(self._source, type)
        return copy_metadata(self._source.__init__ if is_class else self._source.__func__, target)
