"""The steps of mHC, one by one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.mhc.op.coefficients import Project, Sinkhorn, mappings
from jax_rope._ops.mhc.op.mixing import Aggregate, Combine, Streams
from jax_rope._runtime import arguments, dispatch
from shared_specs import MhcSpec, _mhc
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import Logits, Projected
from shared_specs._values import flag


@functools.partial(jax.jit, static_argnums=(0, 2))
def run(op: Any, given: Any, backend: str) -> Any:
    return dispatch.call(op, jax.tree.map(jnp.asarray, given), backend)


_mappings = jax.jit(mappings, static_argnums=(3, 4, 5), static_argnames="raw")


def check_streams(backend: str, x: Any, **named: Any) -> None:
    mhc_rules.check_streams(functools.partial(arguments.check_arrays, backend), x, **named)


@arguments.unwrapping
def sinkhorn(logits: Any, spec: MhcSpec = _mhc.DEFAULT, *, backend: str = "auto") -> jax.Array:
    """Makes each matrix of `logits`, `[..., n, n]`, nearly doubly stochastic. The result has the same dtype."""
    arguments.check_arrays(backend, logits=logits)
    mhc_rules.check_logits(logits)
    _mhc.key(spec)
    return run(Sinkhorn(spec), Logits(logits), backend)


@arguments.unwrapping
def coefficients(
    x: Any,
    weight: Any,
    alpha: Any,
    bias: Any,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    raw: bool = False,
    backend: str = "auto",
) -> tuple[jax.Array, ...]:
    """`h_pre`, `h_post` and `h_res` in float32, as `aggregate` and `combine` take them.

    Args:
        x: The streams, `[..., n, width]`.
        weight: `[n * n + 2 * n, n * width]`. Its rows are those of `h_pre`, of `h_post`, and of the matrix by rows.
        alpha: `[3]`, the scale of each mapping's logits.
        bias: `[n * n + 2 * n]`.
        raw: Leaves `h_res` as its logits, before `sinkhorn`, and adds each token's root mean square, as `[..., 1]`.
    """
    check_streams(backend, x, weight=weight, alpha=alpha, bias=bias)
    _mhc.key(spec)
    statistics = run(Project(), Projected(x, weight), backend)
    return _mappings(statistics, alpha, bias, x.shape[-2], spec, backend, raw=flag("raw", raw))


@arguments.unwrapping
def aggregate(x: Any, h_pre: Any, *, backend: str = "auto") -> jax.Array:
    """A layer's input: `sum_j h_pre[j] x[j]`, in the dtype of `x`."""
    check_streams(backend, x, h_pre=h_pre)
    return run(Aggregate(), Streams(x, gather=h_pre), backend)["gathered"]


@arguments.unwrapping
def combine(x: Any, branch: Any, h_post: Any, h_res: Any, bias: Any = None, *, backend: str = "auto") -> jax.Array:
    """The next streams: `out[i] = sum_j h_res[j, i] x[j] + h_post[i] (branch + bias)`, in the dtype of `x`."""
    check_streams(backend, x, branch=branch, h_post=h_post, h_res=h_res, branch_bias=bias)
    return run(Combine(), Streams(x, matrix=h_res, spread=h_post, line=branch, bias=bias), backend)["mixed"]
