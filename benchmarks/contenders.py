"""Who is timed in each benchmark. The first contender is the one that the others are measured against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_rope
import torch_rope
from benchmarks import peers
from benchmarks.passes import noise, within
from benchmarks.workload import Contender, Workload, pack, to_jax
from shared_specs import reference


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
    cos, sin = map(work.per_channel, peers.cos_sin(work))
    return peers.compiled(lambda xs: peers.textbook(xs, cos, sin, work.spec, torch))


def _liger(work: Workload, backward: bool) -> Contender:
    liger, check = peers.Liger(work), work.checker(backward=backward, exact=False)
    call = liger.backward if backward else liger.forward
    return Contender("Liger", call, lambda outs: check([out.transpose(1, 2) for out in outs]))


def _triton(work: Workload, **options: Any) -> Callable[[Any], Any]:
    return functools.partial(work.rotate, torch_rope, sources=work.sources, backend="triton", **options)


def out_of_place(work: Workload, backward: bool, targets: tuple[float | None, float | None]) -> list[Contender]:
    exact, loose = work.checker(backward=backward), work.checker(backward=backward, exact=False)
    pallas = functools.partial(work.rotate, jax_rope, backend="pallas")
    ours = [
        work.copy(),
        Contender("torch_rope", _torch_pass(_triton(work), work, backward), exact, targets[0]),
        Contender("jax_rope", _jax_pass(pallas, work, backward, work.jax_sources), exact, targets[1]),
    ]
    if work.source != "positions":  # The peers read tables anyway, so their times would repeat.
        return ours
    xla = functools.partial(peers.textbook, spec=work.spec, xp=jnp)
    return [
        *ours,
        Contender("torch.compile", _torch_pass(_compiled(work), work, backward), loose),
        *([_liger(work, backward)] if peers.Liger.supports(work) else []),
        Contender("XLA", _jax_pass(xla, work, backward, *to_jax(peers.cos_sin(work))), loose),
    ]


def in_place(work: Workload, target: float | None) -> list[Contender]:
    call = functools.partial(_triton(work, inplace=True), tuple(x.clone() for x in work.xs))
    return [work.copy(), Contender("torch_rope", call, work.checker(), target)]


def packed(work: Workload, sequences: int, target: float) -> list[Contender]:
    """`make_positions` and `apply` together, on sequences of random lengths."""
    tokens = work.case.length
    host = pack(tokens, sequences).cpu().numpy()
    check = work.checker(positions=reference.make_positions(tokens, cu_seqlens=host))

    def step(package: Any, backend: str, xs: Any, cu_seqlens: Any) -> Any:
        return package.apply(xs, work.spec, package.make_positions(tokens, cu_seqlens=cu_seqlens), backend=backend)

    in_torch = functools.partial(step, torch_rope, "triton", work.xs, torch.tensor(host, device="cuda"))
    in_jax = functools.partial(jax.jit(functools.partial(step, jax_rope, "pallas")), work.jax_xs, jnp.asarray(host))
    return [
        work.copy(),
        Contender("torch_rope", in_torch, check, target),
        Contender("jax_rope", in_jax, check, target),
    ]


def decode(work: Workload, target: float, norm_target: float) -> list[Contender]:
    def ours(xs: Any, inplace: bool) -> Callable[[], Any]:
        return functools.partial(torch_rope.apply, xs, work.spec, work.positions, backend="triton", inplace=inplace)

    weights = tuple(1 + noise(x.shape[-1]) / 4 for x in work.xs)
    norm = functools.partial(torch_rope.rms_norm_apply, work.xs, weights, work.spec, work.positions)
    return [
        _liger(work, backward=False),
        Contender("torch_rope", ours(work.xs, False), work.checker(), target),
        Contender("torch_rope in place", ours(tuple(x.clone() for x in work.xs), True), work.checker()),
        Contender(
            "with QK-norm", functools.partial(norm, backend="triton"), within(norm(backend="torch"), 0.004), norm_target
        ),
        Contender("torch.compile", functools.partial(_compiled(work), work.xs), work.checker(exact=False)),
    ]


def training(work: Workload, backward: bool, target: float, norm_target: float | None) -> list[Contender]:
    """Eager calls on tensors that need a gradient. Liger overwrites its tensors, so each contender has its own."""
    from liger_kernel.ops.rope import LigerRopeFunction

    tables = [work.per_channel(table[:, :, 0]) for table in peers.cos_sin(work)]
    weights = tuple((1 + noise(x.shape[-1]) / 4).requires_grad_() for x in work.xs)

    def step(function: Callable[[Any], Any], *others: torch.Tensor) -> Callable[[], Any]:
        xs = tuple(x.transpose(1, 2).clone().requires_grad_() for x in work.xs)
        grads = tuple(x.detach().clone() for x in xs)
        return lambda: torch.autograd.grad(function(xs), (*xs, *others), grads) if backward else function(xs)

    def norm(xs: Any, backend: str = "triton") -> Any:
        return torch_rope.rms_norm_apply(xs, weights, work.spec, work.positions, layout="bhsd", backend=backend)

    def rotate(xs: Any) -> Any:
        return torch_rope.apply(xs, work.spec, work.positions, layout="bhsd", backend="triton")

    def check(exact: bool) -> Callable[[Any], None]:
        return lambda outs: work.checker(backward=backward, exact=exact)([out.transpose(1, 2) for out in outs])

    wanted = [each.detach() for each in step(functools.partial(norm, backend="torch"), *weights)()]
    return [
        Contender("Liger", step(lambda xs: LigerRopeFunction.apply(*xs, *tables)), check(False)),
        Contender("torch_rope", step(rotate), check(True), target),
        Contender("with QK-norm", step(norm, *weights), within(wanted, 0.01), norm_target),
    ]
