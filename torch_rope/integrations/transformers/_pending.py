"""A norm that has been put off, and the rotary call that runs it: in one kernel if it can, and else as it was."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shared_specs._ops import tables as table_rules
from torch_rope._ops.qk_norm.op import RmsNorm
from torch_rope._ops.rotate import op as _ops
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import repeats as _repeats
from torch_rope.integrations.transformers import _shortcut
from torch_rope.integrations.transformers._norm_probe import Norm
from torch_rope.integrations.transformers._recipe import Recipe

_SERIAL = itertools.count()
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Pending:
    """Stands for `module(x)`. It is no tensor, so any use that was not foreseen raises."""

    def __init__(self, module: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, norm: Norm) -> None:
        self.module, self.x, self.weight, self.norm, self.transposed = module, x, weight, norm, False

    def transpose(self, *_: int) -> "Pending":
        """Only ever of dimensions 1 and 2, and by the sole holder of this object."""
        self.transposed = not self.transposed
        return self

    def arranged(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2) if self.transposed else x

    def member(self) -> torch.Tensor:
        """`x`, with the shape and dtype that the norm's result would have."""
        x = self.arranged(self.x)
        return x.to(torch.promote_types(x.dtype, self.weight.dtype)) if self.norm.promotes else x


def deferring(norms: Sequence[Norm]) -> Callable[[Any, Any], Any]:
    """The checks are made at each call, since hooks, adapters and sharding may come after the patch."""

    def defer(module: Any, x: Any) -> Any:
        for norm in norms:
            if _is_as_probed(module, norm) and _takes(x, weight := module.weight, norm):
                return Pending(module, x, weight, norm)
        return module(x)

    return defer


def _is_as_probed(module: Any, norm: Norm) -> bool:
    if type(module) is not norm.cls or _compat.is_hooked(module):
        return False
    own = module.__dict__
    for name, method in norm.methods:
        if name in own or getattr(norm.cls, name) is not method:
            return False
    return all(name in own and own[name] == value for name, value in norm.settings)


def _takes(x: Any, weight: Any, norm: Norm) -> bool:
    if type(x) not in _PLAIN or type(weight) not in _PLAIN or x.is_nested or torch.jit.is_tracing():
        return False
    if x.dtype not in _DTYPES or weight.dtype not in _DTYPES or x.device != weight.device:
        return False
    if norm.follows_autocast and (x.is_meta or torch.is_autocast_enabled(x.device.type)):
        return False
    return x.ndim in (3, 4) and x.shape[-1] == norm.width and weight.shape == (norm.width,)


def fusing(recipe: Recipe, original: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """`recipe.replacing`, for a call whose members may be pending."""
    name, unfused = f"fusion {next(_SERIAL)}", recipe.replacing(original, backend)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        signature = None if torch.compiler.is_compiling() else _signature(name, args, kwargs, backend)
        if signature is not None and (repeat := _repeats.recall(signature)) is not None:
            return repeat(*args, *kwargs.values())
        result = run(recipe, args, kwargs, backend, signature)
        if result is not None:
            return result
        return unfused(*map(_resolved, args), **{name: _resolved(value) for name, value in kwargs.items()})

    return rotate


def _resolved(value: Any) -> Any:
    return value.arranged(value.module(value.x)) if isinstance(value, Pending) else value


def _signature(name: str, args: Sequence[Any], kwargs: dict[str, Any], backend: str) -> Hashable:
    values: list[Any] = []
    norms: list[Any] = []
    for value in (*args, *kwargs.values()):
        if type(value) is Pending:
            values += value.x, value.weight, value.transposed
            norms += value.norm.eps, value.norm.zero_centered, value.norm.promotes
        else:
            values.append(value)
    found = _shortcut.signature(name, values, {}, backend) if norms else None
    return found and (found, *kwargs, *norms)


def run(recipe: Recipe, args: Sequence[Any], kwargs: dict[str, Any], backend: str, signature: Hashable) -> Any:
    """The result of the norms and the rotation, or None unless one kernel can compute it."""
    if (bound := recipe.signature.bind(args, kwargs)) is None:
        return None
    members, tables, unsqueeze = bound
    pending, given = [each for each in members if each is not None], tuple([each is not None for each in members])
    if not pending or not all(
        isinstance(each, Pending) and (each.x.ndim == 4 or not each.transposed) for each in pending
    ):
        return None
    eps, zero_centered = pending[0].norm.eps, pending[0].norm.zero_centered
    if any(each.norm.eps != eps or each.norm.zero_centered != zero_centered for each in pending):
        return None
    call = recipe.translate([None if each is None else each.member() for each in members], tables, unsqueeze)
    if call is None:
        return None
    (xs, cos, sin), options = call
    form = (options["pairing"], options["placement"], 1.0, None, options["inverse"])
    key, _ = table_rules.rotation_key(2, _compat.constant(options["rotary_dim"]), *form)
    settings = (key, options["layout"], len(xs), _compat.constant(eps), zero_centered)
    outs = _entry.fused(RmsNorm, settings, (*xs, *[each.weight for each in pending], cos, sin), backend)
    as_given = cos is tables[0] and all(x.dtype == each.x.dtype for x, each in zip(xs, pending, strict=True))
    if signature is not None and as_given and sin is tables[1] and _ops.uses_kernel(xs, tables, key, backend):
        names = [*recipe.signature.names[: len(args)], *kwargs]
        used = [*itertools.compress(recipe.signature.members, given), *recipe.signature.tables]
        _repeats.remember(signature, _repeating(recipe, RmsNorm(*settings), list(map(names.index, used)), given))
    return recipe.result(outs, given)


def _repeating(recipe: Recipe, step: RmsNorm, places: list[int], given: tuple[bool, ...]) -> Callable[..., Any]:
    """Takes a call with the same signature straight to its launch."""
    *members, at_cos, at_sin = places

    def repeat(*values: Any) -> Any:
        xs = [values[at].arranged(values[at].x) for at in members]
        tensors = (*xs, *[values[at].weight for at in members], values[at_cos], values[at_sin])
        outs = step.outputs(*tensors)
        step.launch(tensors, outs)
        return recipe.result(outs, given)

    return repeat
