"""`inplace=True`. Everything that can refuse the call does so before the first write."""

from collections.abc import Callable
from typing import Any

import torch

from shared_specs._ops.tables import NAMES
from shared_specs._rotation import decode
from torch_rope._ops.rotate import op as _ops
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import overlap as _overlap


def rotate(xs: Tensors, sources: Tensors, key: str, layout: str, backend: str) -> None:
    rotation = decode(key)
    use_kernel = _ops.uses_kernel(xs, sources, key, backend)
    real = _compat.has_addresses((*xs, *sources))
    _overlap.refuse(xs, dict(zip(NAMES[rotation.tables], sources, strict=False)), real)
    if real and _is_read_only(xs):
        raise ValueError("x was made in inference mode, so inplace=True cannot write to it outside; clone it first")
    # A compiler turns the write into a new value, so nothing that autograd saved can change.
    if _is_unwatched() and not torch.compiler.is_compiling():
        raise ValueError(
            "under non-reentrant checkpointing or other saved-tensor hooks, autograd cannot notice that "
            "inplace=True has overwritten a value that it needs; use inplace=False"
        )
    tracked = [x for x in xs if x.requires_grad] if torch.is_grad_enabled() else []
    if real and not _compat.transforms_active():
        for x in tracked:
            try:
                _Overwritten.apply(x, None, key, layout)
            except RuntimeError as error:
                raise ValueError(f"autograd does not allow inplace=True on x, so use inplace=False: {error}") from error

    direct = _compat.has_memory((*xs, *sources)) and not _compat.transforms_active()
    if direct and use_kernel and not any(x.is_neg() for x in xs):
        for x in tracked:
            _Overwritten.apply(x, [source.detach() for source in sources], key, layout)
        _ops.launch().rotate(xs, sources, key, layout, True)
        torch.autograd.graph.increment_version([x for x in xs if not (tracked and x.requires_grad)])
        return
    windows = [(rotation.start(x.shape[-1]), 2 * rotation.pairs) for x in xs]
    inner = [x.narrow(-1, *window) for x, window in zip(xs, windows, strict=True)]
    if _dispatch.tables_need_gradients(sources, key):
        inner = [x.clone() for x in inner]  # Those gradients need the values that are about to be overwritten.
    for x, window, rotated in zip(xs, windows, _ops.rotate(inner, sources, key, layout, backend), strict=True):
        x.narrow(-1, *window).copy_(rotated)


def repeater(launcher: Callable[..., None], xs: Tensors, sources: Tensors) -> Callable[[Tensors, Tensors], bool]:
    """For later calls with the same `_repeats.signature`. It does nothing, and says so, if `rotate` would refuse."""
    overlap = _overlap.detector(xs, sources)

    def repeat(xs: Tensors, sources: Tensors) -> bool:
        if _is_read_only(xs) or _is_unwatched() or overlap((*xs, *sources)):
            return False
        launcher(xs, xs, sources)
        torch.autograd.graph.increment_version(xs)
        return True

    return repeat


def _is_read_only(xs: Tensors) -> bool:
    return not torch.is_inference_mode_enabled() and any(x.is_inference() for x in xs)


def _is_unwatched() -> bool:
    return torch.is_grad_enabled() and _compat.saved_tensors_are_hooked()


class _Overwritten(torch.autograd.Function):
    """Tells autograd that x is about to be rotated. Without sources it only asks whether that is allowed.

    One function cannot mark two views, so each member gets its own and the launch follows them all.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sources: Tensors | None, key: str, layout: str) -> torch.Tensor:
        ctx.mark_dirty(x)
        if sources is not None:
            _ops.save(ctx, sources, key, layout)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _ops.backward(ctx, [grad])[0] if hasattr(ctx, "key") else grad, None, None, None
