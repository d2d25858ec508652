"""Writes inside a nested region or a branch, which Inductor compiles apart from the function around it."""

import pytest
import torch

from tests.covering import covering
from tests.machine import DEVICE
from tests.runtime.torch_side.helpers import tensor
from tests.runtime.torch_side.overwriting import store, turn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@torch.compiler.nested_compile_region
def _in_a_region(layer):
    return store(*layer.unbind(1))


def _in_a_branch(layer):
    branches = (lambda layer: store(*layer.unbind(1)), lambda layer: layer[0, 0, :2] * 2)
    return torch.cond(layer.sum() < 1e9, *branches, (layer,))


# What is cut from a pool outside the function, what before the region, and whether shapes are dynamic.
_MISPLACED = {
    "slice": (lambda pool: pool[1], lambda layer: layer[1:], False),
    "cast": (lambda pool: pool[0].view(torch.int32), lambda layer: layer.view(torch.float32), False),
    "dynamic": (lambda pool: pool, lambda pool: pool[1], True),
}


@covering(region=[_in_a_region, _in_a_branch], view=_MISPLACED)
def test_a_view_that_a_region_would_misplace_is_refused(region, view):
    outside, before, dynamic = _MISPLACED[view]
    compiled, pool = torch.compile(lambda given: region(before(given)), dynamic=dynamic), tensor(2, 3, 2, 4, 2, 8)
    with torch.no_grad(), pytest.raises(Exception, match="k_cache is overwritten in a nested region or a branch"):
        compiled(outside(pool))
    assert torch.equal(pool, tensor(2, 3, 2, 4, 2, 8))


@torch.compiler.nested_compile_region
def _layer(pool, at, scale):
    return store(*pool[at].unbind(1), scale)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_that_takes_its_view_inside_is_ordered_with_the_reads_around_it(dynamic):
    def step(pool, scale):
        seen = []
        for at in (1, 0, 1, 0):
            before = pool[at, 0] * 2
            seen.append((before, _layer(pool, at, scale * len(seen)), pool[at, 0] + 1))
        return seen

    got, wanted, scale = tensor(2, 3, 2, 4, 2, 8), tensor(2, 3, 2, 4, 2, 8), torch.tensor(2.0, device=DEVICE)
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        try:
            found = compiled(got, scale)
        except torch._dynamo.exc.BackendCompilerFailed:  # Older releases take no operator that writes in a region.
            assert torch.__version__ < "2.16"
            return torch.testing.assert_close(got, wanted)
        torch.testing.assert_close((found, got), (step(wanted, scale), wanted), atol=1e-4, rtol=1e-5)


@torch.compiler.nested_compile_region
def _turned_in_a_region(q):
    return turn(q[1:], "torch") * 2


@pytest.mark.exhaustive
def test_a_region_that_rotates_in_place_is_ordered_with_the_reads_around_it():
    def step(q):
        return q * 2, _turned_in_a_region(q), q.clone(), _turned_in_a_region(q), q.clone(), q + 1

    got, wanted = tensor(3, 2, 8), tensor(3, 2, 8)
    with torch.no_grad():
        try:
            found = torch.compile(step, fullgraph=True)(got)
        except torch._dynamo.exc.BackendCompilerFailed:  # Older releases take no write to a region's argument.
            assert torch.__version__ < "2.16"
            return torch.testing.assert_close(got, wanted)
        torch.testing.assert_close((found, got), (step(wanted), wanted), atol=1e-4, rtol=1e-5)
