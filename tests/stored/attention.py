"""What the stored files hold from format version 2 on: `qkv`, `cache`, and the values that those calls take."""

import operator

import numpy as np

from shared_specs import QkNorm, RopeSpec, Tables
from tests.stored.contents import MLA, exact_values

SPEC = RopeSpec(32, 500.0)
HEADS = {"heads": 2, "kv_heads": 1}
_SHAPES = {
    "packed": (1, 3, 256),
    "gain": (64,),
    "row_gain": (128,),
    "table": (5, 16),
    "hidden": (1, 3, 64),
    "projection": (256, 64),
    "pool": (2, 4, 1, 64),
    "latents": (2, 4, 96),
}
CONSTANTS = ("table", "pool", "latents")  # the float inputs that take no gradient


def inputs():
    integers = {"positions": np.int32([0, 77, 2**31 - 1]), "rows": np.int32([4, 0, 2]), "slots": np.int32([5, -1, 2])}
    return exact_values(_SHAPES) | integers


def values(on, given):
    """`on` is `torch_rope` or `jax_rope`."""
    table, gain = given["table"], given["gain"]
    return {
        "tables": Tables(table, -table, rotary_dim=32, pairing="adjacent"),
        "angles": Tables.from_angles(table, rotary_dim=32, placement="trailing", amplitude=0.5),
        "norm": QkNorm(gain, None, eps=0.01, zero_centered=True),
        "across heads": QkNorm(given["row_gain"], gain, across_heads=True),
        "mxfp8": on.mxfp8.quantize(given["pool"], "both"),
        "blocked": on.mxfp8.quantize(given["latents"][0], "both", scale_layout="blocked"),
    }


def with_values(on, held, given):
    """Results that depend on every field of `values`."""
    split = [
        on.qkv.split(given["packed"], held[tables], given["rows"], norm=held[norm], **HEADS)
        for tables, norm in (("tables", "norm"), ("angles", "across heads"))
    ]
    ways = [held[name].dequantize(way) for name in ("mxfp8", "blocked") for way in ("rowwise", "columnwise")]
    return [*split[0], *split[1], *ways]


def projection(modules, **more):
    """`modules` is `torch_rope.nn` or `jax_rope.nnx`."""
    options = {"head_dim": 64, "bias": True, "qk_norm": True, "eps": 0.01, "zero_centered": True, "order": "grouped"}
    return modules.QkvProjection(16, SPEC, **HEADS, **options, **more)


def every_operation(on, backend, given):
    """Those that have a gradient."""
    packed, x, weight, positions = (given[name] for name in ("packed", "hidden", "projection", "positions"))
    held, options = values(on, given), HEADS | {"backend": backend}
    three = weight[:128], weight[128:192], weight[192:]
    q, k, v = on.qkv.split(packed, SPEC, positions, **options)
    streams = (q, k, v), (q * q, v, k)
    norms = held["norm"], held["across heads"]
    blocked = on.mla.project_q(
        x, weight, MLA, positions, heads=4, quantize="rowwise", scale_layout="blocked", backend=backend
    )
    return [
        *streams[0],
        *on.qkv.split(packed, held["tables"], given["rows"], norm=held["norm"], order="grouped", **options),
        *on.qkv.split(packed, held["angles"], given["rows"], norm=held["across heads"], **options),
        *on.qkv.project(x, weight, SPEC, positions, bias=weight[:, 0], norm=held["norm"], **options),
        *on.qkv.project(x, three, MLA, positions, **options),
        *on.qkv.join(streams, (held["tables"], None), (given["rows"], None), norm=norms, backend=backend),
        *on.rms_norm_apply((q, k), (given["row_gain"], None), SPEC, positions, across_heads=True, backend=backend),
        blocked.dequantize(),
    ]


def every_write(on, backend, given):
    q, k, v = (given["packed"][0].reshape(3, 4, 64)[:, heads] for heads in (slice(2), slice(2, 3), slice(3, 4)))
    slots, positions, gain = given["slots"], given["positions"], given["gain"]
    caches = given["pool"] * 1, given["pool"] * 2
    written = on.cache.write(q, k, v, *caches, slots, SPEC, positions, norm=QkNorm(gain, gain), backend=backend)
    latent = on.cache.write_mla(
        q, v, k[..., :32], given["latents"] * 1, slots, MLA, positions, weight=gain, backend=backend
    )
    shifted = on.cache.shift(given["pool"] * 3, slots, SPEC, positions, backend=backend)
    return [written.q, written.k_cache, written.v_cache, *latent, shifted]


def functions(package):
    names = "qkv.split qkv.project qkv.join cache.write cache.write_mla cache.shift"
    return operator.attrgetter(*names.split())(package)
