"""`apply`, `qkv.project` and `mhc` as Flax NNX modules. Only this module needs flax."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rope import mhc
from jax_rope._ops.qkv.api import project
from jax_rope._ops.rotate.api import apply
from jax_rope._runtime.backends import BACKENDS
from shared_specs import _layouts, _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag, normal

__all__ = ["HyperConnection", "HyperStack", "QkvProjection", "RotaryEmbedding"]


class RotaryEmbedding(nnx.Module):
    """Holds `apply`'s settings and no state."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        rotate_rules.check_module_spec(spec)
        self.spec = spec
        self.layout = choice("layout", layout, _layouts.LAYOUTS)
        self.backend = choice("backend", backend, BACKENDS)

    def __call__(self, x: Any, positions: Any, *, inverse: bool = False) -> Any:
        return apply(x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend)


class HyperConnection(nnx.Module):
    """`layer` inside a hyper-connection, with float32 parameters. Further arguments of a call go to `layer`.

    With `norm`, the layer's input is RMS-normalised with `eps`, and multiplied by the parameter `gain`.
    """

    norm = False  # for a module that was stored without one
    eps = 1e-6

    def __init__(
        self,
        layer: Any,
        streams: int,
        width: int,
        spec: MhcSpec = _mhc.DEFAULT,
        *,
        rngs: nnx.Rngs,
        norm: bool = False,
        eps: float = 1e-6,
        backend: str = "auto",
    ) -> None:
        _mhc.key(spec)
        mhc_rules.check_layer(layer)
        self.layer, self.spec, self.backend = layer, spec, choice("backend", backend, BACKENDS)
        weight, bias = mhc_rules.parameter_shapes(streams, width)
        self.weight = nnx.Param(nnx.initializers.xavier_uniform()(rngs.params(), weight, jnp.float32))
        self.alpha = nnx.Param(jnp.full(3, mhc_rules.INITIAL_ALPHA, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(bias, jnp.float32))
        self.norm, self.eps = flag("norm", norm), normal("eps", eps)
        if norm:
            self.gain = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        def layer(gathered: jax.Array) -> Any:
            return self.layer(gathered, *args, **kwargs)

        if not self.norm:
            return mhc.hyper_connect(x, layer, self.weight, self.alpha, self.bias, self.spec, backend=self.backend)
        mhc_rules.check_block(layer, self.spec)
        line, carry = self._input(mhc.enter, x)
        return mhc.leave(carry, layer(line), backend=self.backend)

    def _input(self, step: Any, *before: Any) -> Any:
        """`step` is `enter` or `advance`."""
        options = {"gain": self.gain if self.norm else None, "eps": self.eps, "backend": self.backend}
        return step(*before, self.weight, self.alpha, self.bias, self.spec, **options)


class HyperStack(nnx.Module):
    """`HyperConnection` blocks in turn, joined by `mhc.advance`. Further arguments of a call go to every layer.

    It holds them as `.layers`, as `nnx.Sequential` does. One with a `__call__` of its own is called as it is.

    Args:
        gather: For shifted blocks. It gives the last streams gathered by the last `h_pre`, in place of the streams.
    """

    def __init__(self, blocks: Iterable[HyperConnection], *, gather: bool = False) -> None:
        self.layers = nnx.List(blocks)
        self.gather = flag("gather", gather)
        mhc_rules.check_stack(list(self.layers), HyperConnection, gather)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        carry: Any = None
        branch: Any = None
        backend = "auto"
        for block in self.layers:
            if type(block).__call__ is not HyperConnection.__call__:
                x = block(x if carry is None else mhc.leave(carry, branch, backend=backend), *args, **kwargs)
                carry = None
                continue
            line, carry = block._input(mhc.enter, x) if carry is None else block._input(mhc.advance, carry, branch)
            branch, backend = block.layer(line, *args, **kwargs), block.backend
        x = x if carry is None else mhc.leave(carry, branch, backend=backend)
        return mhc.aggregate(x, carry.h_pre, backend=backend) if self.gather else x


class QkvProjection(nnx.Module):
    """`qkv.project` with its weights, from a layer's input to the q, k and v that attention takes.

    Args:
        features: The channels of the input.
        spec: None for a layer that does not rotate.
        head_dim: The channels of a head. By default, all of them rotate: `spec.rotary_dim`.
        v_dim, gate, k_is_v: As in `qkv.split`.
        bias: Whether the product has one.
        qk_norm: Whether q and k are normalised. The four arguments after `gains` are then as in `QkNorm`.
        gains: Whether that norm has weights.
        param_dtype: That of the parameters. The product takes the dtype of its input.
    """

    # For a module that was stored without them.
    head_dim: int | None = None
    v_dim: int | None = None
    gate: str | None = None
    k_is_v = values = is_norm_bare = False

    def __init__(
        self,
        features: int,
        spec: RopeSpec | None,
        *,
        heads: int,
        kv_heads: int,
        rngs: nnx.Rngs,
        head_dim: int | None = None,
        v_dim: int | None = None,
        gate: str | None = None,
        k_is_v: bool = False,
        bias: bool = False,
        qk_norm: bool = False,
        gains: bool = True,
        eps: float = 1e-6,
        zero_centered: bool = False,
        across_heads: bool = False,
        values: bool = False,
        order: str = "blocked",
        layout: str = "bshd",
        backend: str = "auto",
        param_dtype: Any = jnp.float32,
    ) -> None:
        if spec is not None:
            rotate_rules.check_module_spec(spec)
        self.spec, self.heads, self.kv_heads, self.order = spec, heads, kv_heads, order
        self.head_dim, self.v_dim, self.gate, self.k_is_v = qkv_rules.module_width(spec, head_dim), v_dim, gate, k_is_v
        norm = qkv_rules.module_norm(qk_norm, eps, zero_centered, across_heads, values, gains)
        self.eps, self.zero_centered, self.across_heads = norm.eps, norm.zero_centered, norm.across_heads
        self.values, self.is_norm_bare = norm.values, not gains
        self.layout, self.backend = choice("layout", layout, _layouts.LAYOUTS), choice("backend", backend, BACKENDS)
        shape, gain_shapes = qkv_rules.module_shapes(features, self)
        bound = qkv_rules.initial_bound(features)

        def uniform(shape: tuple[int, ...]) -> Any:
            return nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self.weight, self.bias = uniform(shape), uniform(shape[:1]) if flag("bias", bias) else None
        self.q_weight, self.k_weight = (
            nnx.Param(jnp.full(gain, not zero_centered, param_dtype)) if qk_norm and gains else None
            for gain in gain_shapes
        )

    def __call__(self, x: Any, positions: Any = None, *, q_factor: Any = None) -> tuple[jax.Array, ...]:
        weight, bias = (None if each is None else each[...].astype(x.dtype) for each in (self.weight, self.bias))
        return project(x, weight, self.spec, positions, bias=bias, q_factor=q_factor, **qkv_rules.module_keywords(self))
