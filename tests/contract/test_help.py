"""`help()` explains the SDK."""

import inspect
import re
import tomllib

import pytest

import mefa
from tests.support import REPOSITORY_ROOT

CLASSES = [getattr(mefa, name) for name in mefa.__all__]


def iterate_public_members(public_class):
    """Yield the public methods and properties that the SDK defines, including inherited ones."""
    for name, member in inspect.getmembers_static(public_class):
        function = member.fget if isinstance(member, property) else inspect.unwrap(member)
        is_public = not name.startswith("_") or name in ("__init__", "__call__")
        if is_public and inspect.isfunction(function) and is_written_in_sdk(function):
            yield pytest.param(function, id=f"{public_class.__name__}.{name}")


def is_written_in_sdk(function):
    return function.__code__.co_filename.startswith(mefa.__path__[0])


MEMBERS = [member for public_class in CLASSES for member in iterate_public_members(public_class)]


def test_every_kind_of_member_is_checked():
    expected = {"Client.audit", "Client.local", "Client.get", "Dataset.id", "Endpoint.__init__"}
    assert expected <= {member.id for member in MEMBERS}


@pytest.mark.parametrize("public_class", CLASSES)
def test_every_class_has_a_docstring_of_its_own(public_class):
    assert public_class.__doc__
    assert not public_class.__doc__.startswith(
        f"{public_class.__name__}("
    )  # the docstring that a dataclass generates


@pytest.mark.parametrize("function", MEMBERS)
def test_every_member_has_a_docstring_that_names_each_parameter(function):
    assert function.__doc__
    arguments = function.__doc__.partition("Args:")[2]
    listed = re.findall(r"^ +(\w+(?:, \w+)*): ", arguments, re.MULTILINE)
    # A constructor that only the SDK calls may name its parameters in a sentence.
    named = ", ".join(listed).split(", ") if arguments else re.findall(r"`(\w+)`", function.__doc__)
    assert set(inspect.signature(function).parameters) - {"self", "cls"} <= set(named)


@pytest.mark.parametrize("function", MEMBERS)
def test_no_member_takes_variadic_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    assert inspect.Parameter.VAR_KEYWORD not in {parameter.kind for parameter in parameters}


@pytest.mark.parametrize(
    ("method", "misspelt", "suggestion"),
    [
        ("seal", "sep", "separator"),
        ("register", "control", "controls"),
        ("fingerprint", "family", "families"),
        ("fingerprint", "column", "columns"),
        ("delete", "dry", "dry_run"),
        ("audit", "max_querys", "max_queries"),
        ("trace", "alfa", "alpha"),
        ("audit_many", "probe", "probes"),
        ("watch", "round", "rounds"),
        ("write_queries", "resum", "resume"),
        ("read_answers", "scales", "scale"),
        ("evaluate_privacy", "epsilon", "epsilons"),
        ("evaluate_model", "lable", "label"),
    ],
)
def test_a_misspelt_keyword_gets_a_suggestion(tmp_path, method, misspelt, suggestion):
    with (
        mefa.Client(f"unix:{tmp_path}/unused") as client,
        pytest.raises(mefa.InvalidInputError, match=f"`{misspelt}`. Did you mean `{suggestion}`"),
    ):
        getattr(client, method)(**{misspelt: 1})


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    assert mefa.__version__ == project["project"]["version"]
