"""The rotation as autograd, `torch.func` and the compilers see it.

It is linear in x, so its derivative is itself and its backward pass is another rotation: no activation is saved.
`sources` are what the angles come from: the caller's tables if any, then the positions or rows if any.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._backends import choose_and_warn
from shared_specs._rotation import decode
from torch_rope._ops.rotate import portable as _native
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat

Tensors = Sequence[torch.Tensor]


@functools.cache
def launch() -> ModuleType:
    """Imported on first use, because Triton may be missing."""
    from torch_rope._ops.rotate import kernel as rotate

    return rotate


def uses_kernel(xs: Tensors, sources: Tensors, key: str, backend: str) -> bool:
    obstacle = _dispatch.obstacle(xs, sources, key, backend)
    return choose_and_warn(backend, _dispatch.KERNEL, _dispatch.PORTABLE, obstacle) == _dispatch.KERNEL


def rotate(xs: Tensors, sources: Tensors, key: str, layout: str, backend: str) -> Tensors:
    """Rotates checked arguments on the right backend."""
    if uses_kernel(xs, sources, key, backend):
        return kernel(xs, sources, key, layout)
    return _native.rotate(xs, sources, key, layout)


def kernel(xs: Tensors, sources: Tensors, key: str, layout: str) -> Tensors:
    """The kernel by the cheapest route that everything watching the call can follow."""
    sources = [source.detach() if source.requires_grad else source for source in sources]
    if not _compat.transforms_active() or _compat.only_functionalizing():
        if not _compat.has_memory((*xs, *sources)):
            return _rotate_op(list(xs), sources, key, layout)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in xs)):
            return launch().rotate(xs, sources, key, layout)
    return _Rotate.apply(key, layout, len(sources), *sources, *xs)


def save(ctx: Any, sources: Tensors, key: str, layout: str) -> None:
    # Autograd cannot save a tensor that was made in inference mode.
    ctx.save_for_backward(*[source.clone() if source.is_inference() else source for source in sources])
    ctx.key, ctx.layout = key, layout


def _rotate_present(ctx: Any, tensors: Sequence[torch.Tensor | None], key: str) -> list[torch.Tensor | None]:
    present, sources = [tensor for tensor in tensors if tensor is not None], ctx.saved_tensors
    # The vmap behind `is_grads_batched` cannot be taught an operator.
    portable = any(map(_compat.is_legacy_batched, present)) or _dispatch.tables_need_gradients(sources, key)
    rotated = iter((_native.rotate if portable else kernel)(present, sources, key, ctx.layout) if present else ())
    return [None if tensor is None else next(rotated) for tensor in tensors]


def backward(ctx: Any, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    return _rotate_present(ctx, grads, decode(ctx.key).transposed.key)


def _vmap(
    size: int, xs: Tensors, dims: Sequence[int | None], positions: torch.Tensor, at: int | None, key: str, layout: str
) -> list[torch.Tensor]:
    """Folds the mapped dimension into the tokens, and returns it first."""
    xs = [x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(xs, dims, strict=True)]
    positions = positions.expand(size, *positions.shape) if at is None else positions.movedim(at, 0)
    has_axes = bool(decode(key).axes)
    positions = torch.vmap(lambda one: _layouts.align_positions(one, layout, has_axes))(positions).movedim(1, 0)
    head_dim = layout.index("h") + 1
    xs = [x.movedim(head_dim, -2) for x in xs]
    positions = positions.squeeze(head_dim + 1).expand(-1, *xs[0].shape[:-2]).flatten(1)
    outs = kernel([x.flatten(0, -3) for x in xs], [positions.squeeze(0)], key, "thd")
    return [out.reshape(x.shape).movedim(-2, head_dim) for out, x in zip(outs, xs, strict=True)]


class _Rotate(torch.autograd.Function):
    """For eager autograd and `torch.func`, neither of which a library operator serves fully."""

    @staticmethod
    def forward(key: str, layout: str, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The first `count` tensors are the sources, and the rest are the members."""
        run = launch().rotate if _compat.has_memory(tensors) else _rotate_op
        return tuple(run(list(tensors[count:]), list(tensors[:count]), key, layout))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        key, layout, count, *tensors = inputs
        ctx.first_member = 3 + count
        save(ctx, tensors[:count], key, layout)
        ctx.save_for_forward(*tensors[:count])
        ctx.set_materialize_grads(False)
        if _compat.transforms_active():
            ctx.members = [(out.shape, out.dtype) for out in output]
        else:
            needed = ctx.needs_input_grad[ctx.first_member :]
            ctx.mark_non_differentiable(*[out for out, need in zip(output, needed, strict=True) if not need])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return *[None] * ctx.first_member, *backward(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        rotated = _rotate_present(ctx, tangents[ctx.first_member :], ctx.key)
        return tuple(
            torch.zeros(shape, dtype=dtype, device=ctx.saved_tensors[0].device) if tangent is None else tangent
            for tangent, (shape, dtype) in zip(rotated, ctx.members, strict=True)
        )

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], key: str, layout: str, count: int, *tensors: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], int]:
        positions, *xs = tensors  # Under a transform, tables take the portable backend.
        return tuple(_vmap(info.batch_size, xs, dims[4:], positions, dims[3], key, layout)), 0


# Exported programs store this operator's name and arguments, so they can only be added to.
@torch.library.custom_op("rope_kernels::rotate", mutates_args=())
def _rotate_op(xs: list[torch.Tensor], sources: list[torch.Tensor], key: str, layout: str) -> list[torch.Tensor]:
    return list(launch().rotate(xs, sources, key, layout))


def _setup_op(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    _, sources, key, layout = inputs
    if any(table.requires_grad for table in sources[: decode(key).tables]):
        raise ValueError("a table requires grad, but this program was traced with one that did not; trace it again")
    save(ctx, sources, key, layout)


_rotate_op.register_fake(lambda xs, *_: [torch.empty_like(x) for x in xs])
_rotate_op.register_autograd(
    lambda ctx, grads: (backward(ctx, grads), [None] * len(ctx.needs_input_grad[1]), None, None),
    setup_context=_setup_op,
)
