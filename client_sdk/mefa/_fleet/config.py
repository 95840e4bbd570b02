"""Reads and validates a fleet file. docs/how-to/monitors.md describes its format.

No error quotes a value from the file, because it may be a secret.
"""

import difflib
import inspect
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from mefa._adapters.options import Scale
from mefa._fleet.webhooks import WebhookSettings
from mefa.errors import InvalidInputError, MefaError, UnavailableError

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 7 * 86_400}
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")  # A doubled dollar sign escapes it.
_MAX_FILE_BYTES = 16 * 2**20


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([smhdw])", value.strip())):
        raise ValueError('Give seconds, or a duration such as "90s", "15m", "12h", "1d" or "2w"')
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


type _Duration = Annotated[float, BeforeValidator(_parse_duration), Field(ge=1)]
type _Text = Annotated[str, Field(min_length=1)]


class MonitorEntry(pydantic.BaseModel):
    """One `[[monitor]]` table. Its keys are named after the arguments of `Client.watch`."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    name: _Text
    fingerprint: _Text
    suspect: _Text
    every: _Duration = 86_400
    max_audit_age: _Duration | None = None
    alpha: float | None = None
    max_queries: int | None = None
    probes: bool | None = None
    stop_early: bool | None = None
    allow_power_loss: bool = False
    classes: list[Any] | dict[str, Any] | None = None
    scale: Scale = "probability"
    batch_size: int | None = None
    endpoint: dict[str, Any] = {}  # the arguments of `Endpoint`
    model: dict[str, Any] = {}  # those of a local model's class
    webhook: WebhookSettings | None = None


class _FleetFile(pydantic.BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    monitor: Annotated[list[dict[str, Any]], Field(min_length=1)]
    defaults: dict[str, Any] = {}
    webhook: WebhookSettings | None = None


class ErrorList:
    """Collects the mistakes in a fleet file, so that one run reports all of them."""

    def __init__(self, path: Path) -> None:
        self._path, self._messages = path, list[str]()

    @contextmanager
    def collect(self, location: str) -> Iterator[None]:
        """Record an error of the block under `location`. An outage is not a mistake."""
        try:
            yield
        except UnavailableError:
            raise
        except MefaError as error:
            self._messages.append(f"{location}: {error}")

    def raise_errors(self) -> None:
        """Raise one `FleetFileError` with all the recorded errors, if there are any."""
        if self._messages:
            raise FleetFileError([f"{self._path}, {message}" for message in self._messages])


class FleetFileError(InvalidInputError):
    """A fleet file has mistakes. `messages` has one item for each entry that has any."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(" ".join(messages))
        self.messages = messages


def read_fleet_file(path: Path, errors: ErrorList) -> list[MonitorEntry]:
    """Return the valid entries of `path`, and add the mistakes of the others to `errors`.

    Raises:
        InvalidInputError: The file is not TOML, or has a mistake outside its entries.
    """
    document = _read_toml(path)
    try:
        shared = {key: value for key, value in document.items() if key != "monitor"}
        fleet = _validate_model(_FleetFile, document | _expand_variables(shared))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    entries: dict[str, MonitorEntry] = {}
    for number, table in enumerate(fleet.monitor, 1):
        with errors.collect(describe_entry(table.get("name"), number)):
            values = {"webhook": fleet.webhook} | fleet.defaults | _expand_variables(table)
            entry = _validate_model(MonitorEntry, values)
            if entries.setdefault(entry.name, entry) is not entry:
                raise InvalidInputError("An earlier entry has the same `name`.")
    return list(entries.values())


def describe_entry(name: object, number: int = 0) -> str:
    """Return the words that identify an entry in an error, by its name or else its number."""
    return f"monitor {name!r}" if name else f"monitor number {number}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidInputError(f"{path} is over the limit of {_MAX_FILE_BYTES:,} bytes.")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"Cannot read {path} as TOML: {error}.") from None


def _expand_variables(value: Any) -> Any:
    """Return `value` with each ${NAME} in its strings replaced by that environment variable."""
    if isinstance(value, dict):
        return {key: _expand_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_expand_variables, value))
    return _VARIABLE.sub(_read_variable, value) if isinstance(value, str) else value


def _read_variable(match: re.Match[str]) -> str:
    if match[1]:
        return match[0][1:]
    # A secret that was saved from a file often ends with a newline.
    if not (value := os.environ.get(match[2], "").strip()):
        raise InvalidInputError(f"The environment variable {match[2]} is unset or empty.")
    return value


def _validate_model[M: pydantic.BaseModel](model_type: type[M], values: dict[str, Any]) -> M:
    try:
        return model_type.model_validate(values)
    except pydantic.ValidationError as error:
        messages = [
            _describe_unknown_key(key, model_type.model_fields)
            if problem["type"] == "extra_forbidden"
            else f"`{key}`: {problem['msg'].removeprefix('Value error, ')}."
            for problem in error.errors()
            for key in [".".join(map(str, problem["loc"][:2]))]
        ]
        raise InvalidInputError(" ".join(dict.fromkeys(messages))) from None


def _describe_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    close_matches = difflib.get_close_matches(key, list(known_keys), n=1)
    suggestion = f" Did you mean `{close_matches[0]}`?" if close_matches else ""
    return f"There is no key `{key}`.{suggestion}"


def validate_arguments(
    table_name: str, values: Mapping[str, Any], *classes: Callable[..., Any]
) -> dict[str, Any]:
    """Return `values`, after checking each against the keyword argument of one of `classes`."""
    annotations = {
        f"{table_name}.{name}": parameter.annotation
        for each in classes
        for name, parameter in inspect.signature(each).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    config = ConfigDict(arbitrary_types_allowed=True)
    arguments = {}
    for name, value in values.items():
        if (key := f"{table_name}.{name}") not in annotations:
            raise InvalidInputError(_describe_unknown_key(key, annotations))
        try:
            adapter = pydantic.TypeAdapter[Any](annotations[key], config=config)
            arguments[name] = adapter.validate_python(value)
        except pydantic.ValidationError as error:
            raise InvalidInputError(f"`{key}`: {error.errors()[0]['msg']}.") from None
    return arguments
