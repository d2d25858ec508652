"""A norm that has been put off, and the rotary call that runs it: in one kernel if it can, and else as it was."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_rope import rms_norm_apply
from torch_rope._runtime import compat
from torch_rope._runtime.repeats import repeatable
from torch_rope.integrations import _norms
from torch_rope.integrations.transformers._guard import warn_of_hub_kernel
from torch_rope.integrations.transformers._norm_probe import Norm
from torch_rope.integrations.transformers._recipe import Recipe, is_left_to_the_compiler


class Pending:
    """Stands for `module(x)`. It is no tensor, so any use that was not foreseen raises."""

    def __init__(self, module: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, norm: Norm) -> None:
        self.module, self.x, self.weight, self.norm, self.transposed = module, x, weight, norm, False
        self.heads: torch.Tensor | None = None  # `x` cut into heads, if the norm is across them

    def view(self, *shape: Any) -> Any:
        """Any view but one that cuts each token into heads runs the norm now."""
        if self.x.ndim == 3 and self.heads is None and not self.transposed and self.x.is_contiguous():
            heads = self.x.view(*shape)
            if heads.ndim == 4 and heads.shape[:2] == self.x.shape[:2]:
                self.heads = heads
                return self
        return self.resolved().view(*shape)

    def transpose(self, *_: int) -> "Pending":
        """Only ever of dimensions 1 and 2, and by the sole holder of this object."""
        self.transposed = not self.transposed
        return self

    def resolved(self) -> torch.Tensor:
        out = self.module(self.x) if self.heads is None else self.module(self.x).view(self.heads.shape)
        return out.transpose(1, 2) if self.transposed else out

    def described(self) -> "_Member":
        x, norm = self.x if self.heads is None else self.heads, self.norm
        options = getattr(self.module, norm.eps), norm.zero_centered, self.heads is not None
        return _Member(x, self.weight, self.transposed, options, norm.promotes)


class _Member(NamedTuple):
    """All that the kernel needs of a `Pending`."""

    x: torch.Tensor
    weight: torch.Tensor
    transposed: bool
    options: tuple[float, bool, bool]  # eps, zero_centered and across_heads
    promotes: bool

    def like_result(self) -> torch.Tensor:
        """`x`, with the shape and dtype that the norm's result would have."""
        x = self.x.transpose(1, 2) if self.transposed else self.x
        return x.to(torch.promote_types(x.dtype, self.weight.dtype)) if self.promotes else x


def deferring(norms: Sequence[Norm]) -> Callable[[Any, Any], Any]:
    def defer(module: Any, x: Any) -> Any:
        norm = None if torch.jit.is_tracing() else fusable(module, x, norms)
        return module(x) if norm is None else Pending(module, x, module.weight, norm)

    return defer


def fusable(module: Any, x: Any, norms: Sequence[Norm]) -> Norm | None:
    """The checks are made at each call, since hooks, adapters and sharding may come after the patch."""
    norm = _norms.match(module, "it", norms)
    if isinstance(norm, str):
        warn_of_hub_kernel(module)
        return None
    return norm if _takes(x, module.weight, norm) else None


def _takes(x: Any, weight: Any, norm: Norm) -> bool:
    if type(x) not in compat.PLAIN or x.is_nested or x.dtype not in _norms.DTYPES or x.device != weight.device:
        return False
    if norm.follows_autocast and (x.is_meta or torch.is_autocast_enabled(x.device.type)):
        return False
    return x.ndim in (3, 4) and x.shape[-1] == norm.width


def fusing(recipe: Recipe, original: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """`recipe.replacing`, for a call whose members may be pending."""
    unfused = recipe.replacing(original, backend)

    @repeatable
    def fused(*args: Any, **kwargs: Any) -> Any:
        return run(recipe, args, kwargs, backend)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is Pending and is_left_to_the_compiler(args[0].x, backend):
            return _call(unfused, Pending.resolved, args, kwargs)
        result = _call(fused, Pending.described, *recipe.signature.without_unused(args, kwargs))
        return _call(unfused, Pending.resolved, args, kwargs) if result is None else result

    return rotate


def _call(function: Callable[..., Any], convert: Callable[[Pending], Any], args: Sequence[Any], kwargs: Any) -> Any:
    return function(
        *[convert(value) if type(value) is Pending else value for value in args],
        **{name: convert(value) if type(value) is Pending else value for name, value in kwargs.items()},
    )


def run(recipe: Recipe, args: Sequence[Any], kwargs: dict[str, Any], backend: str) -> Any:
    """The result of the norms and the rotation, or None unless one kernel can compute it."""
    if (bound := recipe.signature.bind(args, kwargs)) is None:
        return None
    members, tables, unsqueeze = bound
    pending, given = [each for each in members if each is not None], tuple([each is not None for each in members])
    if not pending or not all(
        isinstance(each, _Member) and (each.x.ndim == 4 or not each.transposed) for each in pending
    ):
        return None
    if any(each.options != pending[0].options for each in pending):
        return None
    call = recipe.translate([None if each is None else each.like_result() for each in members], tables, unsqueeze)
    if call is None:
        return None
    xs, cos, sin, layout, form = call
    eps, zero_centered, across_heads = pending[0].options
    if across_heads and any(layout != ("bhsd" if each.transposed else "bshd") for each in pending):
        return None  # What the rotation takes for heads is not what the view made.
    rotation = recipe.maths.tables(cos, sin, form)
    options: dict[str, Any] = {"eps": eps, "zero_centered": zero_centered, "across_heads": across_heads}
    outs = rms_norm_apply(xs, [each.weight for each in pending], rotation, **options, layout=layout, backend=backend)
    return recipe.result(outs, given)
