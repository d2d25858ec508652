"""`apply` as a Flax NNX module. Only this module needs flax."""

from typing import Any

from flax import nnx

from jax_rope import _api, _dispatch
from shared_specs import _checks
from shared_specs._spec import RopeSpec
from shared_specs._values import choice

__all__ = ["RotaryEmbedding"]


class RotaryEmbedding(nnx.Module):
    """Holds `apply`'s settings and no state."""

    def __init__(self, spec: RopeSpec, *, layout: str = "bshd", backend: str = "auto") -> None:
        _checks.rotation_key(spec, inverse=False)
        self.spec = spec
        self.layout = choice("layout", layout, _checks.LAYOUTS)
        self.backend = choice("backend", backend, _dispatch.BACKENDS)

    def __call__(self, x: Any, positions: Any, *, inverse: bool = False) -> Any:
        return _api.apply(x, self.spec, positions, layout=self.layout, inverse=inverse, backend=self.backend)
