"""Manifold-constrained hyper-connections."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shared_specs import _checks, _mhc
from shared_specs._mhc import AnyCarry, Carry, MhcSpec, ShiftedCarry
from shared_specs._ops import mhc as mhc_rules
from shared_specs._values import flag, normal

__all__ = [
    "Carry",
    "ShiftedCarry",
    "advance",
    "aggregate",
    "coefficients",
    "combine",
    "enter",
    "hyper_connect",
    "leave",
    "sinkhorn",
]


def _checked(x: Any, **named: Any) -> list[Any]:
    mhc_rules.check_streams(_checks.check_ndarrays, x, **named)
    return [array.astype(np.float64) for array in (x, *named.values())]


def _sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))


def sinkhorn(logits: Any, spec: MhcSpec = _mhc.DEFAULT) -> Any:
    """A softmax of each row, and then the columns and rows normalised in turn, ending with the columns."""
    _checks.check_ndarrays(logits=logits)
    mhc_rules.check_logits(logits)
    _mhc.key(spec)
    matrix = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    matrix = matrix / matrix.sum(-1, keepdims=True) + spec.sinkhorn_eps
    for axis in [-2, *[-1, -2] * (spec.iterations - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdims=True) + spec.sinkhorn_eps)
    return matrix


def coefficients(x: Any, weight: Any, alpha: Any, bias: Any, spec: MhcSpec = _mhc.DEFAULT, *, raw: bool = False) -> Any:
    """`h_pre`, `h_post` and `h_res`, from the logits `alpha * (x @ weight.T) / rms(x) + bias` of all streams as one."""
    x, weight, alpha, bias = _checked(x, weight=weight, alpha=alpha, bias=bias)
    _mhc.key(spec)
    *tokens, n, width = x.shape
    flat = x.reshape(*tokens, n * width)
    square = np.mean(flat**2, -1, keepdims=True)
    root = np.sqrt(square + spec.norm_eps) if spec.eps_inside_root else np.sqrt(square) + spec.norm_eps
    pre, post, res = np.split(np.repeat(alpha, [n, n, n * n]) * (flat @ weight.T) / root + bias, [n, 2 * n], -1)
    logits = res.reshape(*tokens, n, n)
    matrix = logits if flag("raw", raw) else sinkhorn(logits, spec)
    h_res = matrix if spec.transposed else matrix.swapaxes(-1, -2)
    found = _sigmoid(pre) + spec.pre_eps, spec.post_scale * _sigmoid(post), h_res
    return (*found, np.sqrt(square)) if raw else found


def aggregate(x: Any, h_pre: Any) -> Any:
    """`sum_j h_pre[j] x[j]`."""
    return np.einsum("...jc,...j->...c", *_checked(x, h_pre=h_pre))


def combine(x: Any, branch: Any, h_post: Any, h_res: Any, bias: Any = None) -> Any:
    """`out[i] = sum_j h_res[j, i] x[j] + h_post[i] (branch + bias)`."""
    optional = {} if bias is None else {"branch_bias": bias}
    x, branch, h_post, h_res, *biases = _checked(x, branch=branch, h_post=h_post, h_res=h_res, **optional)
    return np.einsum("...ji,...jc->...ic", h_res, x) + h_post[..., None] * sum(biases, branch)[..., None, :]


def _input(x: Any, h_pre: Any, gain: Any, eps: float) -> Any:
    gathered, eps = aggregate(x, h_pre), normal("eps", eps)
    if gain is None:
        return gathered
    return gathered / np.sqrt(np.mean(gathered**2, -1, keepdims=True) + eps) * _checked(x, gain=gain)[1]


def enter(
    x: Any, weight: Any, alpha: Any, bias: Any, spec: MhcSpec = _mhc.DEFAULT, *, gain: Any = None, eps: float = 1e-6
) -> tuple[Any, AnyCarry]:
    """The first layer's input, which is RMS-normalised if there is a `gain`, and the carry."""
    h_pre, h_post, h_res = coefficients(x, weight, alpha, bias, spec)
    first_stream = np.broadcast_to(np.eye(x.shape[-2])[0], h_pre.shape)
    carry = _mhc.carry_type(spec)(x.astype(np.float64), h_pre, h_post, h_res)
    return _input(x, first_stream if spec.shifted else h_pre, gain, eps), carry


def leave(carry: AnyCarry, branch: Any) -> Any:
    """The streams after the layer whose output is `branch`."""
    mhc_rules.check_carry(_checks.check_ndarrays, carry, None, branch=branch)
    return combine(carry.streams, branch, carry.h_post, carry.h_res)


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
) -> tuple[Any, AnyCarry]:
    """`leave` and then `enter`. If the spec is shifted, the `h_pre` that is carried gathers the layer's input."""
    _mhc.key(spec)
    mhc_rules.check_carry(_checks.check_ndarrays, carry, spec)
    _, after = enter(leave(carry, branch), weight, alpha, bias, spec)
    return _input(after.streams, (carry if spec.shifted else after).h_pre, gain, eps), after


def hyper_connect(
    x: Any, layer: Callable[[Any], Any], weight: Any, alpha: Any, bias: Any, spec: MhcSpec = _mhc.DEFAULT
) -> Any:
    """The whole block around `layer`."""
    gathered, carry = enter(x, weight, alpha, bias, spec)
    mhc_rules.check_block(layer, spec)
    return leave(carry, layer(gathered))
