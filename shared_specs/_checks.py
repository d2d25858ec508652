"""Checks on the arrays of any framework, by their types and dtypes."""

import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

# A framework's `readable(name, values, check)`: its own array as it is, and any other as `check(name, values)`.
Readable = Callable[[str, Any, Callable[[str, Any], Any]], Any]


class Unmade(NamedTuple):
    """What the checks need of an array that does not exist yet."""

    shape: tuple[int, ...]
    dtype: Any


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def unpack(x: Any, array_types: tuple[type, ...], noun: str, name: str = "x") -> tuple[Any, ...]:
    """The members of `x`, which is one array or a tuple or list of them."""
    members = tuple(x) if isinstance(x, (tuple, list)) else (x,)
    if not members:
        raise ValueError(f"{name} is empty; pass {noun}, or a tuple of them such as (q, k)")
    for member in members:
        if not isinstance(member, array_types):
            raise TypeError(f"{name} must be {noun}, or a tuple or list of them; got {type(member).__name__}")
    return members


def by_name(members: Sequence[Any], name: str = "x") -> dict[str, Any]:
    """The members of one argument, under the names that a message calls them by."""
    return {name if len(members) == 1 else f"{name}[{at}]": member for at, member in enumerate(members)}


def repack(x: Any, members: Sequence[Any]) -> Any:
    """`members` in the structure of `x`."""
    if isinstance(x, list):
        return list(members)
    if isinstance(x, tuple):
        return type(x)(*members) if hasattr(x, "_fields") else tuple(members)
    return members[0]


def check_arrays(array_types: tuple[type, ...], noun: str, **named: Any) -> None:
    for name, array in named.items():
        if not isinstance(array, array_types):
            raise TypeError(f"{name} must be {noun}, got {type(array).__name__}")


def check_ndarrays(**named: Any) -> None:
    check_arrays((np.ndarray,), "a NumPy array", **named)


def check_float(name: str, array: Any) -> None:
    if dtype_name(array).startswith("complex"):
        raise TypeError(
            f"{name} has dtype {dtype_name(array)}, and a cast would drop its imaginary part. For a complex table, "
            "use apply(x, Tables.from_complex(table)), with x as its real channels"
        )
    if dtype_name(array) not in FLOATS:
        raise TypeError(f"{name} has dtype {dtype_name(array)}; cast it to one of {FLOATS}")


def host_array(name: str, values: Any) -> npt.NDArray[Any]:
    if not isinstance(values, (np.ndarray, list, tuple, range, numbers.Real)):
        raise TypeError(f"{name} must be an array of this framework, a NumPy array or a list; got {values!r:.80}")
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got {values!r:.80}") from error


def check_integers(name: str, array: Any) -> None:
    if dtype_name(array) not in INTEGERS:
        raise TypeError(f"{name} has dtype {dtype_name(array)}; make them as integers")


def host_integers(name: str, values: Any) -> npt.NDArray[Any]:
    array = host_array(name, values)
    array = array if array.size else array.astype(np.int32)  # NumPy takes an empty list for floats.
    check_integers(name, array)
    return array


def check_entries(name: str, array: npt.NDArray[Any], is_valid: Any, rule: str) -> None:
    """Names the first that is not valid."""
    if not is_valid.all():
        at = tuple(np.argwhere(~is_valid)[0].tolist())
        raise ValueError(f"{name}{list(at)} is {array[at]}{rule}")


def warn_if_refused(check: Callable[..., Any], *arguments: Any) -> None:
    """For values in an array that the host happens to see. As on any device, their defect gives NaN, not an error."""
    try:
        check(*arguments)
    except ValueError as error:
        warnings.warn(f"{error}. Until then, the rotation gives NaN.", RuntimeWarning, stacklevel=2)


def check_same_dtype(name: str, array: Any, other_name: str, other: Any) -> None:
    if array.dtype != other.dtype:
        raise TypeError(
            f"{name} has dtype {dtype_name(array)} and {other_name} has {dtype_name(other)}; cast them to one dtype"
        )
