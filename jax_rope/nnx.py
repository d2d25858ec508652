"""`apply`, `qkv.project` and `mhc.hyper_connect` as Flax NNX modules. Only this module needs flax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rope._ops.mhc.api import hyper_connect
from jax_rope._ops.qkv.api import project
from jax_rope._ops.rotate.api import apply
from jax_rope._runtime.backends import BACKENDS
from shared_specs import _layouts, _mhc
from shared_specs._mhc import MhcSpec
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag

__all__ = ["HyperConnection", "QkvProjection", "RotaryEmbedding"]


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
    """`layer` inside a hyper-connection, with float32 parameters. Further arguments of a call go to `layer`."""

    def __init__(
        self,
        layer: Any,
        streams: int,
        width: int,
        spec: MhcSpec = _mhc.DEFAULT,
        *,
        rngs: nnx.Rngs,
        backend: str = "auto",
    ) -> None:
        _mhc.key(spec)
        mhc_rules.check_layer(layer)
        self.layer, self.spec, self.backend = layer, spec, choice("backend", backend, BACKENDS)
        weight, bias = mhc_rules.parameter_shapes(streams, width)
        self.weight = nnx.Param(nnx.initializers.xavier_uniform()(rngs.params(), weight, jnp.float32))
        self.alpha = nnx.Param(jnp.full(3, mhc_rules.INITIAL_ALPHA, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(bias, jnp.float32))

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        def layer(gathered: jax.Array) -> Any:
            return self.layer(gathered, *args, **kwargs)

        weight, alpha, bias = self.weight[...], self.alpha[...], self.bias[...]
        return hyper_connect(x, layer, weight, alpha, bias, self.spec, backend=self.backend)


class QkvProjection(nnx.Module):
    """`qkv.project` with its weights, from a layer's input to the q, k and v that attention takes.

    Args:
        features: The channels of the input.
        head_dim: The channels of a head. By default, all of them rotate: `spec.rotary_dim`.
        bias: Whether the product has one.
        qk_norm: Whether q and k are normalised, with weights. The next three arguments are then as in `QkNorm`.
        param_dtype: That of the parameters. The product takes the dtype of its input.
    """

    def __init__(
        self,
        features: int,
        spec: RopeSpec,
        *,
        heads: int,
        kv_heads: int,
        rngs: nnx.Rngs,
        head_dim: int | None = None,
        bias: bool = False,
        qk_norm: bool = False,
        eps: float = 1e-6,
        zero_centered: bool = False,
        across_heads: bool = False,
        order: str = "blocked",
        layout: str = "bshd",
        backend: str = "auto",
        param_dtype: Any = jnp.float32,
    ) -> None:
        rotate_rules.check_module_spec(spec)
        self.spec, self.heads, self.kv_heads, self.order = spec, heads, kv_heads, order
        self.eps, self.zero_centered, self.across_heads = qkv_rules.module_norm(
            qk_norm, eps, zero_centered, across_heads
        )
        self.layout, self.backend = choice("layout", layout, _layouts.LAYOUTS), choice("backend", backend, BACKENDS)
        width = spec.rotary_dim if head_dim is None else head_dim
        shape, gains = qkv_rules.module_shapes(features, heads, kv_heads, width, spec.rotary_dim, order, across_heads)
        bound = qkv_rules.initial_bound(features)

        def uniform(shape: tuple[int, ...]) -> Any:
            return nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self.weight, self.bias = uniform(shape), uniform(shape[:1]) if flag("bias", bias) else None
        self.q_weight, self.k_weight = (
            nnx.Param(jnp.full(gain, not zero_centered, param_dtype)) if qk_norm else None for gain in gains
        )

    def __call__(self, x: Any, positions: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        weight, bias = (None if each is None else each[...].astype(x.dtype) for each in (self.weight, self.bias))
        norm = None
        if self.q_weight is not None:
            norm = QkNorm(
                self.q_weight,
                self.k_weight,
                eps=self.eps,
                zero_centered=self.zero_centered,
                across_heads=self.across_heads,
            )
        return project(
            x,
            weight,
            self.spec,
            positions,
            heads=self.heads,
            kv_heads=self.kv_heads,
            bias=bias,
            norm=norm,
            order=self.order,
            layout=self.layout,
            backend=self.backend,
        )
