"""A request's JSON, read field by field, so that none is ignored by accident."""

import json
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from starlette.requests import ClientDisconnect, Request

from rollout_engine.errors import ArgumentError, ArgumentTypeError
from rollout_engine.server.errors import ApiError, ClientDisconnectedError, bad_field
from rollout_engine.validation import wrong_type

MAX_JSON_DEPTH = 128


class Fields:
    """The fields of a JSON object that nobody has taken yet. A null counts as a missing field."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._path = path
        self._nested: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def full_name(self, name: str) -> str:
        return self._path + name

    def take(
        self, name: str, check: Callable[..., Any] | None = None, *limits: Any, default: Any = None
    ) -> Any:
        """`check` is called as those of `validation` are: with the name, the value and `limits`."""
        if name not in self._values:
            return default
        value = self._values.pop(name)
        try:
            return check(self.full_name(name), value, *limits) if check else value
        except (ArgumentError, ArgumentTypeError) as error:
            raise ApiError(400, str(error), param=self.full_name(name)) from None

    def require(self, name: str, check: Callable[..., Any] | None = None, *limits: Any) -> Any:
        if name not in self._values:
            raise bad_field(self.full_name(name), "is required")
        return self.take(name, check, *limits)

    def nested(self, name: str) -> "Fields":
        """The fields of an object, which may be missing. `finish` covers them too."""
        fields = Fields(self.take(name, mapping, default={}), f"{self.full_name(name)}.")
        self._nested.append(fields)
        return fields

    def refuse(self, name: str, *neutral: Any, hint: str = "") -> None:
        """For a field that we know and cannot obey, unless its value asks for nothing."""
        if name in self._values and (value := self._values.pop(name)) not in neutral:
            reason = f"is not supported with the value {reprlib.repr(value)}"
            raise bad_field(self.full_name(name), f"{reason}; {hint}" if hint else reason)

    def ignore(self, *names: str) -> None:
        """For labels and hints, which no answer depends on."""
        for name in names:
            self._values.pop(name, None)

    def finish(self) -> None:
        """Refuses whatever is left."""
        for name in self._values:
            raise bad_field(self.full_name(name[:80]), "is not a field that this route knows")
        for fields in self._nested:
            fields.finish()


async def read_fields(request: Request) -> Fields:
    """An empty body has no fields."""
    try:
        body = await request.body()
    except ClientDisconnect:
        raise ClientDisconnectedError from None
    values = parse_json("the body", body or b"{}")
    if not isinstance(values, dict):
        raise ApiError(400, "the body must be a JSON object")
    return Fields(values)


async def take_only(request: Request, *parameters: str) -> None:
    """An option in the body, or a misspelt one, would otherwise leave its default in force."""
    for name in request.query_params.keys() - set(parameters):
        raise ApiError(400, f"{name[:80]} is not a parameter that this route knows", name[:80])
    (await read_fields(request)).finish()


def parse_json(name: str, data: bytes) -> Any:
    if _is_too_deep(data):
        raise ArgumentError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        return json.loads(data.decode(), parse_constant=_refuse_constant)
    except ValueError as error:
        raise ArgumentError(f"{name} is not valid JSON: {error}") from None


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    return value


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong_type(name, "an object", value)
    return value


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"it has no {constant}")


_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _is_too_deep(data: bytes) -> bool:
    """Counts brackets outside strings, before the parser or a template recurses into them."""
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    depths = np.cumsum(2 * opening.view(np.int8) - 1, dtype=np.int32)
    return bool(depths.max(initial=0) > MAX_JSON_DEPTH)
