"""`apply`, `qkv.project` and `mhc` as Flax NNX modules. Only this module needs flax."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rope import mhc
from jax_rope._ops.qkv.api import project
from jax_rope._ops.rotate.api import apply
from jax_rope._runtime.backends import BACKENDS
from shared_specs import MhcSpec, RopeSpec, _layouts, _mhc, _modules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._values import choice, flag

__all__ = ["HyperConnection", "HyperStack", "QkvProjection", "RotaryEmbedding"]


def _parameter(made: Any, metadata: Mapping[str, Any] | None) -> Any:
    """From what an initialiser has `made`. Flax's matrices are `[inputs, outputs]`, and ours are their transposes."""
    named = dict(metadata or {})
    if isinstance(made, nnx.VariableMetadata):  # of `nnx.with_partitioning`
        made, named = made.raw_value, {**made.metadata, **named}
    for key in named.keys() & {"out_sharding", "sharding_names", "sharding"}:
        named[key] = (*named[key], *[None] * (made.ndim - len(named[key])))[::-1]
    return nnx.Param(made.T, **named)


class RotaryEmbedding(nnx.Module):
    """Holds `apply`'s settings and no state."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        _modules.check_spec(spec)
        self.spec = spec
        self.layout = choice("layout", layout, _layouts.LAYOUTS)
        self.backend = choice("backend", backend, BACKENDS)

    def __call__(self, x: Any, positions: Any, *, inverse: bool = False) -> Any:
        return apply(x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend)


class HyperConnection(_modules.ConnectionSettings, nnx.Module):
    """`layer` inside a hyper-connection, with float32 parameters. Further arguments of a call go to `layer`.

    With `norm`, the layer's input is RMS-normalised with `eps`, and multiplied by the parameter `gain`.
    `kernel_init` and `kernel_metadata` are as in Flax's layers, for `weight` as `[streams * width, logits]`.
    """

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
        kernel_init: Any = None,
        kernel_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._configure(layer, spec, norm, eps)
        self.backend = choice("backend", backend, BACKENDS)
        weight, bias = _modules.connection_shapes(streams, width)
        if kernel_init is None:
            made = nnx.initializers.xavier_uniform()(rngs.params(), weight, jnp.float32).T
        else:
            made = kernel_init(rngs.params(), weight[::-1], jnp.float32)
        self.weight = _parameter(made, kernel_metadata)
        self.alpha = nnx.Param(jnp.full(3, _modules.INITIAL_ALPHA, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(bias, jnp.float32))
        if norm:
            self.gain = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return _modules.call_connection(mhc, self, x, *args, **kwargs)


class HyperStack(nnx.Module):
    """`HyperConnection` blocks in turn, joined by `mhc.advance`. Further arguments of a call go to every layer.

    It holds them as `.layers`, as `nnx.Sequential` does. One with a `__call__` of its own is called as it is.

    Args:
        gather: For shifted blocks. It gives the last streams gathered by the last `h_pre`, in place of the streams.
    """

    def __init__(self, blocks: Iterable[HyperConnection], *, gather: bool = False) -> None:
        self.layers = nnx.List(blocks)
        self.gather = flag("gather", gather)
        _modules.check_stack(list(self.layers), HyperConnection, gather)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return _modules.call_stack(mhc, self.layers, _is_plain_block, self.gather, x, *args, **kwargs)


def _is_plain_block(block: Any) -> bool:
    return type(block).__call__ is HyperConnection.__call__


class QkvProjection(_modules.ProjectionSettings, nnx.Module):
    """`qkv.project` with its weights, from a layer's input to the q, k and v that attention takes.

    Args:
        features: The channels of the input.
        spec: None for a layer that does not rotate.
        head_dim: The channels of a head. By default, all of them rotate: `spec.rotary_dim`.
        v_dim, gate, k_is_v: As in `qkv.split`.
        bias: Whether the product has one.
        qk_norm: Whether q and k are normalised. The four arguments after `gains` are then as in `QkNorm`.
        gains: Whether that norm has weights.
        dtype: That of the product and the results. By default, that of the input.
        param_dtype: That of the parameters.
        kernel_init, bias_init, scale_init: As in Flax's layers. `kernel_init` makes `[features, channels]`.
        kernel_metadata, bias_metadata, scale_metadata: As in Flax's layers, with sharding for that same shape.
    """

    dtype: Any = None  # for a module that was stored without one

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
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Any = None,
        bias_init: Any = None,
        scale_init: Any = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        scale_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
        norm = _modules.projection_norm(qk_norm, eps, zero_centered, across_heads, values, gains)
        self._configure(spec, sizes, norm, gains, layout)
        self.backend = choice("backend", backend, BACKENDS)
        shape, gain_shapes = _modules.projection_shapes(features, self)
        bound = _modules.initial_bound(features)

        def uniform(key: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return jax.random.uniform(key, shape[::-1], dtype, -bound, bound).T

        def parameter(init: Any, shape: tuple[int, ...], metadata: Any) -> Any:
            return _parameter(init(rngs.params(), shape[::-1], param_dtype), metadata)

        def gain(shape: tuple[int, ...]) -> Any:
            if scale_init is None:
                return _parameter(jnp.full(shape, not zero_centered, param_dtype), scale_metadata)
            return parameter(scale_init, shape, scale_metadata)

        self.dtype = dtype
        self.weight = parameter(kernel_init or uniform, shape, kernel_metadata)
        self.bias = parameter(bias_init or uniform, shape[:1], bias_metadata) if flag("bias", bias) else None
        self.q_weight, self.k_weight = (gain(each) if qk_norm and gains else None for each in gain_shapes)

    def __call__(self, x: Any, positions: Any = None, *, q_factor: Any = None) -> tuple[jax.Array, ...]:
        x = x if self.dtype is None else x.astype(self.dtype)
        weight, bias = (None if each is None else each[...].astype(x.dtype) for each in (self.weight, self.bias))
        return project(
            x, weight, self.spec, positions, bias=bias, q_factor=q_factor, **_modules.projection_keywords(self)
        )
