"""Triton, Pallas and the reference on the same tensors."""

import pytest
import torch

import torch_rope
from shared_specs._testing.cases import CASES
from tests.backends import transposed
from tests.runtime.torch_side.helpers import assert_rotated
from torch_rope import bridge


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_both_kernels_agree_with_each_other_and_the_reference(case):
    xs, positions = case.inputs(seed=1)
    xs, positions = [torch.tensor(x).cuda().requires_grad_() for x in xs], torch.tensor(positions).cuda()
    results = []
    for apply, backend in ((torch_rope.apply, "triton"), (bridge.apply, "pallas")):
        outs = apply(xs, case.spec, positions, layout=case.layout, backend=backend)
        grads = torch.autograd.grad(outs, xs, xs)
        assert_rotated(outs, xs, case.spec, positions, layout=case.layout)
        assert_rotated(grads, xs, transposed(case.spec), positions, layout=case.layout)
        results.append([*outs, *grads])
    # Each is within 2e-6 of a pair's length, which is below 8 here.
    torch.testing.assert_close(*results, atol=3.2e-5, rtol=0)
