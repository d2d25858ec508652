import pytest
import torch

from shared_specs import reference
from tests.backends import assert_promise, noise
from tests.machine import DEVICE

both_backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def tensor(*shape, dtype=torch.float32, seed=0):
    return torch.tensor(noise(*shape, seed=seed), device=DEVICE).to(dtype)


def count(length, start=3):
    return torch.arange(start, start + length, device=DEVICE)


def numpy(x):
    return x.detach().cpu().double().numpy()


def assert_rotated(outs, xs, spec, positions, **options):
    exact = reference.apply([numpy(x) for x in xs], spec, numpy(positions), **options)
    assert_promise([numpy(out) for out in outs], exact, spec, str(xs[0].dtype).removeprefix("torch."))
