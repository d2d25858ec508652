"""An op and the structure of its operands, for whatever carries tensors as one flat list: autograd and operators.

Compiled and exported programs hold both as text, with everything by name, and each tensor as its place in that list:

    rotate(key='...', layout='thd')(x=(0, 1), sources=Sources(angles=None, cos=None, sin=None, rows=None, positions=2))
"""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from shared_specs._members import Member, Row, Window
from shared_specs._qk_norm import Options
from torch_rope._runtime import compat
from torch_rope._runtime.op import OPS, Op, flatten, mapped, with_tensors
from torch_rope._runtime.sources import Sources

_VALUES = {kind.__name__: kind for kind in (Member, Options, Row, Sources, Window)}  # all that a text may build


class Call(NamedTuple):
    op: Op[Any]
    places: Any  # the operands, with each tensor's index in place of the tensor

    @classmethod
    def of(cls, op: Op[Any], given: Any) -> "Call":
        """For the list that `flatten` makes."""
        return cls(op, _places(given))

    def operands(self, tensors: Sequence[Any]) -> Any:
        return mapped(tensors.__getitem__, self.places)


def _places(given: Any) -> Any:
    return with_tensors(given, range(len(flatten(given))))


def text(op: Op[Any], given: Any) -> str:
    """Dynamo traces this."""
    settings = [(field.name, getattr(op, field.name)) for field in dataclasses.fields(op)]  # type: ignore[arg-type]
    operands = list(zip(given._fields, _places(given), strict=True))
    return f"{op.name}({_keywords(settings)})({_keywords(operands)})"


def _keywords(named: Sequence[tuple[str, Any]]) -> str:
    return ", ".join([f"{name}={mapped(_plain, value)!r}" for name, value in named])


def _plain(value: Any) -> Any:
    """A caller's string may be of a subclass, with another `repr`. Dynamo makes even a default float symbolic."""
    return str(value) if isinstance(value, str) else compat.constant(value)


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Call:
    """The text is parsed, and never run."""
    operands: Any = ast.parse(text, mode="eval").body
    settings = operands.func
    try:
        op = _built(OPS[settings.func.id], settings)
        return Call(op, _built(op.takes, operands))
    except (KeyError, TypeError) as error:
        raise ValueError(f"this program was exported by a later rope-kernels, so upgrade it: {error}") from error


def _built(kind: Any, call: ast.Call) -> Any:
    return kind(**{str(keyword.arg): _value(keyword.value) for keyword in call.keywords})


def _value(node: Any) -> Any:
    if isinstance(node, ast.Call):
        return _built(_VALUES[node.func.id], node)  # type: ignore[attr-defined]
    return tuple(map(_value, node.elts)) if isinstance(node, ast.Tuple) else ast.literal_eval(node)
