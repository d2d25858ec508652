"""`qkv.project` as a module."""

from typing import Any

import torch

from shared_specs import RopeSpec, _modules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._values import choice, flag
from torch_rope import qkv
from torch_rope._runtime import backends, compat
from torch_rope._runtime.op import flatten


def _is_plain_linear(linear: Any) -> bool:
    """A quantised weight is of a tensor class from outside torch."""
    is_stock = type(linear) is torch.nn.Linear and "forward" not in linear.__dict__ and not compat.is_hooked(linear)
    return is_stock and type(linear.weight).__module__.partition(".")[0] == "torch"


# The child that holds each of a projection's parameters. Optimisers store their state in this order.
_HOLDERS = {"weight": "linear", "bias": "linear", "q_weight": "gains", "k_weight": "gains"}


def _held(name: str) -> Any:
    return property(lambda projection: getattr(getattr(projection, _HOLDERS[name]), name))


def _shorten_keys(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for name, holder in _HOLDERS.items():
        if f"{prefix}{holder}.{name}" in state:
            state[prefix + name] = state.pop(f"{prefix}{holder}.{name}")


class QkvProjection(_modules.ProjectionSettings, torch.nn.Module):
    """`qkv.project` with its weights, from a layer's input to the q, k and v that attention takes.

    The product's weights are in `.linear`, an `nn.Linear`. If that is wrapped, hooked or quantised, it is called, and
    `qkv.split` does the rest.

    Args:
        features: The channels of the input.
        spec: None for a layer that does not rotate.
        head_dim: The channels of a head. By default, all of them rotate: `spec.rotary_dim`.
        v_dim, gate, k_is_v: As in `qkv.split`.
        bias: Whether the product has one.
        qk_norm: Whether q and k are normalised. The four arguments after `gains` are then as in `QkNorm`.
        gains: Whether that norm has weights.
    """

    __module__ = "torch_rope.nn"  # for pickles

    weight, bias, q_weight, k_weight = map(_held, _HOLDERS)

    def __init__(
        self,
        features: int,
        spec: RopeSpec | None,
        *,
        heads: int,
        kv_heads: int,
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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
        norm = _modules.projection_norm(qk_norm, eps, zero_centered, across_heads, values, gains)
        self._configure(spec, sizes, norm, gains, layout)
        self.backend = choice("backend", backend, backends.BACKENDS)
        shape, gain_shapes = _modules.projection_shapes(features, self)

        def parameter(shape: tuple[int, ...], wanted: bool) -> Any:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        q_weight, k_weight = (parameter(gain, qk_norm and gains) for gain in gain_shapes)
        self._hold(parameter(shape, True), parameter(shape[:1], flag("bias", bias)), q_weight, k_weight)
        self.reset_parameters()

    def _hold(self, *parameters: Any) -> None:
        channels, features = parameters[0].shape
        self.linear = torch.nn.Linear(features, channels, device="meta")
        self.gains = torch.nn.Module()
        for (name, holder), parameter in zip(_HOLDERS.items(), parameters, strict=True):
            getattr(self, holder).register_parameter(name, parameter)
        self.register_state_dict_post_hook(_shorten_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _HOLDERS:
            super().__setattr__(name, value)
        elif name in (parameters := compat.own_parameters(getattr(self, _HOLDERS[name]))):
            parameters[name] = value  # `functional_call` assigns plain tensors.
        else:
            raise AttributeError(f"{name} is not a parameter of .linear as it is now wrapped; assign to it there")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "linear"):  # Format versions 1 and 2 held the parameters themselves.
            self._hold(*[compat.own_parameters(self).pop(name, vars(self).pop(name, None)) for name in _HOLDERS])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, holder in _HOLDERS.items():
            if prefix + name in state_dict:
                state_dict[f"{prefix}{holder}.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def reset_parameters(self) -> None:
        bound = _modules.initial_bound(self.weight.shape[1])
        for parameter in flatten([self.weight, self.bias]):
            torch.nn.init.uniform_(parameter, -bound, bound)
        for gain in flatten([self.q_weight, self.k_weight]):
            torch.nn.init.constant_(gain, 0.0 if self.zero_centered else 1.0)

    def forward(self, x: torch.Tensor, positions: Any = None, *, q_factor: Any = None) -> tuple[torch.Tensor, ...]:
        keywords = _modules.projection_keywords(self) | {"q_factor": q_factor}
        if not _is_plain_linear(self.linear):
            return qkv.split(self.linear(x), self.spec, positions, **keywords)
        return qkv.project(x, self.weight, self.spec, positions, bias=self.bias, **keywords)

    def extra_repr(self) -> str:
        return f"{self.spec}, heads={self.heads}, kv_heads={self.kv_heads}, order={self.order!r}"
