"""QK-norm and the rotation in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from shared_specs import _checks, _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._rotation import decode
from shared_specs._spec import RopeSpec
from torch_rope._device import tiling
from torch_rope._ops.rotate import portable as _native
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import host as _host
from torch_rope._runtime import op as _fusion
from torch_rope._runtime import sharding as _dtensor

_Tensors = TypeVar("_Tensors", bound=torch.Tensor | Sequence[torch.Tensor])


def rms_norm_apply(
    x: _Tensors,
    weight: torch.Tensor | Sequence[torch.Tensor],
    spec: RopeSpec,
    positions: Any,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    layout: str = "bshd",
    backend: str = "auto",
) -> _Tensors:
    """Normalises each head by its root mean square, multiplies it by `weight`, and rotates it as `apply` does.

    Args:
        weight: One `[width]` tensor for each member of `x`, of any float dtype.
        eps: Added to the mean square.
        zero_centered: Multiplies by `1 + weight`, as Gemma does.
    """
    key = rotate_rules.rotation_key(spec, False)
    xs, sources = _arguments.with_positions(x, spec, positions, layout)
    weights = qk_norm_rules.norm_weights(weight, xs, (torch.Tensor,), "a torch.Tensor")
    _arguments.check_tensors(x=xs[0], **{f"weight[{index}]": each for index, each in enumerate(weights)})
    options = qk_norm_rules.norm_options(_compat.constant(eps), zero_centered)
    (positions,) = _host.all_to_device(sources, xs[0].device)

    def run(tensors: Tensors, positions: torch.Tensor) -> Tensors:
        return _entry.fused(RmsNorm, (key, layout, len(tensors) // 2, *options), (*tensors, positions), backend)

    if not _dtensor.among((*xs, *weights, positions)):
        return cast(_Tensors, _checks.repack(x, run((*xs, *weights), positions)))
    dims = _layouts.labels(layout)
    outs = [
        _dtensor.on_shards(run, pair, [dims, "."], [dims], positions, spec)[0] for pair in zip(xs, weights, strict=True)
    ]
    return cast(_Tensors, _checks.repack(x, outs))


@dataclass(frozen=True)
class RmsNorm(_fusion.Step):
    """Takes the members, their weights and the sources."""

    name = "rms_norm"
    key: str
    layout: str
    count: int
    eps: float
    zero_centered: bool

    def _parts(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        return tensors[: self.count], tensors[self.count : 2 * self.count], tensors[2 * self.count :]

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        xs, weights, sources = self._parts(tensors)
        normalised = []
        for x, weight in zip(xs, weights, strict=True):
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            gain = weight.to(wide.dtype) + 1 if self.zero_centered else weight.to(wide.dtype)
            normalised.append(wide / torch.sqrt(wide.square().mean(-1, keepdim=True) + self.eps) * gain)
        rotated = _native.rotate(normalised, sources, self.key, self.layout)
        return [out.to(x.dtype) for out, x in zip(rotated, xs, strict=True)]

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        xs, _, sources = self._parts(tensors)
        if max(x.shape[-1] for x in xs) > tiling.MAX_NORM_WIDTH:
            return Obstacle(f"the kernel normalises heads of at most {tiling.MAX_NORM_WIDTH} channels")
        return _dispatch.tensor_obstacle(xs, sources, self.key)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [torch.empty_like(x) for x in tensors[: self.count]]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        xs, weights, sources = self._parts(tensors)
        self._launch(xs, weights, (), outs, sources)

    def _launch(self, xs: Tensors, weights: Tensors, grads: Tensors, outs: Tensors, sources: Tensors) -> None:
        from torch_rope._ops.qk_norm import kernel as norm
        from torch_rope._runtime import launch

        ins = (*xs, *[weight.contiguous() for weight in weights], *grads)
        launch.run(norm.plan, ins, outs, sources, self.key, self.layout, self.count, self.eps, self.zero_centered)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        key = decode(self.key).transposed.key
        return _RmsNormBackward(key, self.layout, self.count, self.eps, self.zero_centered)(*grads, *saved)


class _RmsNormBackward(RmsNorm):
    """Takes the gradients first. Each program sums its own share of a weight's gradient, so no order is left open."""

    name = "rms_norm_backward"

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        xs, weights, _ = self._parts(tensors[self.count :])
        return [*map(torch.empty_like, xs), *[weight.new_empty(weight.shape) for weight in weights]]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._device import reduce as sums
        from torch_rope._ops.qk_norm import kernel as norm
        from torch_rope._runtime import launch

        xs, weights, sources = self._parts(tensors[self.count :])
        partials = norm.partials(xs, self.key, self.layout)
        self._launch(xs, weights, tensors[: self.count], (*outs[: self.count], *partials), sources)
        launch.run(sums.plan, partials, outs[self.count :], ())
