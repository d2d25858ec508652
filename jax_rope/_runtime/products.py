"""An Op that fuses a product with what follows: when to take it, and how it borrows the two steps' derivative."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jax_rope._runtime import backends, dispatch
from jax_rope._runtime.op import Op
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import gemm as gemm_rules
from shared_specs._rotation import Rotation

Steps = Callable[[Any, Sequence[jax.Array]], Sequence[jax.Array]]  # of the operands, and of what the kernel kept


def may_fuse(x: Any, backend: str) -> bool:
    """Ask outside `jit`, where x may still have a device."""
    if backend == "auto":
        return backends.platform_of(x) == "cuda" and backends.has_hopper()
    return backend != backends.PORTABLE


def obstacle(x: Any, members: Members, rotation: Rotation, is_quantised: bool = False) -> Obstacle | None:
    """The kernel has no masks, and reads shared memory only at multiples of 16 bytes."""
    if x.shape[-1] % 64 or rotation.pairs % 8 or not gemm_rules.fits(x, members, rotation, is_quantised):
        return Obstacle("the fused product does not take these heads", expected=True)
    return backends.wgmma_obstacle()


def fuses(op: Op, given: Any, channels: int, backend: str) -> bool:
    """A named backend does wherever it can. `given.x` is the product's left side."""
    if backend != "auto":
        return op.obstacle(given) is None
    tokens, depth = math.prod(given.x.shape[:-1]), given.x.shape[-1]
    if backends.obstacle(op, jax.tree.map(jax.typeof, given), "cuda") or tokens % 8:
        return False
    return gemm_rules.repays(tokens, depth, channels, channels, backends.processors())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def fused(op: Op, training: Op, steps: Steps, backend: str, given: Any) -> list[jax.Array]:
    """`op`. Under differentiation it is `training`, whose further results are what it keeps for `steps`."""
    return dispatch.bind(op, given, backend)


@functools.partial(fused.defjvp, symbolic_zeros=True)
def _with_tangents(op: Op, training: Op, steps: Steps, backend: str, primals: Any, tangents: Any) -> Any:
    """Only what has a tangent is differentiated, so a frozen weight costs no product with zeros."""
    leaves, tree = jax.tree.flatten(primals[0])
    moving = {at: each for at, each in enumerate(jax.tree.leaves(tangents)) if not isinstance(each, SymbolicZero)}

    def both(moved: dict[int, jax.Array]) -> list[jax.Array]:
        given = jax.tree.unflatten(tree, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])
        outs = dispatch.bind(training, jax.lax.stop_gradient(given), backend)
        count = len(jax.tree.leaves(op.labels(given)[1]))
        # The compiler drops the steps' own results, and keeps only their derivative.
        return list(map(dispatch.attached, outs[:count], steps(given, outs[count:])))

    return jax.jvp(both, [{at: leaves[at] for at in moving}], [moving])
