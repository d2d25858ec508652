"""Three ways for a JAX model to keep its layers' caches, and what a decode step then copies."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope
from benchmarks.workload import Contender

LAYERS, PAGES, PAGE, HEADS, WIDTH, TOKENS = 32, 2048, 16, 8, 128, 32
_ROW = PAGE, HEADS, 2 * WIDTH  # with k and v side by side
_SPEC = jax_rope.RopeSpec(WIDTH)


def _write(backend: str, cache: jax.Array, x: jax.Array, slots: jax.Array) -> jax.Array:
    return jax_rope.cache.write(x, x, x, cache, None, slots, _SPEC, slots * 0, backend=backend).k_cache


def _pool(backend: str, pool: jax.Array, x: jax.Array, slots: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, LAYERS, lambda at, pool: _write(backend, pool, x, slots + at * PAGES * PAGE), pool)


def _scanned(backend: str, stack: jax.Array, x: jax.Array, slots: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda _, cache: (None, _write(backend, cache, x, slots)), None, stack)[1]


def _carried(backend: str, stack: jax.Array, x: jax.Array, slots: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, LAYERS, lambda at, stack: stack.at[at].set(_write(backend, stack[at], x, slots)), stack)


def _contender(name: str, step: Callable[..., jax.Array], backend: str) -> Contender:
    compiled = jax.jit(functools.partial(step, backend), donate_argnums=0)
    held = [jnp.ones((LAYERS * PAGES, *_ROW) if step is _pool else (LAYERS, PAGES, *_ROW), jnp.bfloat16)]
    x, slots = jnp.full((TOKENS, HEADS, WIDTH), 2, jnp.bfloat16), jnp.arange(TOKENS) * 999

    def call() -> jax.Array:
        held[0] = compiled(held[0], x, slots)
        return held[0]

    def check(caches: Any) -> None:
        counts = [(caches.reshape(LAYERS, -1) == value).sum(1) for value in (1, 2)]
        written = TOKENS * HEADS * 2 * WIDTH
        np.testing.assert_array_equal(counts, np.tile([[caches.size // LAYERS - written], [written]], LAYERS))

    return Contender(name, call, check)


def caches() -> list[Contender]:
    return [
        _contender("one pool in the carry", _pool, "pallas"),
        _contender("a stack as scan's input and output", _scanned, "pallas"),
        _contender("a stack in the carry", _carried, "pallas"),
        _contender("one pool in the carry, XLA", _pool, "xla"),
        _contender("a stack as scan's input and output, XLA", _scanned, "xla"),
        _contender("a stack in the carry, XLA", _carried, "xla"),
    ]
