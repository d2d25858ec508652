"""`qkv.split` and `qkv.project`."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _members
from shared_specs._members import Members
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from torch_rope._ops.heads.op import Unfinished
from torch_rope._ops.heads.packing import with_copies
from torch_rope._ops.qkv.op.project import Factors, Project
from torch_rope._ops.qkv.op.split import Split
from torch_rope._runtime import arguments, entry, sharding
from torch_rope._runtime.op import flatten, is_tracked
from torch_rope._runtime.repeats import repeatable


@repeatable
def split(
    packed: torch.Tensor,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int | None = None,
    v_dim: int | None = None,
    gate: str | None = None,
    k_is_v: bool = False,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, ...]:
    """Cuts a packed projection into q, k and v, and normalises and rotates q and k, in one pass.

    The backward pass is one pass too, which writes the whole gradient of `packed`.

    Args:
        packed: In `layout` without its heads, such as `[batch, sequence, (heads + 2 * kv_heads) * width]`.
        spec, positions: As in `apply`, or None for no rotation.
        heads, kv_heads: How many heads of q, and of k or v, `packed` holds.
        head_dim, v_dim: The width of a head of q and k, which is otherwise inferred, and that of v if it differs.
        gate: `"per_head"` if a gate follows each query, or `"per_group"` if a group's gates follow all its queries.
        k_is_v: `packed` has no values, and v is k as it is before its own steps.
        norm: Applied to q and k before they rotate.
        q_factor: Multiplies q after it rotates: a number, or an entry for each token. It has no gradient.
        order: `"blocked"` is all queries, all keys, then all values. `"grouped"` is Megatron's: for each key head,
            its queries, its key and its value.

    Returns:
        q, k and v in `layout`, and then any gate. Those that take no step are views of `packed`, where they can be.
    """
    key = rotate_rules.rotation_key(spec, False, optional=True)
    arguments.check_tensors(packed=packed, **qk_norm_rules.present(qkv_rules.norm_weights(norm)))
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    packing = qkv_rules.check_packed(packed, spec, sizes, layout)
    rotated = qkv_rules.check_members(packed, packing, norm, layout)
    steps, sources = arguments.attention(rotated, spec, positions, norm, q_factor, layout, {"packed": packed})
    members = with_copies(packing.members(steps), order == "grouped")
    splits_heads = order == "grouped" and not _members.across_heads(members)
    if splits_heads:
        sharding.require_whole_blocks("packed", packed, [packed.ndim - 1], packing.channels)
    packed = packed if packed.stride(-1) == 1 else packed.contiguous()  # Attention needs v's channels side by side.
    given = Unfinished(packed, _members.weights_of(range(len(members)), norm), sources)
    return tuple(_members.in_order(members, entry.run(Split(key, layout, members, splits_heads), given, backend)))


@repeatable
def project(
    x: torch.Tensor,
    weight: torch.Tensor | Sequence[torch.Tensor],
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int | None = None,
    v_dim: int | None = None,
    gate: str | None = None,
    k_is_v: bool = False,
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, ...]:
    """`split` of `x @ weight.T + bias`, with the norm and the rotation in the product's own kernel.

    `"auto"` takes the framework's product and then `split` wherever those are faster, as for few tokens.
    So does `"triton"` where the fused kernel cannot run: it is for Hopper GPUs, and 16-bit operands.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[(heads + 2 * kv_heads) * width, K]` with its heads in `order`, or a tuple of the three for q, k and v.
            That of q then holds any gates, and with `k_is_v` there is none for v.
        bias: Likewise, or None. Weights and biases have the dtype of `x`.
            Autocast treats all three as it does in `F.linear`.
    """
    weights, biases = qkv_rules.factors_by_name(weight, bias, k_is_v)
    arguments.check_tensors(x=x, **weights, **qk_norm_rules.present(biases | qkv_rules.norm_weights(norm)))
    x = arguments.as_for_linear(x)
    weights, biases = [{name: arguments.as_for_linear(each[name]) for name in each} for each in (weights, biases)]
    key = rotate_rules.rotation_key(spec, False, optional=True)
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    product, packing = qkv_rules.check_factors(x, weights, biases, spec, sizes, layout)
    rotated = qkv_rules.check_members(product, packing, norm, layout)
    steps, sources = arguments.attention(rotated, spec, positions, norm, q_factor, layout, {"x": x})
    # Separate weights share a launch only if each holds one member, in heads of one width, and all are split alike.
    is_one_launch = packing.is_plain and sharding.are_split_alike([*weights.values()], 0)
    named = list(zip(weights.items(), biases.values(), strict=True))
    launches = [named] if is_one_launch else [[each] for each in named]
    found: dict[int, torch.Tensor] = {}
    for own, (which, members) in zip(launches, packing.sources(steps, len(launches)), strict=True):
        matrices = {name: matrix for (name, matrix), _ in own}
        added = _all_or_none([each for _, each in own], [*matrices.values()])
        given = Factors(x, [*matrices.values()], added, _members.weights_of(which, norm), sources)
        op = _project(key, layout, with_copies(members, order == "grouped"), given, order == "grouped", len(launches))
        for name, matrix in matrices.items() if op.splits_heads else ():
            sharding.require_whole_blocks(name, matrix, [0], op.block, beside=added)
        found.update(zip(which, entry.run(op, given, backend), strict=False))
    return tuple([found[at] for at in range(len(found))])


def _project(key: str, layout: str, members: Members, given: Factors, is_grouped: bool, launches: int) -> Project:
    window: Any = members[0].window
    if len(given.weight) > 1:
        members, has_groups = packing_rules.unpacked_members(members), True
    else:
        has_groups = is_grouped or (launches > 1 and window.size == 1)
    keeps = any(member.needs_source for member in members) and is_tracked(flatten(given))
    return Project(key, layout, members, has_groups and not _members.across_heads(members), keeps)


def _all_or_none(biases: Sequence[torch.Tensor | None], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not flatten(biases):
        return []
    return [
        torch.zeros_like(weight[:, 0]) if bias is None else bias for bias, weight in zip(biases, weights, strict=True)
    ]
