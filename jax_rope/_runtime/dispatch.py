"""What the fused operations share: dispatch, derivatives, `vmap` and meshes.

An operation is a `Step`: a frozen dataclass of settings, whose methods take the operands, which may be trees.
Its backward pass is made of other steps and plain JAX. As with the rotation, the backend is chosen during lowering.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import lowering as _lowering
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime import slices as _slices
from jax_rope._runtime.sharding import Arrays
from shared_specs._backends import Obstacle

_step_p = Primitive("rope_fused")
_step_p.multiple_results = True


class Step:
    def portable(self, *operands: Any, **options: Any) -> Arrays:
        """The results, in plain differentiable JAX."""
        raise NotImplementedError

    def kernel(self, *operands: Any, **options: Any) -> Arrays:
        """It also takes `interpret`. No operand is empty."""
        raise NotImplementedError

    def sliceable(self) -> Sequence[int]:
        """The numbers of the operands' leaves that `kernel` also takes as `Sliced`."""
        return ()

    def obstacle(self, *operands: Any, **options: Any) -> Obstacle | None:
        return None

    def labels(self, *operands: Any, **options: Any) -> tuple[Any, Sequence[str]]:
        """A tree like the operands and a list like the results, as `_sharding.partitioned` takes them."""
        raise NotImplementedError

    def saved(self, operands: Sequence[Any], outs: Arrays) -> Any:
        return operands

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        """One entry for each operand: its gradient, or None."""
        raise NotImplementedError

    def __call__(self, *operands: Any, backend: str) -> Arrays:
        """The results, which `backward` differentiates."""
        labels, out_labels = self.labels(*operands)

        def run(*operands: Any) -> Arrays:
            if backend == _dispatch.PORTABLE:
                return list(self.portable(*operands))
            return _differentiable(self, backend, *operands)

        return _sharding.on_typed_shards(run, operands, labels, out_labels)

    def bind(self, *operands: Any, backend: str) -> list[jax.Array]:
        """The results, which only `portable` differentiates. The operands vary over the same mesh axes."""
        leaves, tree = jax.tree.flatten(operands)
        if backend == _dispatch.PORTABLE:
            return list(self.portable(*operands))
        if backend == _dispatch.INTERPRET:  # The interpreter has side effects, which the primitive cannot hold.
            _dispatch.refuse_to_interpret(_dispatch.type_obstacle(leaves) or self.obstacle(*operands))
            return _kernel(self, tree, *leaves, interpret=True)
        return list(_step_p.bind(*leaves, step=self, tree=tree, backend=backend))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(step: Step, backend: str, *operands: Any) -> Arrays:
    return step.bind(*operands, backend=backend)


def _forward(step: Step, backend: str, *operands: Any) -> tuple[Arrays, Any]:
    outs = step.bind(*operands, backend=backend)
    return outs, step.saved(operands, outs)


_differentiable.defvjp(_forward, lambda step, backend, saved, grads: tuple(step.backward(saved, grads, backend)))


def _portable(step: Step, tree: Any, *leaves: Any) -> list[jax.Array]:
    return list(step.portable(*tree.unflatten(map(_slices.copied, leaves))))


def _kernel(step: Step, tree: Any, *leaves: Any, interpret: bool = False) -> list[jax.Array]:
    if not all(leaf.size for leaf in leaves):
        return _portable(step, tree, *leaves)
    return list(step.kernel(*tree.unflatten(leaves), interpret=interpret))


def _abstract(*avals: Any, step: Step, tree: Any, backend: str) -> list[Any]:
    bare = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    whole = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    outs = jax.eval_shape(functools.partial(_portable, step, tree), *bare)
    return [avals[0].update(shape=out.shape, dtype=out.dtype, weak_type=False, sharding=whole) for out in outs]


def _jvp(primals: Arrays, tangents: Sequence[Any], *, step: Step, tree: Any, backend: str) -> Any:
    """Only higher derivatives come here."""
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(_portable, step, tree), list(primals), tangents)


@dataclasses.dataclass(frozen=True)
class _Mapped(Step):
    """A step with one more dimension in front of every array."""

    step: Step

    def portable(self, *operands: Any) -> Arrays:
        return jax.vmap(self.step.portable)(*operands)

    def kernel(self, *operands: Any, interpret: bool) -> Arrays:
        return jax.vmap(functools.partial(self.step.kernel, interpret=interpret))(*operands)

    def sliceable(self) -> Sequence[int]:
        return self.step.sliceable()

    def obstacle(self, *operands: Any) -> Obstacle | None:
        return self.step.obstacle(*_unmapped(operands))

    def labels(self, *operands: Any) -> tuple[Any, Sequence[str]]:
        labels = self.step.labels(*_unmapped(operands))
        letter = min(set("zyxwvutsrqponm") - set("".join(jax.tree.leaves(labels))))
        return jax.tree.map(lambda label: letter + label, labels)


def _unmapped(operands: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), operands)


def _batch(axis: Any, leaves: Arrays, dims: Sequence[int | None], *, step: Step, tree: Any, backend: str) -> Any:
    if all(dim is None for dim in dims):
        outs = _step_p.bind(*leaves, step=step, tree=tree, backend=backend)
        return outs, [None] * len(outs)
    pairs = zip(leaves, dims, strict=True)
    operands = tree.unflatten([batching.bdim_at_front(*pair, axis.size, axis.explicit_mesh_axis) for pair in pairs])
    mapped = _Mapped(step)
    outs = _sharding.on_typed_shards(
        functools.partial(mapped.bind, backend=backend), operands, *mapped.labels(*operands)
    )
    return outs, [0] * len(outs)


def _lower(ctx: Any, *values: Any, platform: str, windows: Any, step: Step, tree: Any, backend: str) -> Any:
    avals = tree.unflatten(ctx.avals_in)
    obstacle = (
        _dispatch.device_obstacle(platform)
        or _dispatch.type_obstacle(ctx.avals_in)
        or step.obstacle(*avals)
        or _dispatch.mesh_obstacle(ctx.avals_in[0])
    )
    chosen = _lowering.uses_kernel(ctx, obstacle, backend)

    def local(*leaves: Any) -> Arrays:
        return (_kernel if chosen else _portable)(step, tree, *_slices.through(windows, leaves))

    run: Callable[..., Arrays] = local
    if chosen and not _lowering.is_local(ctx):
        labels, out_labels = step.labels(*avals)
        run = _sharding.partitioned(local, jax.tree.leaves(labels), out_labels)
    return mlir.lower_fun(run, multiple_results=True)(_lowering.bare(ctx, chosen), *values)


_step_p.def_abstract_eval(_abstract)
ad.primitive_jvps[_step_p] = _jvp
batching.fancy_primitive_batchers[_step_p] = _batch
_lowering.register(_step_p, _lower, lambda *_, step, **__: step.sliceable())


def widened(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


@jax.custom_jvp
def attached(value: jax.Array, anchor: jax.Array) -> jax.Array:
    """`value`, whose gradient also goes to `anchor`. A compiler never computes the anchor."""
    return value


attached.defjvp(lambda primals, tangents: (attached(*primals), tangents[0] + tangents[1]))
