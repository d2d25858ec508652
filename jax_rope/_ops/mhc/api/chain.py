"""mHC around whole layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.mhc.api.steps import check_streams, run
from jax_rope._ops.mhc.op.block import Close, Open
from jax_rope._ops.mhc.op.mixing import Combine, Streams
from jax_rope._ops.mhc.op.seam import Enter
from jax_rope._runtime import arguments, dispatch, sharding
from shared_specs import _mhc
from shared_specs._mhc import AnyCarry, MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops.mhc_operands import Seam
from shared_specs._values import normal

for _kind in (_mhc.Carry, _mhc.ShiftedCarry):
    jax.export.register_namedtuple_serialization(_kind, serialized_name=f"rope_kernels.{_kind.__name__}")


def _check_carry(backend: str, carry: AnyCarry, spec: MhcSpec | None, **named: Any) -> None:
    mhc_rules.check_carry(functools.partial(arguments.check_arrays, backend), carry, spec, **named)


def _across(given: Seam, spec: MhcSpec, eps: float, backend: str) -> tuple[jax.Array, AnyCarry]:
    found = run(Enter(spec, normal("eps", eps)), given, backend)
    return found.line, _mhc.carry_type(spec)(found.streams, found.h_pre, found.h_post, found.h_res)


@arguments.unwrapping
def enter(
    x: Any,
    weight: Any,
    alpha: Any,
    bias: Any,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    gain: Any = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[jax.Array, AnyCarry]:
    """The first layer's input, `[..., width]`, and the carry that `advance` or `leave` takes after that layer.

    Args:
        x, weight, alpha, bias: As in `coefficients`.
        gain: `[width]`. With it, the layer's input is RMS-normalised with `eps`, and multiplied by it.
    """
    _mhc.key(spec)
    check_streams(backend, x, weight=weight, alpha=alpha, bias=bias, gain=gain)
    first_stream = None
    if spec.shifted:
        zeros = jnp.zeros_like(x[..., 0], jnp.float32)
        first_stream = jnp.concatenate([zeros[..., :1] + 1, zeros[..., 1:]], -1)
    return _across(Seam(x, weight, alpha, bias, gain, first_stream), spec, eps, backend)


@arguments.unwrapping
def advance(
    carry: AnyCarry,
    branch: Any,
    weight: Any,
    alpha: Any,
    bias: Any,
    spec: MhcSpec = _mhc.DEFAULT,
    *,
    gain: Any = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[jax.Array, AnyCarry]:
    """`leave` and then `enter`, in fewer passes: the next layer's input and carry.

    Args:
        branch: The last layer's output, `[..., width]`, in any float dtype.
        weight, alpha, bias, gain: Those of the next layer.
    """
    _mhc.key(spec)
    _check_carry(backend, carry, spec, branch=branch, weight=weight, alpha=alpha, bias=bias, gain=gain)
    gather = carry.h_pre if spec.shifted else None
    given = Seam(carry.streams, weight, alpha, bias, gain, gather, carry.h_res, carry.h_post, branch)
    return _across(given, spec, eps, backend)


@arguments.unwrapping
def leave(carry: AnyCarry, branch: Any, *, backend: str = "auto") -> jax.Array:
    """The streams after the layer whose output is `branch`."""
    _check_carry(backend, carry, None, branch=branch)
    terms = Streams(carry.streams, matrix=carry.h_res, spread=carry.h_post, line=branch)
    return run(Combine(), terms, backend)["mixed"]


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
    """`enter`, `layer` and `leave`, with one write of the streams' gradient.

    Args:
        layer: Called once, with `[..., width]`. It returns that shape, in any float dtype.
    """
    check_streams(backend, x, weight=weight, alpha=alpha, bias=bias)
    _mhc.key(spec)
    mhc_rules.check_block(layer, spec)
    opened = run(Open(spec), Seam(x, weight, alpha, bias), backend)
    check_streams(backend, x, layer=(branch := layer(opened.line)))
    branch = sharding.resharded(branch, jax.typeof(opened.line).sharding.spec)
    x, h_res = jax.lax.stop_gradient((x, opened.h_res))
    closed = run(Close(), Streams(x, matrix=h_res, spread=opened.h_post, line=branch), backend)
    return dispatch.attached(closed["mixed"], opened.streams)
