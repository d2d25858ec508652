"""Runs a MaxText model's rotary modules, and the QK-norm before them, on the kernel."""

import copy
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_rope import RopeSpec, rms_norm_apply
from jax_rope._runtime import backends
from jax_rope.integrations.maxtext import _norms
from jax_rope.integrations.maxtext._bypasses import own_rotation, why_uncalled
from jax_rope.integrations.maxtext._modules import is_known, rotate
from jax_rope.integrations.maxtext._norms import ORIGINAL, original_class, stock_code
from shared_specs._changes import Changes
from shared_specs._patch import Patch, where_it_runs
from shared_specs._stock import call_method
from shared_specs._values import choice

__all__ = ["patch"]

_Path = tuple[Any, ...]
# Up to position 499, MaxText's float32 angles are well within this of the exact ones.
_PROBED_POSITIONS, _TOLERANCE = (1, 30, 499), 2e-3


def patch(model: nnx.Module, *, backend: str = "auto") -> Patch:
    """Swaps each rotary module in `model` for one that computes exact angles. Call it before `jit` or `nnx.split`.

    A module is swapped only if it and its replacement agree on a probe. An attention layer's QK-norm then runs in
    the same kernel, where the handle's report says so.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
    choice("backend", backend, backends.BACKENDS)
    modules = {tuple(path): module for path, module in nnx.iter_modules(model)}
    patched: dict[str, Any] = {}
    skipped: dict[str, str] = {}
    replacements: dict[int, Any] = {}
    with Changes() as changes:
        for path, holder in modules.items():
            holders = [modules[path[:end]] for end in range(len(path) + 1) if path[:end] in modules]
            if (reason := own_rotation(holder)) and not any(map(own_rotation, holders[:-1])):
                skipped[_name(path)] = reason
            for attribute, module in list(vars(holder).items()):
                if not _is_rotary(module):
                    continue
                if id(module) not in replacements:  # Layers that share a module share its replacement.
                    replacements[id(module)] = _replacement(module, backend)
                found = why_uncalled(holders) or replacements[id(module)]
                if isinstance(found, str):
                    skipped[_name((*path, attribute))] = found
                else:
                    changes.set(holder, attribute, found)
                    patched[_name((*path, attribute))] = found
        for path, module in modules.items():
            if _is_rotary(module) and id(module) not in replacements:
                skipped[_name(path)] = "it is not an attribute of a module, so it cannot be swapped"
        layers = {path: layer for path, layer in modules.items() if _is_rotary(_rotary_of(layer))}
        apart = {
            (*path, attribute): _fuse(layer, norm, changes)
            for path, layer in layers.items()
            for attribute, norm in _norms.norms_of(layer).items()
        }
        return changes.commit(list(patched), skipped, functools.partial(_describe, patched, backend, layers, apart))


def _name(path: _Path) -> str:
    return ".".join(map(str, path)) or "model"


def _describe(
    patched: dict[str, Any], backend: str, layers: dict[_Path, Any], apart: dict[_Path, str | None]
) -> Iterator[tuple[str, str]]:
    obstacle = None if backend == backends.INTERPRET else backends.device_obstacle(backends.platform_of(None))
    for name, module in patched.items():
        reason = _replaced(module)
        yield name, f"runs as before: {reason}" if reason else where_it_runs(backend, backends.PORTABLE, obstacle)
    for path, layer in layers.items():
        norms = _norms.norms_of(layer)
        if not norms and getattr(layer, "use_qk_norm", False):
            yield _name(path), "QK-norm is not fused: it comes after the rotation"
        for attribute, norm in norms.items():
            reason = _why_apart(layer, norm) or apart.get((*path, attribute))
            if reason is None and not hasattr(norm, ORIGINAL):
                reason = "it was added after the patch"
            yield _name((*path, attribute)), f"is not fused: {reason}" if reason else "is fused with the rotation"


def _replaced(module: Any) -> str | None:
    return stock_code(original_class(module)).replaced(module)


def _rotary_of(layer: Any) -> Any:
    return getattr(layer, "rotary_embedding", None)


def _is_rotary(value: Any) -> bool:
    return isinstance(value, nnx.Module) and any("Rotary" in cls.__name__ for cls in type(value).__mro__)


def _as(module: Any, cls: type, **attributes: Any) -> Any:
    result = copy.copy(module)
    object.__setattr__(result, "__class__", cls)
    vars(result).update(attributes)
    return result


def _replacement(module: Any, backend: str) -> Any:
    """The module that takes this one's place, or the reason why there is none."""
    cls = original_class(module)
    if not is_known(cls):
        return f"{cls.__name__} is not one of MaxText's plain, partial, Llama, YaRN and mRoPE modules"
    return _replaced(module) or _disagreement(_agrees, module, cls) or _as(module, _subclass(cls, backend))


def _why_apart(layer: Any, norm: Any) -> str | None:
    """Why this norm cannot join its layer's rotation, if that is so."""
    if not hasattr(_rotary_of(layer), ORIGINAL):
        return "the layer's rotary module is left as it was"
    return _replaced(_rotary_of(layer)) or _norms.norm_obstacle(norm) or _norms.layer_obstacle(layer, norm)


def _fuse(layer: Any, norm: Any, changes: Changes) -> str | None:
    """Marks the norm, or says why not. It stays the same object, so that undoing loses no change to its parameter."""
    if reason := _why_apart(layer, norm) or _disagreement(_norm_agrees, norm):
        return reason

    def put(old: type, new: type) -> None:
        if type(norm) is old:
            object.__setattr__(norm, "__class__", new)

    changes.swap(norm, "__class__", type(norm), _norms.marked(original_class(norm)), put)
    return None


def _disagreement(agrees: Callable[..., bool], *arguments: Any) -> str | None:
    # A new thread is outside any trace or mesh that the caller is in.
    with ThreadPoolExecutor(1) as pool:
        try:
            return (
                None if pool.submit(agrees, *arguments).result() else "it does not compute what its settings describe"
            )
        except (AttributeError, TypeError, ValueError) as error:
            return f"its settings could not be read: {error}"


def _agrees(module: Any, cls: type) -> bool:
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (1, 3, 1, getattr(module, "head_dim", module.embedding_dims))).astype(np.float32)
    positions = np.minimum([_PROBED_POSITIONS], getattr(module, "max_position_embeddings", 2**31) - 1)
    if hasattr(module, "mrope_section"):
        positions = positions[..., None] // [1, 2, 3]
    with jax.default_device(jax.local_devices()[0]):
        theirs, ours = (
            _as(module, each, cast_as_fprop_dtype=False, freqs_sharding=None)(jnp.asarray(x), jnp.asarray(positions))
            for each in (cls, _subclass(cls, "xla"))
        )
    return np.allclose(ours, theirs, atol=_TOLERANCE, rtol=0)


def _norm_agrees(norm: Any) -> bool:
    """On a scale of its own, since the real one may be abstract, stacked or sharded."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (1, 2, 2, 8)) * np.reshape([1, norm.epsilon**0.5], (2, 1, 1))
    with jax.default_device(jax.local_devices()[0]), jax.default_matmul_precision("highest"):
        scale = nnx.Param(jnp.asarray(random.uniform(-1, 1, 16 if _norms.is_across_heads(norm) else 8), jnp.float32))
        twin = _as(norm, original_class(norm), dtype=jnp.float32, scale=scale)
        origin = _norms.Origin.of(twin, jnp.asarray(x, jnp.float32))
        ours = rms_norm_apply(origin.x, origin.weight, RopeSpec(8), np.zeros(2, int), **origin.options, backend="xla")
        return np.allclose(ours, twin(origin.x), atol=1e-5, rtol=0)


@functools.cache
def _subclass(cls: Any, backend: str) -> type:
    """It keeps the module's attributes and methods, which MaxText reads from outside."""

    @functools.wraps(cls.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        if _replaced(self):
            return call_method(cls, "__call__", self, *args, **kwargs)
        # Tracing the original checks the arguments as MaxText does, and tells the result's dtype.
        dtype = jax.eval_shape(lambda: cls.__call__(self, *args, **kwargs)).dtype
        return rotate(self, cls, dtype, backend, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__, ORIGINAL: cls})
