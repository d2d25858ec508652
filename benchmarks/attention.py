"""A whole attention block, forward and backward, in which the compiler could have fused a rotation of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import Passes, noise
from benchmarks.workload import Contender, Workload

_BATCH, _LENGTH, _HIDDEN, _HEADS, _WIDTH = 4, 2048, 4096, (32, 8, 8), 128
_TOLERANCE = 0.03  # of each result's norm


def _attend(q: Any, k: Any, v: Any) -> Any:
    if not isinstance(q, torch.Tensor):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    q, k, v = [each.transpose(1, 2) for each in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def _block(rotate: Callable[..., Any], count: int, x: Any, out_weight: Any, *rest: Any) -> list[Any]:
    """`count` weights follow, one for all of q, k and v or one for each, and then the rotation's sources."""
    parts = [(x @ weight).reshape(_BATCH, _LENGTH, -1, _WIDTH) for weight in rest[:count]]
    q, k, v = parts if count == 3 else (parts[0][:, :, :32], parts[0][:, :, 32:40], parts[0][:, :, 40:])
    q, k = rotate((q, k), *rest[count:])
    return [_attend(q, k, v).reshape(x.shape) @ out_weight]


def block(case: str, framework: str, packed: bool) -> list[Contender]:
    work, counts = Workload(case, _LENGTH), [sum(_HEADS)] if packed else _HEADS
    weights = [noise(_HIDDEN, count * _WIDTH) * _HIDDEN**-0.5 for count in (_HEADS[0], *counts)]

    def ours(package: Any, backend: str) -> Callable[..., Any]:
        return functools.partial(_block, lambda xs, at: package.apply(xs, work.spec, at, backend=backend), len(counts))

    def plain(xp: Any) -> Callable[..., Any]:
        return functools.partial(_block, lambda xs, cos, sin: peers.textbook(xs, cos, sin, work.spec, xp), len(counts))

    ins, tables = [noise(_BATCH, _LENGTH, _HIDDEN), *weights], peers.cos_sin(work)
    passes = Passes(ins, ours(torch_rope, "torch"), work.sources, backward=True, forward=True)
    if framework == "jit":
        return [
            passes.in_jax("its own RoPE", plain(jnp), tables, _TOLERANCE),
            passes.in_jax("rope-kernels", ours(jax_rope, "pallas"), work.sources, _TOLERANCE, 1.0),
        ]
    theirs, with_ours = peers.compiled(plain(torch)), peers.compiled(ours(torch_rope, "triton"))
    return [
        passes.in_torch("its own RoPE", theirs, [work.per_channel(table) for table in tables], _TOLERANCE),
        passes.in_torch("rope-kernels", with_ours, work.sources, _TOLERANCE, 1.0),
    ]
