"""MaxText's QK-norm, moved into the rotation's kernel.

A marked norm computes what it always did, and notes what its result was made from. A patched rotary module that is
given that very array starts again from the norm's input, and the compiler drops the result that nothing reads. Any
other reader gets a true result, so no guess about the attention's code can make a value wrong.
"""

import functools
import weakref
from types import FunctionType
from typing import Any, NamedTuple

import jax

from shared_specs._stock import Stock, call_method

ORIGINAL = "_rope_kernels_original"  # The attribute in which a class of ours keeps the one that it stands for.
_ATTENTION = "maxtext.layers.attentions.Attention"
_PER_HEAD, _ACROSS_HEADS = (f"maxtext.layers.normalizations.{name}" for name in ("RMSNorm", "GlobalRMSNorm"))


class Origin(NamedTuple):
    """The arguments of `rms_norm_apply` that stand for a norm's result."""

    x: jax.Array
    weight: jax.Array | None
    options: dict[str, Any]

    @classmethod
    def of(cls, norm: Any, x: jax.Array) -> "Origin":
        options = {"eps": norm.epsilon, "zero_centered": norm.scale_offset == 1, "across_heads": is_across_heads(norm)}
        return cls(x, norm.scale.get_value() if norm.with_scale else None, options)


_origins: dict[int, Origin] = {}  # By the id of a result, while it lives.


def origin_of(result: Any) -> Origin | None:
    return _origins.get(id(result))


def norms_of(layer: Any) -> dict[str, Any]:
    found = {name: getattr(layer, name, None) for name in ("query_norm", "key_norm")}
    return {name: norm for name, norm in found.items() if norm is not None}


def original_class(module: Any) -> type:
    return getattr(module, ORIGINAL, type(module))


@functools.cache
def stock_code(cls: type) -> Stock:
    """All that a call of one of MaxText's norms or rotary modules may run."""
    bases = [base for base in cls.__mro__ if _full_name(base).startswith("maxtext.")]
    kinds = property, staticmethod, FunctionType
    found = {name for base in bases for name, member in vars(base).items() if isinstance(member, kinds)}
    return Stock().watch(cls, "__call__", "_cis", *sorted(name for name in found if not name.startswith("__")))


@functools.cache
def marked(cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def call(self: Any, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        result = call_method(cls, "__call__", self, x, *args, **kwargs)
        if all(each is None for each in (*args, *kwargs.values())) and norm_obstacle(self) is None:
            _note(result, Origin.of(self, x))
        return result

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__, ORIGINAL: cls})


def _note(result: jax.Array, origin: Origin) -> None:
    _origins[id(result)] = origin
    weakref.finalize(result, _origins.pop, id(result), None)


def norm_obstacle(norm: Any) -> str | None:
    """Why the kernel cannot stand for this norm. Asked at each call, since MaxText changes some settings later."""
    if _full_name(original_class(norm)) not in (_PER_HEAD, _ACROSS_HEADS):
        return f"{type(norm).__name__} is not MaxText's RMSNorm or GlobalRMSNorm"
    if reason := stock_code(original_class(norm)).replaced(norm):
        return reason
    if norm.scale_offset not in (0, 1):
        return f"its scale_offset is {norm.scale_offset}, and the kernel adds 0 or 1"
    if getattr(norm.shard_mode, "value", norm.shard_mode) == "explicit":
        return "shard_mode=explicit reshards its scale in MaxText's own way"
    options = ("parameter_memory_host_offload", "defer_scale_grad_allreduce")
    return next((f"{option} is set" for option in options if getattr(norm, option, False)), None)


def layer_obstacle(layer: Any, norm: Any) -> str | None:
    """Why fusing would gain nothing in this layer."""
    for method in ("__call__", "apply_rotary_embedding"):
        if _full_name(getattr(type(layer), method, type(layer))) != f"{_ATTENTION}.{method}":
            return f"{type(layer).__name__} does not run the {method} of MaxText's Attention"
    if layer.is_nope_layer:
        return "the layer does not rotate"
    if is_across_heads(norm) and _splits_heads(layer):
        return "it runs across heads that the mesh splits, and the kernel would have to gather them"
    return None


def _splits_heads(layer: Any) -> bool:
    rules = (axes for name, axes in layer.config.logical_axis_rules if name == layer.query_axis_names[2])
    return any(layer.mesh.shape.get(axis, 1) > 1 for axis in jax.tree.leaves(list(rules)))


def is_across_heads(norm: Any) -> bool:
    return _full_name(original_class(norm)) == _ACROSS_HEADS


def _full_name(definition: Any) -> str:
    return f"{definition.__module__.lower()}.{definition.__qualname__}"
