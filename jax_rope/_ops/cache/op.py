"""The write and the shift as Ops. MLA's write is the same Op: its latent is the value, and `k_rope` the key.

Heads come last but for the channels, and `slots` has the shape of the tokens before them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_rope._ops.cache import portable
from jax_rope._ops.rotate.op import head_obstacle
from jax_rope._runtime.op import Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops.cache import Pool, Written
from shared_specs._rotation import Rotation


class Unwritten(NamedTuple):
    k_cache: Any
    v_cache: Any
    q: Any
    k: Any
    v: Any
    slots: jax.Array
    weights: tuple[Any, ...]  # This and the next have an entry for each member.
    scales: tuple[Any, ...]
    sources: Sources

    @property
    def x(self) -> tuple[Any, ...]:
        return self.q, self.k, self.v

    @property
    def layout(self) -> str:
        return "bshd" if self.slots.ndim == 2 else "thd"


class Unshifted(NamedTuple):
    k_cache: Any
    slots: jax.Array
    source: jax.Array | None  # the slots to read, if they are others
    sources: Sources


class _Shifted(NamedTuple):
    k_cache: Any


def _cache_obstacle(cache: Any, cache_layout: str, rotation: Rotation) -> Obstacle | None:
    pool = Pool.of(cache.shape, cache_layout)
    if cache_layout == "hnd" and pool.heads * pool.page_size * pool.width >= 2**31:
        return Obstacle("the kernel takes pages of less than 2**31 elements in cache_layout='hnd'")
    if pool.width % 2 and (rotation.reads_adjacent or rotation.writes_adjacent):
        return Obstacle("the kernel moves an adjacent pair as one word, which needs rows of an even width")
    return None


@dataclass(frozen=True)
class CacheWrite(Op):
    rotation: Rotation
    cache_layout: str
    members: Members

    unwritten = "q"

    @property
    def overwrites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(Unwritten._fields[each.row.cache] for each in self.members if each.row))

    def portable(self, given: Unwritten) -> Written:
        return portable.write(self.members, given, self.rotation, self.cache_layout)

    def kernel(self, given: Unwritten, interpret: bool) -> Written:
        from jax_rope._ops.cache import kernel

        q, k, _ = kernel.write(self.members, given, self.rotation, self.cache_layout, interpret)
        return Written(q, k, None, None)

    def obstacle(self, given: Unwritten) -> Obstacle | None:
        found = [
            qk_norm_rules.obstacle(self.members, [x.shape for x in given.x], given.layout),
            *[head_obstacle(x.shape[-1], self.rotation) for x in (given.q, given.k)],
            *[_cache_obstacle(getattr(given, name), self.cache_layout, self.rotation) for name in self.overwrites],
        ]
        return next(filter(None, found), None)

    def labels(self, given: Unwritten) -> Labels:
        """Every copy of a cache needs every token. If there is one key head, every device has it, and some of q's."""
        is_grouped = given.k.shape[-2] > 1 and given.q.shape[-2] % given.k.shape[-2] == 0
        of_q, of_k = ".." if _members.across_heads(self.members) else "hh" if is_grouped else "q."
        tokens = "." * given.slots.ndim
        cache = _layouts.head_labels(f".{self.cache_layout}", of_k)
        q, k = f"{tokens}{of_q}.", f"{tokens}{of_k}."
        labels = {"k_cache": cache, "v_cache": cache, "q": q, "k": k, "v": k, "slots": tokens, "weights": ["."] * 3}
        scales = [of_k if scale is not None and scale.shape[0] > 1 else "." for scale in given.scales]
        results = Written(
            q, k if self.members[1].is_returned else None, cache, None if given.v_cache is None else cache
        )
        return labels | {"scales": scales, "sources": given.sources.labels(f"{tokens}..")}, results

    def sliceable(self, given: Unwritten) -> tuple[str, ...]:
        return "q", "k", "v"


@dataclass(frozen=True)
class CacheShift(Op):
    rotation: Rotation
    cache_layout: str
    width: int

    overwrites = ("k_cache",)

    def portable(self, given: Unshifted) -> _Shifted:
        return _Shifted(portable.shift(given, self.rotation, self.cache_layout, self.width))

    def kernel(self, given: Unshifted, interpret: bool) -> _Shifted:
        from jax_rope._ops.cache import kernel

        read = given._replace(k_cache=given.k_cache[...])
        rows = portable.gathered(read, self.rotation, self.cache_layout, self.width)
        kernel.shift(given, rows, self.rotation, self.cache_layout, interpret)
        return _Shifted(None)

    def obstacle(self, given: Unshifted) -> Obstacle | None:
        found = head_obstacle(self.width, self.rotation) or head_obstacle(given.k_cache.shape[-1] - self.width)
        return found or _cache_obstacle(given.k_cache, self.cache_layout, self.rotation)

    def labels(self, given: Unshifted) -> Labels:
        tokens, cache = "." * given.slots.ndim, _layouts.head_labels(f".{self.cache_layout}")
        sources = given.sources.labels(f"{tokens}..")
        return {"k_cache": cache, "slots": tokens, "source": tokens, "sources": sources}, _Shifted(cache)
