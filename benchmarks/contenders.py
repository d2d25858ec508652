"""Who is timed in each benchmark. The first contender is the one that the others are measured against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.workload import Contender, Workload
from shared_specs import reference

OURS = "rope-kernels"


def _torch_pass(function: Callable[[Any], Any], work: Workload, backward: bool) -> Callable[[], Any]:
    if not backward:
        return functools.partial(function, work.xs)
    members = tuple(x.detach().requires_grad_() for x in work.xs)
    return functools.partial(torch.autograd.grad, function(members), members, work.xs, retain_graph=True)


def _jax_pass(function: Callable[..., Any], work: Workload, backward: bool, *operands: Any) -> Callable[[], Any]:
    def gradient(xs: Any, *operands: Any) -> Any:
        return jax.vjp(lambda xs: function(xs, *operands), xs)[1](xs)[0]

    return functools.partial(jax.jit(gradient if backward else function), work.jax_xs, *operands)


def _compiled(work: Workload) -> Callable[[Any], Any]:
    torch.compiler.reset()
    cos, sin = peers.cos_sin(work)
    return torch.compile(lambda xs: peers.textbook(xs, cos, sin, work.spec, torch), dynamic=False, fullgraph=True)


def _liger(work: Workload, backward: bool) -> Contender:
    liger, check = peers.Liger(work), work.checker(backward=backward, exact=False)
    call = liger.backward if backward else liger.forward
    return Contender("torch", "Liger (in place)", call, lambda outs: check([out.transpose(1, 2) for out in outs]))


def _triton(work: Workload, **options: Any) -> Callable[[Any], Any]:
    return functools.partial(torch_rope.apply, spec=work.spec, positions=work.positions, backend="triton", **options)


def out_of_place(work: Workload, backward: bool, targets: tuple[float | None, float | None]) -> list[Contender]:
    exact, loose = work.checker(backward=backward), work.checker(backward=backward, exact=False)
    tables = [jax.dlpack.from_dlpack(table.contiguous()) for table in peers.cos_sin(work)]

    def pallas(xs: Any, positions: Any) -> Any:
        return jax_rope.apply(xs, work.spec, positions, backend="pallas")

    xla = functools.partial(peers.textbook, spec=work.spec, xp=jnp)
    return [
        work.copy(),
        Contender("torch", OURS, _torch_pass(_triton(work), work, backward), exact, targets[0]),
        Contender("torch", "torch.compile", _torch_pass(_compiled(work), work, backward), loose),
        *([_liger(work, backward)] if peers.Liger.supports(work) else []),
        Contender("jax", OURS, _jax_pass(pallas, work, backward, work.jax_positions), exact, targets[1]),
        Contender("jax", "XLA", _jax_pass(xla, work, backward, *tables), loose),
    ]


def in_place(work: Workload, target: float | None) -> list[Contender]:
    call = functools.partial(_triton(work, inplace=True), tuple(x.clone() for x in work.xs))
    return [work.copy(), Contender("torch", OURS, call, work.checker(), target)]


def packed(work: Workload, sequences: int, target: float) -> list[Contender]:
    """`make_positions` and `apply` together, on sequences of random lengths."""
    tokens = work.case.length
    cuts = np.random.default_rng(0).choice(np.arange(1, tokens), sequences - 1, replace=False)
    host = np.array([0, *np.sort(cuts), tokens], np.int32)
    check = work.checker(positions=reference.make_positions(tokens, cu_seqlens=host))

    def step(package: Any, backend: str, xs: Any, cu_seqlens: Any) -> Any:
        return package.apply(xs, work.spec, package.make_positions(tokens, cu_seqlens=cu_seqlens), backend=backend)

    in_torch = functools.partial(step, torch_rope, "triton", work.xs, torch.tensor(host, device="cuda"))
    in_jax = functools.partial(jax.jit(functools.partial(step, jax_rope, "pallas")), work.jax_xs, jnp.asarray(host))
    return [
        work.copy(),
        Contender("torch", OURS, in_torch, check, target),
        Contender("jax", OURS, in_jax, check, target),
    ]


def decode(work: Workload, target: float) -> list[Contender]:
    members = tuple(x.clone() for x in work.xs)
    return [
        _liger(work, backward=False),
        Contender("torch", OURS, functools.partial(_triton(work), work.xs), work.checker(), target),
        Contender(
            "torch", f"{OURS} (in place)", functools.partial(_triton(work, inplace=True), members), work.checker()
        ),
        Contender("torch", "torch.compile", functools.partial(_compiled(work), work.xs), work.checker(exact=False)),
    ]
