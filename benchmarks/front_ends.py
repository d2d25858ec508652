"""The contenders for gated queries, normalised values, and tables for each head."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import PEER, ROUNDED, Passes, copy_of, noise
from benchmarks.workload import Contender
from shared_specs import QkNorm, RopeSpec, Tables

WIDTH = 256


class Model(NamedTuple):
    heads: int
    kv_heads: int
    spec: RopeSpec
    is_gated: bool  # If not, it normalises v.


MODELS = {"Qwen3.5": Model(16, 4, RopeSpec(64, 1e7), True), "Gemma 4": Model(32, 16, RopeSpec(WIDTH), False)}


def _ours(package: Any, backend: str, model: Model, packed: Any, q_weight: Any, k_weight: Any, positions: Any) -> Any:
    norm, gate = QkNorm(q_weight, k_weight, values=not model.is_gated), "per_head" if model.is_gated else None
    counts = {"heads": model.heads, "kv_heads": model.kv_heads}
    return package.qkv.split(packed, model.spec, positions, **counts, gate=gate, norm=norm, backend=backend)


def _plain(xp: Any, model: Model, packed: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any) -> Any:
    def cut(x: Any, *sizes: int) -> Any:
        return x.split(sizes, -1) if xp is torch else xp.split(x, [sum(sizes[:at]) for at in range(1, len(sizes))], -1)

    tokens, keys = packed.shape[:-1], model.kv_heads * WIDTH
    q, k, v = cut(packed, packed.shape[-1] - 2 * keys, keys, keys)
    q, *gate = cut(q.reshape(*tokens, model.heads, -1), *[WIDTH] * (1 + model.is_gated))
    k, v = k.reshape(*tokens, -1, WIDTH), v.reshape(*tokens, -1, WIDTH)
    q, k = peers.textbook([peers.rms_norm(q, q_weight, xp), peers.rms_norm(k, k_weight, xp)], cos, sin, model.spec, xp)
    # The gradients of views would be joined outside Inductor's graph, which takes longer than these copies.
    rest = [v, *gate] if model.is_gated else [peers.rms_norm(v, 1, xp)]
    return q, k, *[each.contiguous() if xp is torch else each for each in rest]


def split(name: str, tokens: int, targets: Sequence[float]) -> list[Contender]:
    """Forward and backward, beside a copy of the heads that take a step."""
    model, positions = MODELS[name], torch.arange(tokens, dtype=torch.int32, device="cuda")
    heads = model.heads * (1 + model.is_gated) + 2 * model.kv_heads
    ins = [noise(1, tokens, heads * WIDTH), 1 + noise(WIDTH) / 4, 1 + noise(WIDTH) / 4]
    angles = (positions[:, None] * torch.tensor(model.spec.inv_freq, device="cuda"))[None, :, None]
    tables = [angles.cos().bfloat16(), angles.sin().bfloat16()]
    passes = Passes(ins, functools.partial(_ours, torch_rope, "torch", model), [positions], backward=True, forward=True)
    compiled = peers.compiled(functools.partial(_plain, torch, model))
    ours = [functools.partial(_ours, *each, model) for each in ((torch_rope, "triton"), (jax_rope, "pallas"))]
    return [
        copy_of(4 * tokens * WIDTH * (model.heads + model.kv_heads * (1 if model.is_gated else 2))),
        passes.in_torch("torch_rope", ours[0], [positions], ROUNDED, targets[0]),
        passes.in_jax("jax_rope", ours[1], [positions], ROUNDED, targets[1]),
        passes.in_torch("torch.compile", compiled, [table.tile(2) for table in tables], PEER),
        passes.in_jax("XLA", functools.partial(_plain, jnp, model), tables, PEER),
    ]


def by_head(tokens: int, target: float) -> list[Contender]:
    """One array of LTX-2's video heads, with its float32 tables, which have the heads before the tokens."""
    x, spec, angles = noise(1, 32, tokens, 128), RopeSpec(128), noise(1, 32, tokens, 64).float()
    tables = [angles.cos(), angles.sin()]

    def ours(package: Any, backend: str, x: Any, *tables: Any) -> Any:
        return [package.apply(x, Tables(*tables, rotary_dim=128, per_head=True), layout="bhsd", backend=backend)]

    def plain(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
        (out,) = peers.textbook([x], cos, sin, spec, xp)
        return [out.bfloat16() if xp is torch else out.astype(x.dtype)]

    passes = Passes([x], functools.partial(ours, torch_rope, "torch"), tables, backward=False)
    return [
        copy_of(2 * x.nbytes + 2 * angles.nbytes),
        passes.in_torch("torch_rope", functools.partial(ours, torch_rope, "triton"), tables, ROUNDED, target),
        passes.in_jax("jax_rope", functools.partial(ours, jax_rope, "pallas"), tables, ROUNDED, target),
        passes.in_torch("torch.compile", peers.compiled(functools.partial(plain, torch)), tables, PEER),
        passes.in_jax("XLA", functools.partial(plain, jnp), tables, PEER),
    ]
