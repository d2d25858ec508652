"""What the fused operations share: dispatch, autograd, and their place in compiled and exported programs.

An operation is a `Step`: a frozen dataclass of settings, whose methods take the tensors. Its backward pass is made of
other steps and plain torch. Programs hold a step as text: its class's `name`, and its fields in order.
"""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from shared_specs._backends import Obstacle, choose_and_warn
from torch_rope._ops.rotate import portable as _native
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat

Grads = Sequence[torch.Tensor | None]

_STEPS: dict[str, type["Step"]] = {}


class Step:
    name: ClassVar[str]
    residuals: ClassVar[int] = 0  # how many of the last results have no gradient, and are saved for the backward pass

    def __init_subclass__(cls) -> None:
        _STEPS[cls.name] = cls

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        """The results, in plain differentiable torch."""
        raise NotImplementedError

    def fallback(self, *tensors: torch.Tensor) -> Tensors:
        """What `backend="auto"` runs when the kernel cannot."""
        return self.portable(*tensors)

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return None

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """New tensors for the kernel to fill."""
        raise NotImplementedError

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        raise NotImplementedError

    def unsaved(self) -> int:
        """How many of the first tensors the backward pass does without."""
        return 0

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Grads:
        """The gradients of the first tensors. `saved` is the other tensors, and then the residuals."""
        raise NotImplementedError

    @functools.cached_property
    def text(self) -> str:
        return encode(type(self), *dataclasses.astuple(self))  # type: ignore[call-overload]

    def run(self, tensors: Tensors, backend: str) -> Tensors:
        obstacle = _dispatch.device_obstacle(tensors[0].device, backend == _dispatch.KERNEL) or self.obstacle(*tensors)
        if obstacle is None and _compat.transforms_active() and not _compat.only_functionalizing():
            obstacle = Obstacle("the fused kernels cannot run under torch.func or forward-mode differentiation")
        if choose_and_warn(backend, _dispatch.KERNEL, _dispatch.PORTABLE, obstacle) == _dispatch.KERNEL:
            return self(*tensors)
        with _native.without_autocast(tensors[0].device):
            return (self.fallback if backend == "auto" else self.portable)(*tensors)

    def __call__(self, *tensors: torch.Tensor) -> Tensors:
        """The kernel, by the cheapest route that everything watching the call can follow."""
        if not _compat.has_memory(tensors):
            outs = _fused_op(list(tensors), self.text)
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            outs = _Fused.apply(self, *tensors)
        else:
            outs = _launched(self, tensors)
        return outs


@dataclasses.dataclass(frozen=True)
class Anchor(Step):
    """Negative zeros, whose sum with any value is that value. They take no memory, and pass their gradient to `x`."""

    name = "anchor"

    def run(self, tensors: Tensors, backend: str) -> Tensors:
        return self.portable(*tensors) if _compat.transforms_active() else self(*tensors)

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        finite = torch.where(tensors[0].isfinite(), tensors[0], 0)
        return [-(finite.detach() - finite)]

    def _shape(self, *tensors: torch.Tensor) -> Sequence[int]:
        return tensors[0].shape

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        shape = self._shape(*tensors)
        return [tensors[0].new_empty_strided(shape, [0] * len(shape))]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        outs[0][(slice(1),) * outs[0].ndim].fill_(-0.0)

    def unsaved(self) -> int:
        return 1

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Grads:
        return grads


def encode(step: type[Step], *settings: str | int | float | bool) -> str:
    return ", ".join([repr(str(value) if isinstance(value, str) else value) for value in (step.name, *settings)])


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Step:
    name, *settings = ast.literal_eval(f"({text},)")
    return _STEPS[name](*settings)


def run(tensors: Tensors, text: str, backend: str) -> list[torch.Tensor]:
    """Runs a step on checked arguments, on the right backend."""
    return list(decode(text).run(tensors, backend))


def _launched(step: Step, tensors: Tensors) -> list[torch.Tensor]:
    outs = step.outputs(*tensors)
    step.launch(tensors, outs)
    return outs


def _save(ctx: Any, step: Step, tensors: Tensors, outs: Tensors) -> None:
    residuals = outs[len(outs) - step.residuals :]
    ctx.step, ctx.count, ctx.results = step, len(tensors), len(outs) - step.residuals
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.unsaved = [(tensor.shape, tensor.dtype) for tensor in tensors[: step.unsaved()]]
    # Autograd cannot save a tensor that was made in inference mode.
    kept = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors[step.unsaved() :]]
    ctx.save_for_backward(*kept, *residuals)
    ctx.mark_non_differentiable(*residuals)


def _backward(ctx: Any, grads: Tensors) -> list[torch.Tensor | None]:
    grads, saved = grads[: ctx.results], ctx.saved_tensors
    with _native.without_autocast(grads[0].device):
        if torch.is_grad_enabled() or _compat.func_transforms() or any(map(_compat.is_legacy_batched, grads)):
            found = _portable_backward(ctx, saved, grads)
        else:
            found = ctx.step.backward(saved, grads, ctx.needed)
    return [*found, *[None] * (ctx.count - len(found))]


def _portable_backward(ctx: Any, saved: Tensors, grads: Tensors) -> Grads:
    """For a backward pass that is itself differentiated or batched. A step is linear in what it does not save."""
    zeros = [torch.zeros(shape, dtype=dtype, device=grads[0].device) for shape, dtype in ctx.unsaved]
    tensors = [*zeros, *saved][: ctx.count]
    floats = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point()]

    def forward(*values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(floats, values, strict=True))
        return tuple(ctx.step.portable(*[given.get(index, tensor) for index, tensor in enumerate(tensors)]))[
            : ctx.results
        ]

    found = dict(zip(floats, torch.func.vjp(forward, *[tensors[at] for at in floats])[1](tuple(grads)), strict=True))
    return [found.get(index) for index in range(ctx.count)]


class _Fused(torch.autograd.Function):
    """For eager autograd, where it takes less time on the host than the operator does."""

    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outs = _launched(step, tensors)
        _save(ctx, step, tensors, outs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_backward(ctx, grads)


# Exported programs store this operator's name and arguments, and each step's name and fields.
@torch.library.custom_op("rope_kernels::fused", mutates_args=())
def _fused_op(tensors: list[torch.Tensor], step: str) -> list[torch.Tensor]:
    return _launched(decode(step), tensors)


_fused_op.register_fake(lambda tensors, step: decode(step).outputs(*tensors))
_fused_op.register_autograd(
    lambda ctx, grads: (_backward(ctx, grads), None),
    setup_context=lambda ctx, inputs, output: _save(ctx, decode(inputs[1]), inputs[0], output),
)
