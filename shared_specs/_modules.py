"""The settings and the calls of the modules, which torch's and Flax's share. `mhc` is the framework's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shared_specs import _layouts, _mhc
from shared_specs._ops import mhc as mhc_rules
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._tables import Tables
from shared_specs._values import choice, flag, integer, normal

INITIAL_ALPHA = 0.01


def check_spec(spec: Any) -> None:
    if isinstance(spec, Tables):
        raise TypeError("a module keeps no tables, so spec must be a RopeSpec; pass Tables to apply or qkv.project")
    rotate_rules.rotation_key(spec, inverse=False)


class ProjectionSettings:
    # For a module that was stored without them.
    head_dim: int | None = None
    v_dim: int | None = None
    gate: str | None = None
    k_is_v = values = is_norm_bare = False

    def _configure(self, spec: Any, sizes: Mapping[str, Any], norm: QkNorm, gains: bool, layout: str) -> None:
        if spec is not None:
            check_spec(spec)
        for name, size in sizes.items():
            setattr(self, name, size)
        self.spec, self.head_dim = spec, _head_width(spec, self.head_dim)
        self.eps, self.zero_centered, self.across_heads = norm.eps, norm.zero_centered, norm.across_heads
        self.values, self.is_norm_bare = norm.values, not gains
        self.layout = choice("layout", layout, _layouts.LAYOUTS)


def initial_bound(features: int) -> float:
    """Of a module's uniform weights, as in `torch.nn.Linear`."""
    return float(features**-0.5)


def projection_norm(qk_norm: Any, eps: Any, zero_centered: Any, across_heads: Any, values: Any, gains: Any) -> QkNorm:
    """A module's options, which must not describe a norm or weights that it lacks."""
    norm = QkNorm(None, None, eps=eps, zero_centered=zero_centered, across_heads=across_heads, values=values)
    described = [f"{name}=True" for name in ("zero_centered", "across_heads", "values") if getattr(norm, name)]
    described += [] if flag("gains", gains) else ["gains=False"]
    if described and not flag("qk_norm", qk_norm):
        raise ValueError(f"{described[0]} describes a norm, but qk_norm is False; pass qk_norm=True, or leave it out")
    if norm.zero_centered and not gains:
        raise ValueError("zero_centered=True describes the norm's weights, but gains is False; leave one of them out")
    return norm


def _head_width(spec: Any, head_dim: Any) -> Any:
    if spec is None and head_dim is None:
        raise ValueError("spec is None, so it cannot give the width of a head; pass head_dim")
    return spec.rotary_dim if head_dim is None else head_dim


def _sizes(module: Any) -> dict[str, Any]:
    return qkv_rules.sizes(
        module.heads, module.kv_heads, module.head_dim, module.v_dim, module.gate, module.k_is_v, module.order
    )


def projection_shapes(features: Any, module: Any) -> tuple[tuple[int, int], list[tuple[int]]]:
    """Of a `QkvProjection`'s weight, and of its two gains."""
    rotary_dim = rotate_rules.rotary_dim(module.spec)
    packing = packing_rules.checked("the weight has {} rows", None, rotary_dim, **_sizes(module))
    gains = [(packing.width * (count if module.across_heads else 1),) for count in (module.heads, module.kv_heads)]
    return (module.kv_heads // packing.keys * packing.channels, integer("features", features, least=1)), gains


def projection_keywords(module: Any) -> dict[str, Any]:
    """What a `QkvProjection`'s settings and gains say to `project`, or to `split`."""
    norm = None
    if module.q_weight is not None or module.is_norm_bare:
        options = {name: getattr(module, name) for name in ("eps", "zero_centered", "across_heads", "values")}
        norm = QkNorm(module.q_weight, module.k_weight, **options)
    return _sizes(module) | {"norm": norm, "layout": module.layout, "backend": module.backend}


class ConnectionSettings:
    # For a module that was stored without a norm.
    norm = False
    eps = 1e-6

    def _configure(self, layer: Any, spec: _mhc.MhcSpec, norm: bool, eps: float) -> None:
        _mhc.key(spec)
        mhc_rules.check_layer(layer)
        self.layer, self.spec = layer, spec
        self.norm, self.eps = flag("norm", norm), normal("eps", eps)


def connection_shapes(streams: Any, width: Any) -> tuple[tuple[int, int], tuple[int]]:
    """Of a `HyperConnection`'s weight and bias."""
    count = mhc_rules.logit_count(integer("streams", streams, least=1))
    return (count, streams * integer("width", width, least=1)), (count,)


def call_connection(mhc: Any, block: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    def layer(gathered: Any) -> Any:
        return block.layer(gathered, *args, **kwargs)

    if not block.norm:
        return mhc.hyper_connect(x, layer, block.weight, block.alpha, block.bias, block.spec, backend=block.backend)
    mhc_rules.check_block(layer, block.spec)
    line, carry = _input(block, mhc.enter, x)
    return mhc.leave(carry, layer(line), backend=block.backend)


def _input(block: Any, step: Any, *before: Any) -> Any:
    """`step` is `enter` or `advance`."""
    options = {"gain": block.gain if block.norm else None, "eps": block.eps, "backend": block.backend}
    return step(*before, block.weight, block.alpha, block.bias, block.spec, **options)


def check_stack(blocks: Sequence[Any], kind: type, gather: bool) -> None:
    if not blocks or not all(isinstance(block, kind) for block in blocks):
        raise TypeError(f"blocks must be one or more {kind.__name__} modules")
    if len({(block.spec.shifted, tuple(block.weight.shape)) for block in blocks}) > 1:
        raise ValueError("the blocks of a stack must agree in streams, width and shifted")
    if gather and not blocks[0].spec.shifted:
        raise ValueError("gather=True needs blocks with shifted=True, whose last h_pre is left over")


def call_stack(
    mhc: Any, blocks: Iterable[Any], is_plain: Callable[[Any], bool], gather: bool, x: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A block that is not plain is called as it would be alone."""
    carry: Any = None
    branch: Any = None
    backend = "auto"
    for block in blocks:
        if not is_plain(block):
            x = block(x if carry is None else mhc.leave(carry, branch, backend=backend), *args, **kwargs)
            carry = None
            continue
        line, carry = _input(block, mhc.enter, x) if carry is None else _input(block, mhc.advance, carry, branch)
        branch, backend = block.layer(line, *args, **kwargs), block.backend
    x = x if carry is None else mhc.leave(carry, branch, backend=backend)
    return mhc.aggregate(x, carry.h_pre, backend=backend) if gather else x
