"""The rules of `cache.write`, `cache.write_mla` and `cache.shift`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shared_specs import _checks, _layouts, _members, _values
from shared_specs._members import Members, Row
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables

CACHE_LAYOUTS = ("nhd", "hnd")
LATENT = "nd"  # The layout of MLA's cache, which has no heads, and in whose rows the value comes first.
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
DTYPES = ("float16", "bfloat16", "float32", *LARGEST)
MAX_SLOTS = 2**31 - 1

_DIMENSIONS = {"n": "page_size", "h": "heads", "d": "width"}


class Written(NamedTuple):
    """What `cache.write` returns."""

    q: Any
    k: Any  # None without `return_key`
    k_cache: Any
    v_cache: Any


class WrittenMla(NamedTuple):
    """What `cache.write_mla` returns."""

    q: Any
    cache: Any


class Pool(NamedTuple):
    """A cache's sizes."""

    pages: int
    page_size: int
    heads: int
    width: int

    @classmethod
    def of(cls, shape: Sequence[int], cache_layout: str) -> "Pool":
        heads = shape[1 + cache_layout.index("h")] if "h" in cache_layout else 1
        return cls(shape[0], shape[1 + cache_layout.index("n")], heads, shape[-1])

    @property
    def slots(self) -> int:
        return self.pages * self.page_size


def index(cache_layout: str, page: Any, offset: Any) -> tuple[Any, ...]:
    """With vectors of pages and offsets, it picks `[tokens, heads, width]`, or `[tokens, width]` of MLA's cache."""
    return (page, slice(None), offset) if cache_layout == "hnd" else (page, offset)


def members(steps: Members, return_key: bool, key_width: int | None) -> Members:
    """q, k and v with these `steps`. With a `key_width`, a value follows its key in one cache.

    q always has a factor, since that is NaN for a token whose slot is past the end.
    """
    q, k, v = steps
    value_row = Row(1, 0) if key_width is None else Row(0, _values.constant(key_width))
    return (
        q.changed(has_factor=True),
        k.changed(is_returned=return_key, row=Row(0, 0)),
        v.changed(is_returned=False, row=value_row),
    )


def mla_members(norm: Options | None, latent_width: int) -> Members:
    """q, `k_rope` and the latent, which comes first in a row."""
    q, k, v = members(_members.of_attention(None, rotates=True), return_key=False, key_width=None)
    return q, k.changed(row=Row(0, _values.constant(latent_width))), v.changed(norm=norm, row=Row(0, 0))


def side_by_side(members: Members, values: Sequence[Any], cache: int) -> list[Any]:
    """Of one value for each member, those that a cache stores, in the order of its channels."""
    rows = {member.row: value for member, value in zip(members, values, strict=True) if member.row is not None}
    return [rows[row] for row in sorted(rows) if row.cache == cache]


def check_write(
    check_arrays: Callable[..., None],
    xs: Sequence[Any],
    caches: Sequence[Any],
    norm: QkNorm | None,
    layout: str,
    cache_layout: str,
    dtypes: Sequence[str] = DTYPES,
) -> Pool:
    """Of q, k and v, and of the two caches. `check_arrays` refuses, by name, what is not an array of the framework."""
    (q, k, v), (k_cache, v_cache), weights = xs, caches, qkv_rules.norm_weights(norm)
    check_arrays(q=q, k=k, v=v, k_cache=k_cache, **qk_norm_rules.present({"v_cache": v_cache} | weights))
    rotate_rules.check_alike({"q": q, "k": k, "v": v}, layout)
    if (heads := k.shape[layout.index("h")]) != v.shape[layout.index("h")]:
        raise ValueError(f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; they need the same number of heads")
    qk_norm_rules.check_weights(weights, xs[:2], layout, norm is not None and norm.across_heads)
    pool = _check_cache("k_cache", k_cache, _values.choice("cache_layout", cache_layout, CACHE_LAYOUTS), dtypes)
    if v_cache is None:
        wanted = Pool(*pool[:2], heads, k.shape[-1] + v.shape[-1])
        _check_rows("k_cache", k_cache, cache_layout, wanted, "with v_cache=None, k and v side by side need")
    else:
        _check_cache("v_cache", v_cache, cache_layout, dtypes)
        _check_rows("k_cache", k_cache, cache_layout, Pool(*pool[:2], heads, k.shape[-1]), "k needs")
        _check_rows("v_cache", v_cache, cache_layout, Pool(*pool[:2], heads, v.shape[-1]), "v and k_cache need")
    return pool


def check_write_mla(
    xs: Sequence[Any], cache: Any, weight: Any, rotary_dim: int, layout: str, dtypes: Sequence[str] = DTYPES
) -> tuple[list[Any], Pool]:
    """Of q, k_rope and the latent, which come back with a dimension for the heads."""
    at = _values.choice("layout", layout, _layouts.LAYOUTS).index("h")
    q, k_rope, latent = xs[0], *[x[(slice(None),) * at + (None,)] if x.ndim == len(layout) - 1 else x for x in xs[1:]]
    rotate_rules.check_alike({"q": q, "k_rope": k_rope, "latent": latent}, layout)
    for name, x, given, width in (("k_rope", k_rope, xs[1], rotary_dim), ("latent", latent, xs[2], latent.shape[-1])):
        if (x.shape[at], x.shape[-1]) != (1, width):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, but a token needs one row of {width} channels")
    if weight is not None:
        _checks.check_float("weight", weight)
        if tuple(weight.shape) != (latent.shape[-1],):
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but the latent needs ({latent.shape[-1]},)")
    pool = _check_cache("cache", cache, LATENT, dtypes)
    wanted = Pool(*pool[:3], latent.shape[-1] + rotary_dim)
    _check_rows("cache", cache, LATENT, wanted, "the latent and k_rope side by side need")
    return [q, k_rope, latent], pool


class Shifted(NamedTuple):
    """What `check_shift` has found."""

    cache_layout: str
    pool: Pool
    width: int  # of a key, with which a row begins
    layout: str  # of the keys in `slots`
    keys: dict[str, _checks.Unmade]  # those, against which to check the offsets


def check_shift(
    k_cache: Any,
    slots: Any,
    source: Any,
    spec: RopeSpec | Tables,
    width: Any,
    cache_layout: str,
    dtypes: Sequence[str] = DTYPES,
) -> Shifted:
    """Refuses every call in which it would have to guess where the keys lie."""
    is_latent = _values.choice("cache_layout", cache_layout, (*CACHE_LAYOUTS, "latent")) == "latent"
    if k_cache.ndim == 3 and not is_latent:
        raise ValueError(
            f"k_cache has shape {tuple(k_cache.shape)}, but needs {_described(cache_layout)}; view a flat pool as one "
            "page, with pool[None], or pass cache_layout='latent' for the cache of write_mla"
        )
    cache_layout = LATENT if is_latent else cache_layout
    pool = _check_cache("k_cache", k_cache, cache_layout, dtypes)
    if is_latent and (spec.placement != "trailing" or width not in (None, pool.width)):
        raise ValueError("cache_layout='latent' turns the end of a row, so it needs placement='trailing' and no width")
    if width is None and not is_latent and spec.placement == "trailing" and pool.width > spec.rotary_dim:
        raise ValueError(
            f"k_cache has rows of {pool.width} channels, and the spec turns the last {spec.rotary_dim} of a key; "
            f"pass width, the key's own, which is {pool.width} unless a row also holds the value"
        )
    width = _values.integer("width", pool.width if width is None else width, least=1, most=pool.width)
    _checks.check_integers("slots", slots)
    if slots.ndim not in (1, 2):
        raise ValueError(f"slots has shape {tuple(slots.shape)}; pass [tokens] or [batch, tokens]")
    if source is not None:
        _checks.check_integers("source", source)
        if source.ndim != slots.ndim or tuple(source.shape) != tuple(slots.shape):
            raise ValueError(f"source has shape {tuple(source.shape)} and slots {tuple(slots.shape)}; make them alike")
    keys = {"each slot's key": _checks.Unmade((*slots.shape, pool.heads, width), "float32")}
    return Shifted(cache_layout, pool, width, "thd" if slots.ndim == 1 else "bshd", keys)


def check_repeats(slots: Any, source: Any, offsets: Any) -> None:
    """A slot may repeat, as a shared prefix's does, if it is asked the same each time. Arrays on a device pass."""
    if not isinstance(slots, np.ndarray) or not slots.size:
        return
    flat = np.where(source < 0, -1, slots).ravel() if isinstance(source, np.ndarray) else slots.ravel()
    _, firsts, owners = np.unique(flat, return_index=True, return_inverse=True)
    for name, values in (("source", source), ("offsets", offsets)):
        if isinstance(values, np.ndarray):
            by_token = np.broadcast_arrays(values, slots)[0].reshape(-1, flat.size)
            if (clashes := (by_token != by_token[:, firsts[owners]]).any(0) & (flat >= 0)).any():
                raise ValueError(f"slots has {flat[clashes][0]} more than once, with different entries in {name}")


def _check_cache(name: str, cache: Any, cache_layout: str, dtypes: Sequence[str]) -> Pool:
    if _checks.dtype_name(cache) not in dtypes:
        hint = "; view the bytes as the 8-bit float that they hold" if "int8" in _checks.dtype_name(cache) else ""
        raise TypeError(f"{name} has dtype {_checks.dtype_name(cache)}, but a cache has one of {DTYPES}{hint}")
    if cache.ndim != 1 + len(cache_layout):
        raise ValueError(
            f"{name} has shape {tuple(cache.shape)}, but needs {_described(cache_layout)}; "
            "view a flat pool as pages of one slot, or as one page"
        )
    pool = Pool.of(cache.shape, cache_layout)
    if not 0 < pool.slots <= MAX_SLOTS:
        raise ValueError(f"{name} has shape {tuple(cache.shape)}, but a cache has from 1 to 2**31 - 1 slots")
    return pool


def _described(cache_layout: str) -> str:
    return f"[pages, {', '.join([_DIMENSIONS[letter] for letter in cache_layout])}]"


def _check_rows(name: str, cache: Any, cache_layout: str, wanted: Pool, who: str) -> None:
    shape = (wanted.pages, *[getattr(wanted, _DIMENSIONS[letter]) for letter in cache_layout])
    if tuple(cache.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(cache.shape)}, but {who} {shape}, as {_described(cache_layout)}")


def check_scale(name: str, scale: Any, cache: Any, heads: int, array_types: Any) -> tuple[Any, float]:
    """Returns the array or None, and the number or 1."""
    if scale is None:
        return None, 1.0
    if _checks.dtype_name(cache) not in LARGEST:
        raise ValueError(f"{name} is for an 8-bit cache, and this one is {_checks.dtype_name(cache)}; pass None")
    if not isinstance(scale, array_types):
        return None, _values.normal(name, scale)
    _checks.check_float(name, scale)
    if scale.ndim > 1 or (scale.ndim == 1 and scale.shape[0] != 1 and scale.shape[0] != heads):
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it needs one entry, or one for each of {heads} heads")
    return scale if scale.ndim else scale[None], 1.0


def check_host_scale(name: str, scale: Any) -> None:
    """Refuses the entries of a NumPy array as it would a number. An array on a device passes."""
    for entry in scale.ravel().tolist() if isinstance(scale, np.ndarray) else ():
        _values.normal(name, entry)


def check_slots(slots: Any, q: Any, layout: str) -> None:
    """Unlike positions, they cannot be shared by the sequences of a batch."""
    _checks.check_integers("slots", slots)
    batch, length = _layouts.batch_and_length(q.shape, layout)
    shape, wanted = tuple(slots.shape), (length,) if layout == "thd" else (batch, length)
    if not (len(shape) == len(wanted) and shape == wanted) and not (shape == (length,) and batch == 1):
        raise ValueError(
            f"slots has shape {shape}, but q {tuple(q.shape)} in layout={layout!r} needs {wanted}: one for each token"
        )


def check_padding_slot(padding_slot: Any) -> int:
    """Returns -1 if there is none."""
    return -1 if padding_slot is None else _values.integer("padding_slot", padding_slot, least=0, most=MAX_SLOTS)


def check_distinct(slots: Any, padding_slot: int) -> None:
    """An array on a device passes."""
    if not isinstance(slots, np.ndarray):
        return
    values, counts = np.unique(slots[(slots >= 0) & (slots != padding_slot)], return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"slots has {values[counts > 1][0]} more than once; give each token its own, or -1 for padding"
        )


def host_slots(name: str, slots: Any, count: int) -> npt.NDArray[np.int32]:
    """Slots that the host can read, as an array, refused if one is past the last of `count`."""
    array = _checks.host_integers(name, slots)
    _checks.check_entries(name, array, array < count, f", but the cache has only {count}")
    return np.where(array < 0, -1, array.astype(np.int32))
