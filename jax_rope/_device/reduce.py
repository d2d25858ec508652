"""Sums, which are taken in float32 or wider."""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp


def widened(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def weighted(weights: Iterable[jax.Array], values: Iterable[jax.Array]) -> jax.Array:
    return total(map(operator.mul, weights, values))
