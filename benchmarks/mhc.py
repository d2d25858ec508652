"""The contenders for a whole mHC block, forward and backward, around a layer that does nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import Passes, noise
from benchmarks.workload import Contender

_STREAMS, _LOGITS = 4, 24
_OURS, _PEER = 0.01, 0.05  # of each result's norm


def _ours(package: Any, backend: str, x: Any, *parameters: Any) -> list[Any]:
    return [package.mhc.hyper_connect(x, lambda gathered: gathered, *parameters, backend=backend)]


def _megatron(x: torch.Tensor, weight: torch.Tensor, alpha: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
    """The steps of its `HyperConnectionModule`."""
    from megatron.core.fusions import fused_mhc_kernels as fused
    from megatron.core.transformer.hyper_connection import BroadcastTensorFused, native_fused_add_3

    first, second, third = BroadcastTensorFused.apply(x[:, None], native_fused_add_3)
    *mappings, logits, _ = fused.fused_proj_rms_compute_h(first.flatten(1), weight, *alpha[:, None], bias, _STREAMS)
    h_res = fused.fused_sinkhorn(logits.reshape(-1, 1, _STREAMS, _STREAMS), 20).to(x.dtype)
    h_pre, h_post = (each[:, None].to(x.dtype) for each in mappings)
    return [fused.fused_h_post_bda(h_res, third, h_post, fused.fused_h_aggregate(second, h_pre), None)]


def _liger(x: torch.Tensor, phi: torch.Tensor, alpha: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
    from liger_kernel.transformers.functional import liger_mhc_forward

    return [liger_mhc_forward(x, lambda y: y.to(x.dtype), phi.T.to(x.dtype).contiguous(), bias, *alpha)]


def block(tokens: int, width: int, targets: Sequence[float | None]) -> list[Contender]:
    x = noise(tokens, _STREAMS, width)
    ins = [x, noise(_LOGITS, _STREAMS * width).float() / width**0.5, noise(3).float() / 8 + 0.5, noise(_LOGITS).float()]
    exact = functools.partial(_ours, torch_rope, "torch")
    passes = Passes(ins, exact, (), backward=True, forward=True)
    as_liger = Passes(ins, exact, [torch_rope.MhcSpec.liger()], backward=True, forward=True)
    return [
        Contender("copy", x.neg, None),
        passes.in_torch("torch_rope", functools.partial(_ours, torch_rope, "triton"), (), _OURS, targets[0]),
        passes.in_jax("jax_rope", functools.partial(_ours, jax_rope, "pallas"), (), _OURS, targets[1]),
        passes.in_torch("torch.compile", peers.compiled(functools.partial(peers.hyper_connect, torch)), (), _PEER),
        passes.in_jax("XLA", functools.partial(peers.hyper_connect, jnp), (), _PEER),
        passes.in_torch("Megatron", _megatron, (), _PEER),
        as_liger.in_torch("Liger", _liger, (), _PEER),
    ]
