"""Every backend behind one NumPy interface, so that one set of tests covers both frameworks."""

import contextlib
import dataclasses
import importlib

import numpy as np
import pytest

from shared_specs import reference
from shared_specs._testing.accuracy import half_ulp, share_of_bound
from tests.machine import DEVICE, GPU

DTYPES = ("float32", "bfloat16", "float16")


class _Backend:
    def __init__(self, name):
        self.name = name

    def apply(self, xs, spec, positions, dtype="float32", **options):
        members = [self.array(x, dtype) for x in xs]
        outs = self.package.apply(members, spec, self.positions(positions), backend=self.name, **options)
        assert [(out.shape, out.dtype) for out in outs] == [(x.shape, x.dtype) for x in members]
        return [self.numpy(out) for out in outs]

    def vjp(self, xs, grads, spec, positions, dtype="float32", **options):
        def forward(members):
            return self.package.apply(members, spec, self.positions(positions), backend=self.name, **options)

        members, grads = ([self.array(x, dtype) for x in arrays] for arrays in (xs, grads))
        return [self.numpy(grad) for grad in self.outputs_and_gradients(forward, members, grads)[1]]


class Torch(_Backend):
    package = property(lambda _: importlib.import_module("torch_rope"))

    def array(self, values, dtype=None):
        import torch

        tensor = torch.tensor(np.asarray(values), device=DEVICE)
        return tensor.to(getattr(torch, dtype)) if dtype else tensor

    positions = array

    def numpy(self, tensor):
        return tensor.detach().cpu().double().numpy()

    def bytes(self, tensor):
        import torch

        return tensor.view(torch.uint8).cpu().numpy()

    def outputs_and_gradients(self, forward, members, grads):
        import torch

        outs = forward([member.requires_grad_() for member in members])
        return outs, torch.autograd.grad(outs, members, grads)


class Jax(_Backend):
    package = property(lambda _: importlib.import_module("jax_rope"))

    def array(self, values, dtype=None):
        import jax.numpy as jnp

        return jnp.asarray(values, dtype)

    def positions(self, values):
        """64-bit values stay on the host, where JAX cannot narrow them."""
        return values if np.asarray(values).itemsize == 8 else self.array(values)

    def numpy(self, array):
        return np.asarray(array).astype(np.float64)

    def bytes(self, array):
        return np.asarray(array).view(np.uint8)

    def outputs_and_gradients(self, forward, members, grads):
        import jax

        outs, back = jax.vjp(forward, members)
        return outs, back(grads)[0]


def _param(backend, *marks):
    mark = pytest.mark.torch if isinstance(backend, Torch) else pytest.mark.jax
    return pytest.param(backend, id=backend.name, marks=[mark, *marks])


_KERNELS = [_param(Torch("triton")), _param(Jax("pallas" if GPU else "interpret"))]
_PORTABLE = [_param(Torch("torch")), _param(Jax("xla"))]
kernels = pytest.mark.parametrize("backend", _KERNELS)
frameworks = pytest.mark.parametrize("backend", _PORTABLE)
backends = pytest.mark.parametrize("backend", _KERNELS + _PORTABLE)
# For the kernels that an old jax cannot even interpret.
_RECENT = [_KERNELS[0], _param(*_KERNELS[1].values, pytest.mark.mosaic)]
recent_kernels = pytest.mark.parametrize("backend", _RECENT)
recent_backends = pytest.mark.parametrize("backend", _RECENT + _PORTABLE)


def transposed(spec):
    """The spec of the backward pass."""
    return dataclasses.replace(spec.inverted(), amplitude=spec.attention_factor)


def assert_promise(actual, exact, spec, dtype="float32"):
    for got, want in zip(actual, exact, strict=True):
        assert share_of_bound(got, want, spec, dtype) <= 1


def assert_near(actual, exact, dtype, slack):
    """Within half an ulp of `dtype` plus `slack`, and NaN in the same places."""
    assert actual.shape == exact.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    assert np.nanmax(np.abs(actual - exact) / (half_ulp(exact, dtype) + slack), initial=0) <= 1


def warns_on_a_cpu(message):
    """On a GPU the host cannot see an array's values without waiting."""
    return contextlib.nullcontext() if GPU else pytest.warns(RuntimeWarning, match=message)


def largest(values, axis=-1):
    return np.fmax.reduce(np.abs(values), axis, keepdims=True, initial=0)


def check_forward(backend, xs, spec, positions, dtype="float32", **options):
    exact = reference.apply(list(xs), spec, positions, **options)
    applied = spec.inverted() if options.get("inverse") else spec
    assert_promise(backend.apply(xs, spec, positions, dtype, **options), exact, applied, dtype)


def check_backward(backend, grads, spec, positions, dtype="float32", inverse=False, **options):
    backward = transposed(spec.inverted() if inverse else spec)
    exact = reference.apply(list(grads), backward, positions, **options)
    xs = [np.ones_like(grad) for grad in grads]
    actual = backend.vjp(xs, grads, spec, positions, dtype, inverse=inverse, **options)
    assert_promise(actual, exact, backward, dtype)


def noise(*shape, seed=0):
    """Values that every float dtype holds exactly."""
    return (np.random.default_rng(seed).integers(-255, 256, shape) / 64).astype(np.float32)
