"""`mla.project_q`."""

from typing import Any, overload

import torch

from shared_specs import _layouts
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._ops import projection as projection_rules
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.mxfp8.api import Mxfp8, assembled, refuse_shards
from torch_rope._ops.mxfp8.op import Quantize
from torch_rope._ops.projection.op import Factors, ProjectQ, QueryAnchor
from torch_rope._runtime import arguments, compat, entry, sharding
from torch_rope._runtime.op import flatten
from torch_rope._runtime.repeats import repeatable


@overload
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: None = None,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> torch.Tensor: ...
@overload
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: str,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> Mxfp8: ...
@repeatable
def project_q(
    x: torch.Tensor,
    weight: torch.Tensor,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: str | None = None,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> torch.Tensor | Mxfp8:
    """`x @ weight.T`, cut into heads, rotated and perhaps quantised, in one kernel.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[heads * head_dim, K]`, with the dtype of `x`. Autocast treats both as it does in `F.linear`.
        spec: With `placement="trailing"`.
        quantize: None, `"rowwise"`, `"columnwise"` or `"both"`.
        scale_layout: `"plain"` or `"blocked"`, as in `mxfp8.quantize`.

    Returns:
        The query in `layout`, as a tensor or as an `Mxfp8`.
    """
    arguments.check_tensors(x=x, weight=weight)
    x, weight = arguments.as_for_linear(x), arguments.as_for_linear(weight)
    key = mla_kv_rules.mla_key(spec)
    query = projection_rules.check_projection(x, weight, spec.rotary_dim, heads, quantize, layout, scale_layout)
    width, axis = compat.constant(query.shape[-1]), _layouts.token_axis(layout)
    settings = key, layout, width
    refuse_shards(scale_layout, x=x, weight=weight)
    sharding.require_whole_blocks("weight", weight, [0], width)
    given = Factors(
        x, weight, arguments.sources({"the resulting query": query}, spec, positions, layout, near={"x": x})
    )
    if quantize is None:
        return entry.run(ProjectQ(*settings, ""), given, backend)[0]
    if quantize != "rowwise":
        sharding.require_whole_blocks("x", x, [axis - (layout == "bhsd")], BLOCK)
    parts = entry.run(
        ProjectQ(*settings, quantize, scale_layout),
        Factors(x.detach(), weight.detach(), given.sources.detached()),
        backend,
    )
    zeros = entry.run(QueryAnchor(*settings, backend), given, backend)[0] if anchor.is_needed(*flatten(given)) else None
    return assembled(Quantize(quantize, axis, scale_layout), parts, x.dtype, zeros)
