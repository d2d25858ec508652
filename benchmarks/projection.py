"""The contenders for the QKV product with the norm and the rotation, beside each framework's bare product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import PEER, noise, within
from benchmarks.workload import Contender, to_jax
from shared_specs import QkNorm, RopeSpec

SPEC = RopeSpec(128, 1e6)


def _fused(package: Any, backend: str, heads: Sequence[int], x: Any, weight: Any, positions: Any, *gains: Any) -> Any:
    options = {"heads": heads[0], "kv_heads": heads[1], "norm": QkNorm(*gains) if gains else None}
    return package.qkv.project(x, weight, SPEC, positions, layout="thd", backend=backend, **options)


def _in_steps(
    package: Any, backend: str, heads: Sequence[int], x: Any, weight: Any, positions: Any, *gains: Any
) -> Any:
    options = {"heads": heads[0], "kv_heads": heads[1], "norm": QkNorm(*gains) if gains else None}
    return package.qkv.split(x @ weight.T, SPEC, positions, layout="thd", backend=backend, **options)


def _plain(xp: Any, heads: Sequence[int], x: Any, weight: Any, cos: Any, sin: Any, *gains: Any) -> Any:
    every = (x @ weight.T).reshape(len(x), -1, SPEC.rotary_dim)
    q, k, v = every[:, : heads[0]], every[:, heads[0] : -heads[1]], every[:, -heads[1] :]
    if gains:
        q, k = peers.rms_norm(q, gains[0], xp), peers.rms_norm(k, gains[1], xp)
    return *peers.textbook([q, k], cos, sin, SPEC, xp), v


def _compiled(framework: str, heads: Sequence[int], x: Any, weight: Any, positions: Any, *gains: Any) -> Any:
    """The same in plain code, under the framework's compiler. It takes torch's tensors."""
    angles = (positions[:, None] * torch.tensor(SPEC.inv_freq, device=x.device))[:, None]
    tables = [angles.cos().bfloat16(), angles.sin().bfloat16()]
    if framework == "torch":
        compiled = peers.compiled(functools.partial(_plain, torch, heads))
        return functools.partial(compiled, x, weight, *[table.tile(2) for table in tables], *gains)
    return functools.partial(jax.jit(functools.partial(_plain, jnp, heads)), *to_jax([x, weight, *tables, *gains]))


def _recording(function: Any, x: Any, *rest: Any) -> Any:
    """The forward pass of training, which also returns what the backward pass needs, but for the arguments."""
    outs, back = jax.vjp(lambda x: function(x, *rest), x)
    return *outs, *[each for each in jax.tree.leaves(back) if each.shape[:1] == x.shape[:1] and each.ndim > 2]


def project(framework: str, tokens: int, depth: int, heads: Sequence[int], task: str, target: float) -> list[Contender]:
    """`task` is "rotation", "norm", or "training", which is the norm's forward pass when a gradient will follow."""
    x, weight = noise(tokens, depth), noise((heads[0] + 2 * heads[1]) * SPEC.rotary_dim, depth) * depth**-0.5
    positions = torch.arange(tokens, dtype=torch.int32, device="cuda")
    given: Any = [x, weight, positions, *[1 + noise(SPEC.rotary_dim) / 4 for _ in range(2 * (task != "rotation"))]]
    exact = _in_steps(torch_rope, "torch", heads, x.float(), weight.float(), *given[2:])
    check = within(exact, PEER, lambda outs: outs[:3])
    compiler = "torch.compile" if framework == "torch" else "XLA"
    others = [Contender(compiler, _compiled(framework, heads, *given), check)] if task == "norm" else []
    if framework == "torch":
        given[0] = x.detach().requires_grad_(task == "training")
        calls = [functools.partial(each, torch_rope, "triton", heads, *given) for each in (_fused, _in_steps)]
        bare = functools.partial(torch.mm, x, weight.T)
    else:
        given, functions = (
            to_jax(given),
            [functools.partial(each, jax_rope, "pallas", heads) for each in (_fused, _in_steps)],
        )
        functions = [functools.partial(_recording, each) if task == "training" else each for each in functions]
        calls = [functools.partial(jax.jit(each), *given) for each in functions]
        bare = functools.partial(jax.jit(lambda x, weight: x @ weight.T), *given[:2])
    return [
        Contender("the product alone", bare, None),
        Contender("qkv.project", calls[0], check, target),
        Contender("the product, then qkv.split", calls[1], check),
        *others,
    ]
