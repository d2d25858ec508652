"""`rms_norm_apply`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_rope._ops.heads.op import Finish, Unfinished
from jax_rope._runtime import arguments, dispatch, lowering
from jax_rope._runtime.sources import Unaligned
from shared_specs import RopeSpec, Tables, _checks
from shared_specs._members import Member
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._qk_norm import Options

_Arrays = TypeVar("_Arrays")


@arguments.unwrapping
def rms_norm_apply(
    x: _Arrays,
    weight: Any,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    across_heads: bool = False,
    layout: str = "bshd",
    backend: str = "auto",
) -> _Arrays:
    """Normalises each head by its root mean square, multiplies it by `weight`, and rotates it as `apply` does.

    Args:
        weight: One `[width]` array of any float dtype for each member of `x`. None stands for no gain.
        spec, positions: As in `apply`, or None for no rotation.
        eps: Added to the mean square.
        zero_centered: Multiplies by `1 + weight`, as Gemma does.
        across_heads: Takes the mean over all of a token's heads, as OLMo 2 does. A weight is then `[heads * width]`.
    """
    named = arguments.members(x, backend)
    members = tuple(named.values())
    by = arguments.sources(named, spec, positions, layout, optional=True, per_head=True)
    weights = qk_norm_rules.weights_by_name(weight, len(members))
    arguments.check_arrays(backend, **qk_norm_rules.present(weights))
    member = Member(norm=Options.checked(eps, zero_centered, across_heads), rotates=spec is not None)
    op = Finish(by.rotation, layout, member)
    qk_norm_rules.check_weights(weights, members, layout, across_heads)
    return cast(_Arrays, _checks.repack(x, _run(members, (tuple(weights.values()), by), op, backend)))


@lowering.jit_showing_slices
def _run(members: Sequence[Any], others: tuple[Sequence[Any], Unaligned], op: Finish, backend: str) -> list[jax.Array]:
    weights, by = others
    xs, gains = jax.tree.map(jnp.asarray, (members, weights))
    return dispatch.call(op, Unfinished(xs, gains, by.aligned()), backend)
