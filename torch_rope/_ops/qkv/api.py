"""`qkv.split` and `qkv.project`."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from torch_rope._ops.qk_norm.api import rms_norm_apply
from torch_rope._ops.qk_norm.op import without_gain
from torch_rope._ops.qkv.op.project import Factors, Project
from torch_rope._ops.qkv.op.split import Packed, Split
from torch_rope._ops.rotate.api import apply
from torch_rope._runtime import arguments, entry, repeats, sharding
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
    named, key = qkv_rules.norm_weights(norm), rotate_rules.rotation_key(spec, False)
    arguments.check_tensors(packed=packed, **qk_norm_rules.present(named))
    packing = qkv_rules.check_packed(packed, spec.rotary_dim, heads, kv_heads, order, layout)
    members = qkv_rules.check_members(packed, packing, norm, layout)
    sources, weights = arguments.sources(members, spec, positions, layout, near={"packed": packed}), [*named.values()]
    options = None if norm is None else tuple(norm._options)
    op = Split(key, layout, *packing, order == "grouped", options, without_gain(weights))
    if op.splits_heads:
        sharding.require_whole_blocks("packed", packed, [packed.ndim - 1], packing.channels)
    # Attention kernels need v's channels side by side.
    q, k, v = entry.run(
        op, Packed(packed if packed.stride(-1) == 1 else packed.contiguous(), weights, sources), backend
    )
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
    (weights, biases), gains = qkv_rules.factors_by_name(weight, bias), qkv_rules.norm_weights(norm)
    arguments.check_tensors(x=x, **weights, **qk_norm_rules.present({**biases, **gains}))
    x = arguments.as_for_linear(x)
    weights, biases = [{name: arguments.as_for_linear(each[name]) for name in each} for each in (weights, biases)]
    key = rotate_rules.rotation_key(spec, False)
    product, packing = qkv_rules.check_factors(x, weights, biases, spec.rotary_dim, heads, kv_heads, order, layout)
    sources = arguments.sources(
        qkv_rules.check_members(product, packing, norm, layout), spec, positions, layout, near={"x": x}
    )
    given = Factors(
        x, [*weights.values()], _all_or_none([*biases.values()], [*weights.values()]), [*gains.values()], sources
    )
    settings = (
        key,
        layout,
        *packing,
        order == "grouped",
        None if norm is None else tuple(norm._options),
        without_gain(given.gain),
    )
    op = Project(*settings, len(weights), len(given.bias) > 0, norm is not None and is_tracked(flatten(given)))
    for name, each in weights.items() if op.splits_heads else ():
        sharding.require_whole_blocks(name, each, [0], packing.channels if op.grouped else packing.width)
    if repeats.is_learning() and not op.uses_kernel(given, backend):
        repeats.next_time(_in_steps)
    q, k, v = entry.run(op, given, backend)[:3]
    return q, k, v


def _all_or_none(biases: Sequence[torch.Tensor | None], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not flatten(biases):
        return []
    return [
        torch.zeros_like(weight[:, 0]) if bias is None else bias for bias, weight in zip(biases, weights, strict=True)
    ]


def _in_steps(
    x: torch.Tensor, weight: Any, spec: Any, positions: Any = None, *, bias: Any = None, **options: Any
) -> Any:
    """`project`, for arguments that have passed its checks. Few tokens take this way, so the host's time matters."""
    if isinstance(weight, torch.Tensor):
        return split(torch.nn.functional.linear(x, weight, bias), spec, positions, **options)
    products = [torch.nn.functional.linear(x, *each) for each in zip(weight, bias or [None] * 3, strict=True)]
    layout, norm, backend = options.get("layout", "bshd"), options.get("norm"), options.get("backend", "auto")
    width = len(weight[0]) // options["heads"]
    q, k, v = [each.unflatten(-1, (-1, width)).movedim(-2, layout.index("h")) for each in products]
    if norm is None:
        return *apply((q, k), spec, positions, layout=layout, backend=backend), v
    gains = norm.q_weight, norm.k_weight
    return *rms_norm_apply((q, k), gains, spec, positions, layout=layout, backend=backend, **norm._options._asdict()), v
