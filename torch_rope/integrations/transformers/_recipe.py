"""A foreign rotary function, described as calls of `apply`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from torch_rope import Tables, apply
from torch_rope._runtime.repeats import repeatable

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FEW_ELEMENTS = 2**20  # of q. So few take about as long as a launch.
# The members, cos, sin, the layout, and the other arguments of `Tables`.
_Call = tuple[list[torch.Tensor], torch.Tensor, torch.Tensor, str, dict[str, Any]]


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]  # of the positional parameters
    defaults: tuple[tuple[str, Any], ...]
    members: tuple[str, ...]
    tables: tuple[str, ...]  # cos and sin, or one complex table
    unused: tuple[str, ...] = ()  # optional parameters that the function never reads, such as an old `position_ids`

    def options(self) -> list[str]:
        """The parameters that send a call to the original, if it sets them."""
        known = (*self.members, *self.tables, *self.unused, "unsqueeze_dim")
        return [name for name in self.names if name not in known]

    def without_unused(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The same call, with None for each tensor that is never read."""
        if not self.unused:
            return args, kwargs

        def kept(name: str, value: Any) -> Any:
            return None if name in self.unused and isinstance(value, torch.Tensor) else value

        named = [kept(name, value) for name, value in zip(self.names, args, strict=False)]
        return [*named, *args[len(named) :]], {name: kept(name, value) for name, value in kwargs.items()}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any], Any] | None:
        """The members, the tables and `unsqueeze_dim`. None if another argument has left its default."""
        defaults = dict(self.defaults)
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            return None
        call = {**defaults, **given}
        members = [call.pop(name, None) for name in self.members]
        tables = [call.pop(name, None) for name in self.tables]
        unsqueeze = call.pop("unsqueeze_dim", None)
        for name, value in call.items():
            if name not in defaults or type(value) is not type(defaults[name]) or value != defaults[name]:
                return None
        return members, tables, unsqueeze


@dataclass(frozen=True)
class Shape:
    """One way to call the function."""

    layout: str
    table: str  # a table's dimensions: batch, sequence, 1, and its width
    unsqueeze: int | None
    members: tuple[bool, ...]  # which are given, since some functions take None for k
    partial: bool = False  # whether heads may be wider than the rotation
    prefix: bool = False  # whether leading tokens may have no row, and pass through

    def tokens(self, x: torch.Tensor) -> tuple[int, int]:
        """The batch size and the length."""
        return (1, x.shape[0]) if self.layout == "thd" else (x.shape[0], x.shape[self.layout.index("s")])


@dataclass(frozen=True)
class Maths:
    entries: str  # A table has one for each of the "channels" or "pairs", or only its "first half" counts.
    pairing: str
    negated: bool  # whether the sine is
    placement: str = "leading"
    promotes: bool = False  # whether a wider table widens the result

    def rotary_dim(self, width: int) -> int:
        return 2 * width if self.entries == "pairs" else width

    def tables(self, cos: torch.Tensor, sin: torch.Tensor, form: dict[str, Any]) -> Tables:
        tables = Tables(cos, sin, **form)
        return tables.conjugate() if self.negated else tables


def is_left_to_the_compiler(x: Any, backend: str) -> bool:
    """In a compiled decode step, the compiler folds the rotation into the cache's write, which saves a launch."""
    if not torch.compiler.is_dynamo_compiling() or backend != "auto":
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return isinstance(x, torch.Tensor) and not x.requires_grad and statically_known_true(x.numel() <= _FEW_ELEMENTS)


@dataclass(frozen=True)
class Recipe:
    signature: Signature
    maths: Maths
    shapes: tuple[Shape, ...]
    bare: bool  # whether a lone member comes back by itself, and not in a tuple

    def replacing(self, original: Callable[..., Any], backend: str) -> Callable[..., Any]:
        # In eager decoding, matching a call with its recipe would take as long as the operations that the kernel saves.
        @repeatable
        def on_kernel(*args: Any, **kwargs: Any) -> Any:
            return self.run(args, kwargs, backend)

        def rotate(*args: Any, **kwargs: Any) -> Any:
            if args and is_left_to_the_compiler(args[0], backend):
                return original(*args, **kwargs)
            used, named = self.signature.without_unused(args, kwargs)
            result = on_kernel(*used, **named)
            return original(*args, **kwargs) if result is None else result

        return rotate

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], backend: str) -> Any:
        """The function's result, or None for a call that is unlike those that were probed."""
        bound = self.signature.bind(args, kwargs)
        if bound is None or torch.jit.is_tracing() or (call := self.translate(*bound)) is None:
            return None
        xs, cos, sin, layout, form = call
        outs = apply(xs, self.maths.tables(cos, sin, form), layout=layout, backend=backend)
        return self.result(outs, tuple([x is not None for x in bound[0]]))

    def translate(self, members: list[Any], tables: list[Any], unsqueeze: Any) -> _Call | None:
        """None for a call that is unlike those that were probed."""
        xs, given = [x for x in members if x is not None], tuple([x is not None for x in members])
        if not xs or not all(
            isinstance(each, torch.Tensor) and not hasattr(each, "device_mesh") for each in xs + tables
        ):
            return None
        if len(tables) == 1:
            if not tables[0].is_complex():
                return None
            tables = [tables[0].real, tables[0].imag]
        cos, sin = tables
        if not _alike(xs, cos, sin):
            return None
        for shape in self.shapes:
            if shape.unsqueeze == unsqueeze and shape.members == given and self._fits(shape, xs, cos):
                return self._call(shape, xs, cos, sin)
        return None

    def result(self, outs: Sequence[torch.Tensor], given: tuple[bool, ...]) -> Any:
        if len(outs) == 1 and self.bare:
            return outs[0]
        return (*outs, *[None] * given.count(False))

    def _fits(self, shape: Shape, xs: Sequence[torch.Tensor], table: torch.Tensor) -> bool:
        if table.ndim != len(shape.table) or any(x.ndim != len(shape.layout) for x in xs):
            return False
        rotary_dim, tokens = self.maths.rotary_dim(table.shape[-1]), shape.tokens(xs[0])
        for x in xs:
            wide_enough = x.shape[-1] == rotary_dim or (shape.partial and x.shape[-1] > rotary_dim)
            if not wide_enough or shape.tokens(x) != tokens:
                return False
        for letter, size in zip(shape.table[:-1], table.shape, strict=False):
            if letter == "s" and size != tokens[1] and not (shape.prefix and size < tokens[1]):
                return False
            if letter != "s" and size != 1 and (letter != "b" or size != tokens[0]):
                return False
        return rotary_dim > 0 and rotary_dim % 2 == 0

    def _call(self, shape: Shape, xs: list[torch.Tensor], cos: torch.Tensor, sin: torch.Tensor) -> _Call:
        maths, rotary_dim = self.maths, self.maths.rotary_dim(cos.shape[-1])
        if "1" in shape.table:
            cos, sin = cos.squeeze(shape.table.index("1")), sin.squeeze(shape.table.index("1"))
        if maths.entries == "first half":
            cos, sin = cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]
        if shape.prefix:
            padding = (0, 0, shape.tokens(xs[0])[1] - cos.shape[-2], 0)
            cos, sin = F.pad(cos, padding, value=1.0), F.pad(sin, padding)
        if maths.promotes and xs[0].dtype != cos.dtype:
            xs = [x.to(torch.promote_types(x.dtype, cos.dtype)) for x in xs]
        form = {"rotary_dim": rotary_dim, "pairing": maths.pairing, "placement": maths.placement}
        return xs, cos, sin, shape.layout, form


def _alike(xs: Sequence[torch.Tensor], cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """A learned table is left to the original, which differentiates it."""
    if cos.shape != sin.shape or cos.dtype != sin.dtype or any(x.dtype != xs[0].dtype for x in xs):
        return False
    if any(each.device != cos.device or each.is_nested for each in (*xs, sin)):
        return False
    learned = torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)
    return not learned and cos.dtype in _FLOATS and xs[0].dtype in _FLOATS
