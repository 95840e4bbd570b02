"""`AsyncClient` and its views have an asynchronous form of every member that blocks."""

import inspect

import pytest

import mefa
from mefa._async.views import convert_to_async
from mefa._resources.base import Resource

EXPORTED_CLASSES = [getattr(mefa, name) for name in mefa.__all__]
VIEW_CLASSES = [
    each
    for each in EXPORTED_CLASSES
    if issubclass(each, Resource) and not each.__name__.startswith("Async")
]


def list_public_names(public_class):
    return [name for name in dir(public_class) if not name.startswith("_")]


@pytest.mark.parametrize("name", ["__init__", *list_public_names(mefa.Client)])
def test_every_method_has_the_same_parameters_and_documentation(name):
    blocking, asynchronous = getattr(mefa.Client, name), getattr(mefa.AsyncClient, name)
    assert inspect.signature(asynchronous).parameters == inspect.signature(blocking).parameters
    assert name == "close" or inspect.getdoc(asynchronous).startswith(inspect.getdoc(blocking))
    if name == "watch":
        assert inspect.isasyncgenfunction(asynchronous)
    elif name.startswith("list_"):
        assert not inspect.iscoroutinefunction(asynchronous)
    elif name not in ("__init__", "local"):
        assert inspect.iscoroutinefunction(asynchronous)


@pytest.mark.parametrize("view_class", VIEW_CLASSES)
def test_every_member_of_a_view_that_calls_the_server_is_overridden(view_class):
    async_class = type(convert_to_async(None, view_class.__new__(view_class)))
    for name in list_public_names(view_class):
        member = inspect.getattr_static(view_class, name)
        source = inspect.getsource(getattr(member, "fget", member))
        if "self._connection" in source or "self._fetch" in source:
            assert async_class is not view_class, f"Add Async{view_class.__name__}."
            assert name in vars(async_class), f"Override {name} in {async_class.__name__}."
