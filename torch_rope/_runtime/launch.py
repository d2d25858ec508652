"""Launching a kernel with little work on the host.

A kernel's first arguments are its inputs and its outputs, as tuples. If it rotates, the sources of its angles and the
rotation's constants follow. Its plan works out all the others from the tensors' geometry, once.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

import torch

from torch_rope._runtime import compat as _compat
from torch_rope._runtime import frequencies as _tables

# A tensor's shape, strides and dtype, and whether its address is a multiple of 16.
_Geometry = tuple[torch.Size, tuple[int, ...], torch.dtype, bool]
Tensors = Sequence[torch.Tensor]

_MAX_PROGRAMS = 2**31 - 1


class _Constant(dict[str, Any]):
    """A frozen dataclass's fields. If a program sets a compile hook, Triton writes each constant as JSON."""

    def __init__(self, fields: Any) -> None:
        super().__init__(asdict(fields))
        vars(self).update(vars(fields))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@dataclass
class Launcher:
    """A kernel with every argument bound but its tensors."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, int]  # for Triton's compiler
    key: str | None = None  # of the rotation
    describe: Callable[[Tensors], tuple[Any, ...]] | None = None  # What it returns takes the place of the inputs.
    _compiled: Any = None

    def __post_init__(self) -> None:
        if self.programs > _MAX_PROGRAMS:
            raise ValueError("the call needs more than 2**31 thread blocks; make it in parts")
        self.arguments = tuple([_Constant(each) if is_dataclass(each) else each for each in self.arguments])

    def bind(self, ins: Tensors, outs: Tensors, sources: Tensors, stream: int | None) -> tuple[Any, ...]:
        angles = () if self.key is None else (sources, _tables.lookup(self.key, outs[0].device, stream))
        return *((ins,) if self.describe is None else self.describe(ins)), outs, *angles, *self.arguments

    def __call__(self, ins: Tensors, outs: Tensors, sources: Tensors) -> None:
        """Triton takes only tuples."""
        if not self.programs:
            return
        stream = None
        if ins[0].is_cuda:
            if (device := ins[0].get_device()) != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return self(ins, outs, sources)
            stream = _compat.current_stream(device)
        arguments = self.bind(ins, outs, sources, stream)
        if self._compiled is not None:
            self._compiled(*arguments, stream=stream)
            return
        # Triton's own dispatch takes longer than a decode step's kernel, so only the first call goes through it.
        grid = (self.programs, 1, 1)
        compiled = self.kernel[grid](*arguments, **self.options)
        if compiled is not None:  # The interpreter compiles nothing.
            self._compiled = compiled[grid]


Plan = Callable[..., Launcher]  # of inputs, outputs and sources that have no memory, and then of settings


def _geometries(tensors: Tensors) -> tuple[_Geometry, ...]:
    return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors])


def resolved(tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """torch can negate a tensor lazily, and then its memory holds the opposite values."""
    return tuple([tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors])


@functools.lru_cache(maxsize=4096)
def _planned(plan: Plan, groups: Sequence[Sequence[_Geometry]], settings: Sequence[Hashable], device: int) -> Launcher:
    """`device` is in the cache's key because a compiled kernel is loaded on one device."""
    stand_ins = (
        [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype, _ in group]
        for group in groups
    )
    return plan(*stand_ins, *settings)


def prepared(plan: Plan, ins: Tensors, outs: Tensors, sources: Tensors, *settings: Hashable) -> Launcher:
    return _planned(plan, (_geometries(ins), _geometries(outs), _geometries(sources)), settings, ins[0].get_device())


def run(plan: Plan, ins: Tensors, outs: Tensors, sources: Tensors, *settings: Hashable) -> None:
    ins, outs, sources = resolved(ins), tuple(outs), resolved(sources)
    prepared(plan, ins, outs, sources, *settings)(ins, outs, sources)
