"""Typed access to one level of a config. Errors name the key, and null counts as absent."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from shared_specs._hf.files import as_mapping

_Value = TypeVar("_Value")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, str)) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _positive(value: Any) -> float:
    if _number(value) <= 0:
        raise ValueError
    return _number(value)


def _whole(value: Any) -> int:
    if not _number(value).is_integer() or _number(value) < 0:
        raise ValueError
    return int(_number(value))


def _flag(value: Any) -> bool:
    return {"true": True, "false": False, True: True, False: False}[value.lower() if isinstance(value, str) else value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def _list_of(convert: Callable[[Any], _Value]) -> Callable[[Any], list[_Value]]:
    def converted(values: Any) -> list[_Value]:
        if not isinstance(values, (list, tuple)):
            raise ValueError
        return [convert(value) for value in values]

    return converted


_KINDS: dict[str, Callable[[Any], Any]] = {
    "a number": _number,
    "a positive number": _positive,
    "a positive integer": lambda value: _whole(_positive(value)),
    "true or false": _flag,
    "a string": _text,
    "a list of positive numbers": _list_of(_positive),
    "a list of whole numbers": _list_of(_whole),
    "a list of strings": _list_of(_text),
}
NUMBER, POSITIVE, COUNT, FLAG, TEXT, POSITIVES, WHOLES, TEXTS = _KINDS


@dataclass(frozen=True)
class Section:
    values: Mapping[str, Any]
    prefix: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that are left out
    log: dict[str, Any] = field(default_factory=dict)  # every value that was read, shared with the children

    def name(self, key: str) -> str:
        return f"{self.prefix}{key}"

    def get(self, key: str, kind: str) -> Any:
        value = self.values.get(key, self.defaults.get(key))
        if value is None:
            return None
        try:
            value = _KINDS[kind](value)
        except (ValueError, KeyError, TypeError, OverflowError):
            raise self.error(key, f"must be {kind}, got {reprlib.repr(value)}") from None
        self.log[self.name(key) if key in self.values else f"{self.name(key)} (left out)"] = value
        return value

    def require(self, key: str, kind: str) -> Any:
        if (value := self.get(key, kind)) is None:
            raise self.error(key, f"is missing; add it, as {kind}")
        return value

    def child(self, key: str) -> "Section | None":
        value = self.values.get(key)
        if value is None:
            return None
        if (mapping := as_mapping(value)) is None:
            raise self.error(key, f"must be an object, got {reprlib.repr(value)}")
        return self.made(key, mapping)

    def made(self, key: str, values: Mapping[str, Any]) -> "Section":
        return replace(self, values=values, prefix=f"{self.name(key)}.", defaults={})

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"the config's {self.name(key):.200} {problem}")
