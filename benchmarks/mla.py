"""The contenders for MLA. Each is checked against the portable backend in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import PEER, ROUNDED, Passes, copy_of, noise, within
from benchmarks.workload import Contender, Workload, pack, to_jax

_QUANTISED = 0.04  # of the result's norm
_HEADS, _PLAIN, _ROTARY, _DEPTH = 128, 128, 64, 1536  # DeepSeek-V3's


def _megatron_tables(work: Workload) -> list[torch.Tensor]:
    return [table.transpose(0, 1).tile(2) for table in peers.cos_sin(work)]


def _megatron_order(x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    """One batch row as sbhd, or as THD if it is packed."""
    return x.reshape(x.shape[1], *[1] * (cu_seqlens is None), *x.shape[2:])


def _positions(package: Any, tokens: int, given: Any, sequences: int) -> Any:
    return package.make_positions(tokens, cu_seqlens=given) if sequences else given


def split_kv(tokens: int, sequences: int, backward: bool, targets: Sequence[float | None]) -> list[Contender]:
    """With `sequences`, ours include `make_positions`."""
    from megatron.core.fusions.fused_mla_yarn_rope_apply import fused_mla_rope_kv_split

    work, cu_seqlens = Workload("deepseek-v3", tokens), pack(tokens, sequences) if sequences else None
    kv, sources = noise(1, tokens, _HEADS, 2 * _PLAIN), [work.positions if cu_seqlens is None else cu_seqlens]

    def ours(package: Any, backend: str, kv: Any, k_rope: Any, given: Any) -> Any:
        positions = _positions(package, tokens, given, sequences)
        return package.mla.split_kv(kv, k_rope, work.spec, positions, v_dim=_PLAIN, backend=backend)

    def megatron(kv: Any, k_rope: Any, cos: Any, sin: Any) -> Any:
        ins = [_megatron_order(x, cu_seqlens) for x in (kv, k_rope)]
        return fused_mla_rope_kv_split(*ins, cos, sin, _ROTARY, _PLAIN, _PLAIN, cu_seqlens)

    def plain(xp: Any, kv: Any, k_rope: Any, cos: Any, sin: Any) -> Any:
        shared = xp.broadcast_to(peers.textbook([k_rope], cos, sin, work.spec, xp)[0], (*kv.shape[:-1], _ROTARY))
        return xp.concatenate([kv[..., :_PLAIN], shared], -1), kv[..., _PLAIN:]

    passes = Passes([kv, work.xs[1]], functools.partial(ours, torch_rope, "torch"), sources, backward)
    return [
        copy_of(kv.nbytes + work.xs[1].nbytes + sum(grad.nbytes for grad in passes.grads)),
        passes.in_torch("torch_rope", functools.partial(ours, torch_rope, "triton"), sources, ROUNDED, targets[0]),
        passes.in_jax("jax_rope", functools.partial(ours, jax_rope, "pallas"), sources, ROUNDED, targets[1]),
        *([] if sequences else [passes.in_jax("XLA", functools.partial(plain, jnp), peers.cos_sin(work), PEER)]),
        passes.in_torch("Megatron", megatron, _megatron_tables(work), PEER),
    ]


def query_in_place(tokens: int, sequences: int, target: float | None) -> list[Contender]:
    from megatron.core.fusions.fused_mla_yarn_rope_apply import fused_mla_rope_inplace

    work, cu_seqlens = Workload("deepseek-v3", tokens), pack(tokens, sequences) if sequences else None
    query, given = work.xs[0], work.positions if cu_seqlens is None else cu_seqlens

    def ours(x: torch.Tensor, backend: str = "triton") -> list[torch.Tensor]:
        positions = _positions(torch_rope, tokens, given, sequences)
        return [torch_rope.apply(x, work.spec, positions, inplace=True, backend=backend)]

    def megatron(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
        return [fused_mla_rope_inplace(_megatron_order(x, cu_seqlens), cos, sin, _PLAIN, _ROTARY, cu_seqlens)]

    wanted = ours(query.float(), "torch")
    return [
        copy_of(2 * query[..., _PLAIN:].nbytes),
        Contender("torch_rope", functools.partial(ours, query.clone()), within(wanted, ROUNDED), target),
        Contender(
            "Megatron", functools.partial(megatron, query.clone(), *_megatron_tables(work)), within(wanted, PEER)
        ),
    ]


def project_q(tokens: int, which: str | None, targets: Sequence[float | None]) -> list[Contender]:
    from megatron.core.fusions.fused_mla_yarn_rope_apply import fused_mla_rope_inplace

    work, x = Workload("deepseek-v3", tokens), noise(1, tokens, _DEPTH)
    weight, tables = noise(_HEADS * (_PLAIN + _ROTARY), _DEPTH) * _DEPTH**-0.5, _megatron_tables(work)
    axes = {None: [], "rowwise": [3], "both": [3, 1]}[which]

    def ours(package: Any, backend: str, x: Any, weight: Any, positions: Any) -> list[Any]:
        query = package.mla.project_q(x, weight, work.spec, positions, heads=_HEADS, quantize=which, backend=backend)
        if which is None:
            return [query]
        return [query.rowwise, query.rowwise_scales, query.columnwise, query.columnwise_scales][: 2 * len(axes)]

    def quantised(xp: Any, query: Any) -> list[Any]:
        return [part for axis in axes for part in peers.mxfp8(query, axis, xp)] or [query]

    def chain(quantise: Callable[[Any], Any]) -> Any:
        query = (x @ weight.T).reshape(tokens, 1, _HEADS, -1)
        return quantise(fused_mla_rope_inplace(query, *tables, _PLAIN, _ROTARY).transpose(0, 1))

    def plain(x: Any, weight: Any, cos: Any, sin: Any) -> Any:
        return quantised(
            jnp, *peers.textbook([(x @ weight.T).reshape(1, tokens, _HEADS, -1)], cos, sin, work.spec, jnp)
        )

    def values(parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        each = zip(parts[::2], parts[1::2], axes, strict=False)
        return [
            a.float() * (b.view(torch.uint8).float() - 127).exp2().repeat_interleave(32, axis) for a, b, axis in each
        ] or parts

    exact = torch_rope.mla.project_q(
        x.float(), weight.float(), work.spec, work.positions, heads=_HEADS, backend="torch"
    )
    check = within([exact] * max(len(axes), 1), _QUANTISED if which else PEER, values)
    compiled = peers.compiled(functools.partial(quantised, torch))
    in_jax = jax.jit(functools.partial(ours, jax_rope, "pallas"))
    return [
        Contender("cuBLAS alone", lambda: x @ weight.T, None),
        Contender(
            "torch_rope", functools.partial(ours, torch_rope, "triton", x, weight, work.positions), check, targets[0]
        ),
        Contender("unfused torch", functools.partial(chain, compiled), check),
        Contender("jax_rope", functools.partial(in_jax, *to_jax([x, weight, work.positions])), check, targets[1]),
        Contender("XLA", functools.partial(jax.jit(plain), *to_jax([x, weight, *peers.cos_sin(work)])), check),
    ]
