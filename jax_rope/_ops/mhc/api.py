"""The functions of `jax_rope.mhc`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.mhc.op.block import Close, Open, Unopened
from jax_rope._ops.mhc.op.coefficients import Logits, Project, Sinkhorn, Unprojected, mappings
from jax_rope._ops.mhc.op.mixing import Aggregate, Combine, Streams
from jax_rope._runtime import arguments, dispatch, sharding
from shared_specs import _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._values import flag


@functools.partial(jax.jit, static_argnums=(0, 2))
def _run(op: Any, given: Any, backend: str) -> Any:
    return dispatch.call(op, jax.tree.map(jnp.asarray, given), backend)


_mappings = jax.jit(mappings, static_argnums=(3, 4, 5), static_argnames="raw")


def _check(backend: str, x: Any, **named: Any) -> None:
    arguments.check_arrays(backend, x=x, **mhc_rules.by_name(**named))
    mhc_rules.check(x, **named)


@arguments.unwrapping
def sinkhorn(logits: Any, spec: MhcSpec = _mhc.DEFAULT, *, backend: str = "auto") -> jax.Array:
    """Makes each matrix of `logits`, `[..., n, n]`, nearly doubly stochastic. The result has the same dtype."""
    arguments.check_arrays(backend, logits=logits)
    mhc_rules.check_logits(logits)
    _mhc.key(spec)
    return _run(Sinkhorn(spec), Logits(logits), backend)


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
    _check(backend, x, weight=weight, alpha=alpha, bias=bias)
    _mhc.key(spec)
    statistics = _run(Project(), Unprojected(x, weight), backend)
    return _mappings(statistics, alpha, bias, x.shape[-2], spec, backend, raw=flag("raw", raw))


@arguments.unwrapping
def aggregate(x: Any, h_pre: Any, *, backend: str = "auto") -> jax.Array:
    """A layer's input: `sum_j h_pre[j] x[j]`, in the dtype of `x`."""
    _check(backend, x, h_pre=h_pre)
    return _run(Aggregate(), Streams(x, gather=h_pre), backend)["gathered"]


@arguments.unwrapping
def combine(x: Any, branch: Any, h_post: Any, h_res: Any, bias: Any = None, *, backend: str = "auto") -> jax.Array:
    """The next streams: `out[i] = sum_j h_res[j, i] x[j] + h_post[i] (branch + bias)`, in the dtype of `x`."""
    _check(backend, x, branch=branch, h_post=h_post, h_res=h_res, **({} if bias is None else {"branch_bias": bias}))
    return _run(Combine(), Streams(x, matrix=h_res, spread=h_post, line=branch, bias=bias), backend)["mixed"]


@arguments.unwrapping
def hyper_connect(
    x: Any,
    layer: Callable[[jax.Array], Any],
    weight: Any,
    alpha: Any,
    bias: Any,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    backend: str = "auto",
) -> jax.Array:
    """`coefficients`, `aggregate`, `layer` and `combine`, with one write of the streams' gradient.

    Args:
        layer: Called once, with `[..., width]`. It returns that shape, in any float dtype.
    """
    _check(backend, x, weight=weight, alpha=alpha, bias=bias)
    _mhc.key(spec)
    mhc_rules.check_layer(layer)
    opened = _run(Open(spec), Unopened(x, weight, alpha, bias), backend)
    _check(backend, x, layer=(branch := layer(opened.gathered)))
    branch = sharding.resharded(branch, jax.typeof(opened.gathered).sharding.spec)
    x, h_res = jax.lax.stop_gradient((x, opened.h_res))
    closed = _run(Close(), Streams(x, matrix=h_res, spread=opened.h_post, line=branch), backend)
    return dispatch.attached(closed["mixed"], opened.anchor)
