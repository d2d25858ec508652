"""MLA's query: its up-projection, rotation and quantisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops import projection as projection_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._rotation import decode
from shared_specs._spec import RopeSpec
from torch_rope._device import tiling
from torch_rope._ops.mxfp8.op import Mxfp8, Quantize, tracked
from torch_rope._ops.rotate import op as _ops
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import host as _host
from torch_rope._runtime import op as _fusion
from torch_rope._runtime import sharding as _dtensor


@overload
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: None = None,
    layout: str = "bshd",
    backend: str = "auto",
) -> torch.Tensor: ...
@overload
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: str,
    layout: str = "bshd",
    backend: str = "auto",
) -> Mxfp8: ...
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: str | None = None,
    layout: str = "bshd",
    backend: str = "auto",
) -> torch.Tensor | Mxfp8:
    """`x @ weight.T`, cut into heads, rotated and perhaps quantised, in one kernel.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[heads * head_dim, K]`, with the dtype of `x`.
        spec: With `placement="trailing"`.
        quantize: None, `"rowwise"`, `"columnwise"` or `"both"`.

    Returns:
        The query in `layout`, as a tensor or as an `Mxfp8`.
    """
    _arguments.check_tensors(x=x, weight=weight)
    key = mla_kv_rules.mla_key(spec)
    positions = _host.checked(positions, rotate_rules.host_positions, x.device)
    width = projection_rules.check_projection(x, weight, spec, positions, _compat.constant(heads), quantize, layout)
    width = _compat.constant(width)
    (positions,) = _host.all_to_device([positions], x.device)
    _arguments.check_tensors(x=x, positions=positions)
    dims, axis = _layouts.labels(layout), _layouts.token_axis(layout)
    labels = [dims.replace("h", ""), "h."]
    _dtensor.require_whole_blocks("weight", weight, [0], width)

    def on_shards(step: type[_fusion.Step], last: str, tensors: Tensors, count: int) -> Tensors:
        def run(tensors: Tensors, positions: torch.Tensor) -> Tensors:
            return _entry.fused(step, (key, layout, width, last), (*tensors, positions), backend)

        return _dtensor.on_shards(run, tensors, labels, [dims] * count, positions, spec)

    if quantize is None:
        return on_shards(ProjectQ, "", (x, weight), 1)[0]
    if quantize != "rowwise":
        _dtensor.require_whole_blocks("x", x, [axis - (layout == "bhsd")], mxfp8_rules.BLOCK)
    parts = on_shards(ProjectQ, quantize, (x.detach(), weight.detach()), 4 if quantize == "both" else 2)
    anchor = on_shards(_QueryAnchor, backend, (x, weight), 1)[0] if tracked(x, weight) else None
    return Mxfp8(*mxfp8_rules.fields(quantize, parts), axis, x.dtype, anchor)  # type: ignore[call-arg]


@dataclass(frozen=True)
class ProjectQ(_fusion.Step):
    """Takes `x`, `weight` and the positions. `which` is empty if the query is not quantised."""

    name = "mla_project_q"
    key: str
    layout: str
    width: int
    which: str

    @property
    def _quantize(self) -> Quantize:
        return Quantize(self.which, _layouts.token_axis(self.layout))

    def _shape(self, x: torch.Tensor, weight: torch.Tensor) -> tuple[int, ...]:
        return _layouts.query_shape(x.shape, self.layout, weight.shape[0] // self.width, self.width)

    def _chain(self, tensors: Tensors, backend: str) -> Tensors:
        x, weight, *sources = tensors
        query = torch.nn.functional.linear(x, weight).unflatten(-1, (weight.shape[0] // self.width, self.width))
        (query,) = _ops.rotate([query.movedim(-2, self.layout.index("h"))], sources, self.key, self.layout, backend)
        return self._quantize.run([query], backend) if self.which else [query.contiguous()]

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        return self._chain(tensors, _dispatch.PORTABLE)

    def fallback(self, *tensors: torch.Tensor) -> Tensors:
        return self._chain(tensors, "auto")

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        x, rotary_dim = tensors[0], 2 * decode(self.key).pairs
        if x.itemsize != 2:
            return Obstacle("the fused projection takes only bfloat16 and float16")
        if rotary_dim not in tiling.PRODUCT_CHUNKS or self.width % rotary_dim:
            return Obstacle(f"the fused projection needs a rotary_dim in {tiling.PRODUCT_CHUNKS} that divides head_dim")
        if x.shape[-1] % 8 or not x.shape[-1]:
            return Obstacle("the fused projection needs an input width that is a positive multiple of 8")
        return _dispatch.capability_obstacle(x.device, 9)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        shape = self._shape(*tensors[:2])
        return self._quantize.empty(tensors[0], shape) if self.which else [tensors[0].new_empty(shape)]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.projection import kernel as project
        from torch_rope._runtime import launch

        ins = [project.readable(matrix) for matrix in tensors[:2]]
        outs = [out.view(torch.uint8) for out in outs] if self.which else outs
        launch.run(
            project.plan, ins, outs, tensors[2:], self.key, self.layout, self.which, _dispatch.processors(ins[0].device)
        )

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return self._backward(saved, grads, needed, _dispatch.KERNEL)

    def _backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool], backend: str) -> _fusion.Grads:
        x, weight, *sources = saved
        (grad,) = _ops.rotate(grads, sources, decode(self.key).transposed.key, self.layout, backend)
        flat = grad.movedim(self.layout.index("h"), -2).flatten(-2)
        return flat @ weight if needed[0] else None, flat.flatten(0, -2).T @ x.flatten(0, -2) if needed[1] else None


@dataclass(frozen=True)
class _QueryAnchor(_fusion.Anchor):
    """The anchor of a query that was never stored."""

    name = "mla_project_q_anchor"
    key: str
    layout: str
    width: int
    backend: str

    @property
    def _projection(self) -> ProjectQ:
        return ProjectQ(self.key, self.layout, self.width, "")

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        return super().portable(*self._projection.portable(*tensors))

    def _shape(self, *tensors: torch.Tensor) -> Sequence[int]:
        return self._projection._shape(*tensors[:2])

    def unsaved(self) -> int:
        return 0

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return self._projection._backward(saved, grads, needed, self.backend)
