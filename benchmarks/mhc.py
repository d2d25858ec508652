"""The contenders for mHC, around a layer that does nothing: a whole block, and one more layer of a chain."""

import functools
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers, timer
from benchmarks.passes import Passes, noise
from benchmarks.workload import Contender, to_jax

CHAIN = 8  # layers in a graph
_STREAMS, _LOGITS = 4, 24
_OURS, _PEER = 0.01, 0.05  # of each result's norm
# An unpacked wheel. Installed without its compiled parts, the engine would keep Megatron from loading.
_ENGINE = os.environ.get("TRANSFORMER_ENGINE_SOURCE")


def _parameters(width: int) -> list[torch.Tensor]:
    return [noise(_LOGITS, _STREAMS * width).float() / width**0.5, noise(3).float() / 8 + 0.5, noise(_LOGITS).float()]


def _layer(gathered: torch.Tensor, *gain: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(gathered, gain[0].shape, gain[0], 1e-6) if gain else gathered


def _ours(package: Any, backend: str, x: Any, weight: Any, alpha: Any, bias: Any, *spec: Any) -> list[Any]:
    return [package.mhc.hyper_connect(x, lambda gathered: gathered, weight, alpha, bias, *spec, backend=backend)]


def _with_norm(backend: str, x: Any, weight: Any, alpha: Any, bias: Any, gain: Any) -> list[Any]:
    return [torch_rope.mhc.hyper_connect(x, lambda y: _layer(y, gain), weight, alpha, bias, backend=backend)]


def _megatron(x: Any, weight: Any, alpha: Any, bias: Any, *gain: Any) -> list[torch.Tensor]:
    """The steps of its `HyperConnectionModule`."""
    from megatron.core.fusions import fused_mhc_kernels as fused
    from megatron.core.transformer.hyper_connection import BroadcastTensorFused, native_fused_add_3

    first, second, third = BroadcastTensorFused.apply(x[:, None], native_fused_add_3)
    *mappings, logits, _ = fused.fused_proj_rms_compute_h(first.flatten(1), weight, *alpha[:, None], bias, _STREAMS)
    h_res = fused.fused_sinkhorn(logits.reshape(-1, 1, _STREAMS, _STREAMS), 20).to(x.dtype)
    h_pre, h_post = (each[:, None].to(x.dtype) for each in mappings)
    return [fused.fused_h_post_bda(h_res, third, h_post, _layer(fused.fused_h_aggregate(second, h_pre), *gain), None)]


def _liger(x: torch.Tensor, phi: torch.Tensor, alpha: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
    from liger_kernel.transformers.functional import liger_mhc_forward

    return [liger_mhc_forward(x, lambda y: y.to(x.dtype), phi.T.to(x.dtype).contiguous(), bias, *alpha)]


@functools.cache
def _engine() -> Any:
    """Transformer Engine's two Triton files, which need none of its compiled parts but one product."""

    def run(path: str) -> Any:
        return SimpleNamespace(**runpy.run_path(f"{_ENGINE}/transformer_engine/{path}/mhc.py", run_name=path))

    def general_gemm(x: torch.Tensor, grad: torch.Tensor, **_: Any) -> list[torch.Tensor]:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")  # The engine's own uses TF32.
        found = grad.T @ x
        torch.set_float32_matmul_precision(before)
        return [found]

    product = SimpleNamespace(general_gemm=general_gemm)
    modules = {"common.triton.mhc": run("common/triton"), "pytorch.cpp_extensions.gemm": product}
    with mock.patch.dict(sys.modules, {f"transformer_engine.{name}": each for name, each in modules.items()}):
        return run("pytorch/triton")


def _transformer_engine(x: Any, weight: Any, alpha: Any, bias: Any, gain: Any) -> list[torch.Tensor]:
    """Its streams are `[tokens, width, n]`. Its kernels add their gradients in one buffer."""
    shared = {"fused_grad_x_acc_buffer": torch.empty_like(x, dtype=torch.float32) if x.requires_grad else None}
    line, h_post, h_res = _engine().mhc_generate_mix_and_aggregate(x[:, None], weight, alpha, bias[None], **shared)
    return [_engine().mhc_fused_expand_combine(_layer(line, gain), None, h_post, x[:, None], h_res, _STREAMS, **shared)]


def block(tokens: int, width: int, targets: Sequence[float | None]) -> list[Contender]:
    """Forward and backward."""
    ins = [noise(tokens, _STREAMS, width), *_parameters(width)]
    exact = functools.partial(_ours, torch_rope, "torch")
    passes = Passes(ins, exact, (), backward=True, forward=True)
    as_liger = Passes(ins, exact, [torch_rope.MhcSpec.liger()], backward=True, forward=True)
    return [
        Contender("copy", ins[0].neg, None),
        passes.in_torch("torch_rope", functools.partial(_ours, torch_rope, "triton"), (), _OURS, targets[0]),
        passes.in_jax("jax_rope", functools.partial(_ours, jax_rope, "pallas"), (), _OURS, targets[1]),
        passes.in_torch("torch.compile", peers.compiled(functools.partial(peers.hyper_connect, torch)), (), _PEER),
        passes.in_jax("XLA", functools.partial(peers.hyper_connect, jnp), (), _PEER),
        passes.in_torch("Megatron", _megatron, (), _PEER),
        as_liger.in_torch("Liger", _liger, (), _PEER),
    ]


def _state(tokens: int, width: int) -> list[torch.Tensor]:
    """The streams, `h_post`, `h_res` and a layer's output."""
    mappings = noise(tokens, _STREAMS).float().sigmoid(), noise(tokens, _STREAMS, _STREAMS).float().softmax(-1)
    return [noise(tokens, _STREAMS, width), *mappings, noise(tokens, width)]


def _advance(package: Any, backend: str, x: Any, h_post: Any, h_res: Any, branch: Any, *parameters: Any) -> list[Any]:
    before = package.mhc.Carry(x, h_post, h_post, h_res)  # Its `h_pre` is not read.
    line, carry = package.mhc.advance(before, branch, *parameters[:3], gain=parameters[3], backend=backend)
    return [carry.streams, carry.h_post, carry.h_res, line]


def _exact_advance(x: Any, h_post: Any, h_res: Any, branch: Any, *parameters: Any) -> list[Any]:
    """In float32, but for the rounding of the mixed streams, which is part of the definition."""
    x = torch_rope.mhc.combine(x, branch, h_post, h_res, backend="torch")
    x = x + (x.bfloat16().float() - x).detach()
    line, carry = torch_rope.mhc.enter(x, *parameters[:3], gain=parameters[3], backend="torch")
    return [carry.streams, carry.h_post, carry.h_res, line]


def _in_steps(package: Any, backend: str, x: Any, h_post: Any, h_res: Any, branch: Any, *parameters: Any) -> list[Any]:
    x = package.mhc.combine(x, branch, h_post, h_res, backend=backend)
    h_pre, h_post, h_res = package.mhc.coefficients(x, *parameters[:3], backend=backend)
    line, gain = package.mhc.aggregate(x, h_pre, backend=backend), parameters[3]
    return [x, h_post, h_res, _layer(line, gain) if package is torch_rope else peers.rms_norm(line, gain, jnp)]


def seam(tokens: int, width: int, backward: bool, targets: Sequence[float]) -> list[Contender]:
    """For the others, one more layer is a whole block and a norm."""
    state, parameters = _state(tokens, width), [*_parameters(width), 1 + noise(width) / 4]
    passes = Passes([*state, *parameters], _exact_advance, (), backward, forward=True)
    blocks = Passes([state[0], *parameters], functools.partial(_with_norm, "torch"), (), backward, forward=True)

    def in_engines_order(x: torch.Tensor, weight: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        return [_with_norm("torch", x.mT, weight.unflatten(1, (width, _STREAMS)).mT.flatten(1), *rest)[0].mT]

    as_engine = Passes([state[0].mT.contiguous(), *parameters], in_engines_order, (), backward, forward=True)
    return [
        Contender("copy", state[0].neg, None),
        passes.in_torch("torch_rope", functools.partial(_advance, torch_rope, "triton"), (), _OURS, targets[0]),
        passes.in_jax("jax_rope", functools.partial(_advance, jax_rope, "pallas"), (), _OURS, targets[1]),
        blocks.in_torch("hyper_connect and a norm", functools.partial(_with_norm, "triton"), (), _PEER),
        blocks.in_torch("Megatron", _megatron, (), _PEER),
        *([as_engine.in_torch("Transformer Engine", _transformer_engine, (), _PEER)] if _ENGINE else []),
    ]


def decoding(framework: str, tokens: int, width: int, target: float) -> list[Contender]:
    """`CHAIN` layers in a CUDA graph, or under `jit`."""
    state, layers = _state(tokens, width), [[*_parameters(width), 1 + noise(width) / 4] for _ in range(CHAIN)]

    def replay(step: Callable[..., Any]) -> Callable[[], Any]:
        on = (torch_rope, "triton") if framework == "torch" else (jax_rope, "pallas")

        def chain(state: Any, layers: Any) -> Any:
            return functools.reduce(lambda state, parameters: step(*on, *state, *parameters), layers, state)

        if framework != "torch":
            return functools.partial(jax.jit(chain), to_jax(state), [to_jax(each) for each in layers])
        chain(state, layers)
        return timer.graphed(lambda: chain(state, layers), 1)

    return [
        Contender("the separate steps", replay(_in_steps), None),
        Contender("advance", replay(_advance), None, target),
    ]
