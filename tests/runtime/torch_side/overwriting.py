"""The small writes that the tests of compiled programs put inside them."""

import torch

import torch_rope
from shared_specs import RopeSpec
from tests.machine import DEVICE
from tests.runtime.torch_side.helpers import count

SPEC = RopeSpec(8)


def store(k, v, scale=1):
    x = torch.arange(32.0, device=DEVICE).view(2, 2, 8) * scale
    return torch_rope.cache.write(x, x + 1, x + 2, k, v, count(2, 1), SPEC, count(2), backend="triton").q


def turn(x, backend, width=4):
    return torch_rope.apply(x, RopeSpec(width), count(len(x), 1), layout="thd", inplace=True, backend=backend)
