"""Checks of arguments. Each returns the plain Python value, or names what is wrong."""

import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

from rollout_engine.errors import ArgumentError, ArgumentTypeError
from rollout_engine.keyword_hints import unknown_keyword

MAX_INT32 = 2**31 - 1
_Self = TypeVar("_Self", bound="Checked")


@dataclass(frozen=True)
class Checked:
    """Keywords that `__post_init__` replaces by their checked values."""

    def __new__(cls: type[_Self], *arguments: Any, **keywords: Any) -> _Self:
        cls.check_names(keywords, ())  # so that another library's keyword gets a hint
        return super().__new__(cls)

    @classmethod
    def field_names(cls) -> list[str]:
        return list(cls.__dataclass_fields__)

    @classmethod
    def from_keywords(
        cls: type[_Self], keywords: Mapping[str, Any], also_known: Sequence[str] = ()
    ) -> _Self:
        """`also_known` are only for hints."""
        cls.check_names(keywords, also_known)
        return cls(**cls.given(keywords))

    @classmethod
    def given(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """None means the default, as in trainers' configs."""
        return {name: value for name, value in keywords.items() if value is not None}

    @classmethod
    def check_names(cls, names: Iterable[str], also_known: Sequence[str]) -> None:
        known = cls.field_names()
        for name in names:
            if name not in known:
                raise ArgumentTypeError(unknown_keyword(name, [*known, *also_known]))

    def _check(self, name: str, check: Callable[..., Any], *limits: Any, **options: Any) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name), *limits, **options))

    def _check_optional(
        self, name: str, check: Callable[..., Any], *limits: Any, **options: Any
    ) -> None:
        if getattr(self, name) is not None:
            self._check(name, check, *limits, **options)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool):
        raise wrong_type(name, "an integer", value)
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not low <= number <= high:
        raise ArgumentError(f"{name} must be from {low:,} to {high:,}, got {reprlib.repr(number)}")
    return number


def real(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """A number in [low, high], or in (low, high] with `above`. NaN is in neither."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, "a number", value)
    number: Any = value
    if not low <= number <= high or (above and number == low):
        limits = f"above {low:g} and at most" if above else f"from {low:g} to"
        raise ArgumentError(f"{name} must be {limits} {high:g}, got {reprlib.repr(value)}")
    return float(number)


def boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"{name} must be one of {listed}, got {reprlib.repr(value)}")
    return value


def items(name: str, value: Any, limit: int) -> list[Any]:
    """The elements of a list, tuple, set, array or tensor."""
    if not is_list(value):
        raise wrong_type(name, "a list", value)
    if len(value) > limit:
        raise ArgumentError(f"{name} has {len(value):,} items; the limit is {limit:,}")
    return list(value.tolist() if hasattr(value, "tolist") else value)


def token_ids(name: str, value: Any, limit: int) -> tuple[int, ...]:
    ids = items(name, value, limit) if is_list(value) else [value]
    return tuple(integer(f"an id in {name}", token, 0, MAX_INT32) for token in ids)


def one_for_each(name: str, value: Any, count: int, of: str) -> list[Any]:
    if is_list(value) and len(value) != count:
        raise ArgumentError(f"{name} has {len(value)} values for {count} {of}")
    return items(name, value, count)


def is_list(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray) or hasattr(value, "keys"):
        return False
    has_items = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    return has_items and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def wrong_type(name: str, expected: str, value: Any) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {expected}, got {reprlib.repr(value)}")
