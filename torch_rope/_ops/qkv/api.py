"""`qkv.split` and `qkv.project`."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from torch_rope._ops.heads.op import Unfinished
from torch_rope._ops.qkv.op.project import Factors, Project
from torch_rope._ops.qkv.op.split import Split
from torch_rope._runtime import arguments, entry, sharding
from torch_rope._runtime.op import flatten, is_tracked
from torch_rope._runtime.repeats import repeatable


@repeatable
def split(
    packed: torch.Tensor,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    norm: QkNorm | None = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Cuts a packed projection into q, k and v, and normalises and rotates q and k, in one pass.

    The backward pass is one pass too, which writes the whole gradient of `packed`.

    Args:
        packed: In `layout` without its heads, such as `[batch, sequence, (heads + 2 * kv_heads) * width]`.
        spec, positions: As in `apply`.
        heads, kv_heads: How many heads of q, and of k or v, `packed` holds.
        norm: Applied to q and k before they rotate.
        order: `"blocked"` is all queries, all keys, then all values. `"grouped"` is Megatron's: for each key head,
            its queries, its key and its value.

    Returns:
        q, k and v in `layout`. v is a view of `packed`.
    """
    key = rotate_rules.rotation_key(spec, False)
    arguments.check_tensors(packed=packed, **qk_norm_rules.present(qkv_rules.norm_weights(norm)))
    packing = qkv_rules.check_packed(packed, spec.rotary_dim, heads, kv_heads, order, layout)
    rotated = qkv_rules.check_members(packed, packing, norm, layout)
    sources = arguments.sources(rotated, spec, positions, layout, near={"packed": packed})
    members = packing.members(norm)
    splits_heads = order == "grouped" and not _members.across_heads(members)
    if splits_heads:
        sharding.require_whole_blocks("packed", packed, [packed.ndim - 1], packing.channels)
    packed = packed if packed.stride(-1) == 1 else packed.contiguous()  # Attention needs v's channels side by side.
    given = Unfinished(packed, _members.weights_of_attention(norm), sources)
    q, k, v = _members.in_order(members, entry.run(Split(key, layout, members, splits_heads), given, backend))
    return q, k, v


@repeatable
def project(
    x: torch.Tensor,
    weight: torch.Tensor | Sequence[torch.Tensor],
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    norm: QkNorm | None = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`split` of `x @ weight.T + bias`, with the norm and the rotation in the product's own kernel.

    `"auto"` takes the framework's product and then `split` wherever those are faster, as for few tokens.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[(heads + 2 * kv_heads) * width, K]` with its heads in `order`, or a tuple of the three for q, k and v.
        bias: Likewise, or None. Weights and biases have the dtype of `x`.
            Autocast treats all three as it does in `F.linear`.
    """
    weights, biases = qkv_rules.factors_by_name(weight, bias)
    arguments.check_tensors(x=x, **weights, **qk_norm_rules.present(biases | qkv_rules.norm_weights(norm)))
    x = arguments.as_for_linear(x)
    weights, biases = [{name: arguments.as_for_linear(each[name]) for name in each} for each in (weights, biases)]
    key = rotate_rules.rotation_key(spec, False)
    product, packing = qkv_rules.check_factors(x, weights, biases, spec.rotary_dim, heads, kv_heads, order, layout)
    rotated = qkv_rules.check_members(product, packing, norm, layout)
    sources = arguments.sources(rotated, spec, positions, layout, near={"x": x})
    matrices = [*weights.values()]
    gains = _members.weights_of_attention(norm)
    given = Factors(x, matrices, _all_or_none([*biases.values()], matrices), gains, sources)

    is_packed = len(weights) == 1
    members = packing.members(norm) if is_packed else qkv_rules.unpacked_members(packing.members(norm))
    splits_heads = (order == "grouped" or not is_packed) and not _members.across_heads(members)
    for name, each in weights.items() if splits_heads else ():
        sharding.require_whole_blocks(name, each, [0], packing.channels if is_packed else packing.width)
    keeps = any(member.needs_source for member in members) and is_tracked(flatten(given))
    q, k, v = entry.run(Project(key, layout, members, splits_heads, keeps), given, backend)[:3]
    return q, k, v


def _all_or_none(biases: Sequence[torch.Tensor | None], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not flatten(biases):
        return []
    return [
        torch.zeros_like(weight[:, 0]) if bias is None else bias for bias, weight in zip(biases, weights, strict=True)
    ]
