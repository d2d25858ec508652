"""The derivatives of a kernel, from what its op declares. `run` takes an op and its operands to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_rope._runtime import compat
from torch_rope._runtime.op import Backward, Op, Tensors, flatten, owners

_Run = Callable[[Op[Any], Any], Tensors]
_Optional = Sequence[torch.Tensor | None]


def save(ctx: Any, op: Op[Any], tensors: Tensors, outs: Tensors) -> None:
    ctx.op, ctx.owners = op, owners(op.operands(tensors))
    ctx.types = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    saved = [
        # Autograd cannot save a tensor that was made in inference mode.
        (tensor.clone() if tensor.is_inference() else tensor) if op.saves is None or name in op.saves else None
        for name, tensor in zip(ctx.owners, tensors, strict=True)
    ]
    residuals = outs[len(outs) - op.residuals :]
    ctx.save_for_backward(*saved, *residuals)
    ctx.set_materialize_grads(not op.linear)
    if not op.linear:
        ctx.mark_non_differentiable(*residuals)
    elif compat.transforms_active():
        ctx.save_for_forward(*saved)
    else:
        pairs = zip(outs, ctx.needs_input_grad[1:], strict=False)
        ctx.mark_non_differentiable(*[out for out, needed in pairs if not needed])


def backward(ctx: Any, grads: Tensors, run: _Run) -> _Optional:
    """One entry for each tensor."""
    op, count = ctx.op, len(ctx.owners)
    if op.linear:
        return [*_linear(op.transposed(), grads, ctx.saved_tensors, run), *[None] * (count - len(grads))]
    grads, saved = grads[: len(grads) - op.residuals], ctx.saved_tensors
    with compat.without_autocast(grads[0].device):
        if torch.is_grad_enabled() or compat.func_transforms() or any(map(compat.is_legacy_batched, grads)):
            return _portable_backward(ctx, saved[:count], grads)
        needed = frozenset(name for name, wanted in zip(ctx.owners, ctx.needs_input_grad[1:], strict=True) if wanted)
        found = op.backward(Backward(op.operands(saved[:count]), saved[count:], grads, needed))
    by_owner = {name: iter(flatten(found.get(name))) for name in ctx.owners}
    return [next(by_owner[name], None) for name in ctx.owners]


def jvp(ctx: Any, tangents: _Optional, run: _Run) -> tuple[torch.Tensor, ...]:
    found = _linear(ctx.op, tangents[: ctx.owners.count(ctx.owners[0])], ctx.saved_tensors, run)
    return tuple(_or_zeros(found, ctx.types))


def _linear(op: Op[Any], values: _Optional, saved: Tensors, run: _Run) -> _Optional:
    """`op` of each of `values` that is not None."""
    present = flatten(values)
    if not present:
        return values
    given = op.operands([*present, *saved[len(values) :]])
    # The vmap behind `is_grads_batched` cannot be taught an operator.
    if any(map(compat.is_legacy_batched, present)) or op.obstacle(given):
        with compat.without_autocast(present[0].device):
            results = iter(op.portable(given))
    else:
        results = iter(run(op, given))
    return [None if value is None else next(results) for value in values]


def _or_zeros(tensors: _Optional, types: Sequence[Any]) -> list[torch.Tensor]:
    return [
        torch.zeros(shape, dtype=dtype, device=device) if tensor is None else tensor
        for tensor, (shape, dtype, device) in zip(tensors, types, strict=False)
    ]


def _portable_backward(ctx: Any, saved: _Optional, grads: Tensors) -> _Optional:
    """For a backward pass that is itself differentiated or batched. Any value serves for what was not saved."""
    tensors = dict(enumerate(_or_zeros(saved, ctx.types)))
    floats = {at: tensor for at, tensor in tensors.items() if tensor.is_floating_point()}

    def forward(floats: dict[int, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(ctx.op.portable(ctx.op.operands(list((tensors | floats).values()))))[: len(grads)]

    (found,) = torch.func.vjp(forward, floats)[1](tuple(grads))
    return [found.get(at) for at in tensors]
