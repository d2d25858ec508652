"""Checks on single Python values, which return the value in its plain built-in type."""

import math
import numbers
from collections.abc import Iterable
from typing import Any


def integer(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if finite(name, value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def normal(name: str, value: Any) -> float:
    if not 2.0**-126 <= positive(name, value) < 2.0**127:
        raise ValueError(f"{name} must be a normal float32 number, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}")
    return value


def entries(name: str, values: Any) -> tuple[Any, ...]:
    """The entries of a sequence, or of a 1-D array of any framework."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, (str, bytes, dict, set, frozenset)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}")
    return tuple(values)


def rotary_dim(value: Any) -> int:
    if integer("rotary_dim", value, least=2) % 2:
        raise ValueError(f"rotary_dim must be even, because channels rotate in pairs; got {value}")
    return int(value)


def per_pair(name: str, values: Any, rotary_dim: int) -> tuple[Any, ...]:
    values = entries(name, values)
    if len(values) != rotary_dim // 2:
        raise ValueError(f"{name} needs one entry per pair ({rotary_dim // 2}), got {len(values)}")
    return values


def axes(values: Any, rotary_dim: int) -> tuple[int, ...]:
    return tuple([integer("axes", axis, least=0) for axis in per_pair("axes", values, rotary_dim)])


def store(frozen: object, **fields: Any) -> None:
    """Sets the checked fields of a frozen dataclass while it is being built."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
