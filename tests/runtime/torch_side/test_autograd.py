import pytest
import torch

import torch_rope
from shared_specs import RopeSpec
from shared_specs._rotation import PAIRINGS
from tests.backends import transposed
from tests.covering import exhaustive
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, tensor

SPEC = RopeSpec(4, pairing="adjacent_to_half", placement="trailing", amplitude=1.5)


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("pairing", [each if each == SPEC.pairing else exhaustive(each) for each in PAIRINGS])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerances"),
    # The rotation is linear, so a large step has no truncation error and float32 is enough.
    [("torch", torch.float64, {}), ("triton", torch.float32, {"eps": 0.5, "atol": 1e-5, "rtol": 1e-5})],
    ids=["torch", "triton"],
)
def test_gradcheck_to_second_order(backend, dtype, tolerances, pairing):
    spec = RopeSpec(4, pairing=pairing, placement="trailing", amplitude=1.5)
    members = [tensor(1, 1, width, dtype=dtype).requires_grad_() for width in (6, 4)]

    def rotate(*xs):
        return torch_rope.apply(xs, spec, count(1, 2**31 - 1), layout="thd", backend=backend)

    assert torch.autograd.gradcheck(rotate, members, check_forward_ad=True, **tolerances)
    assert torch.autograd.gradgradcheck(rotate, members, **tolerances)


@both_backends
def test_no_activation_is_saved(backend):
    x, saved = tensor(1, 3, 16, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch_rope.apply(x, SPEC, count(3), backend=backend)
    # The kernel keeps the positions, and the portable backend cos and sin.
    assert {each.numel() for each in saved} == ({3} if backend == "triton" else {3 * 2})


@both_backends
def test_the_incoming_gradient_is_not_overwritten(backend):
    x, grad = tensor(1, 3, 2, 8).requires_grad_(), tensor(1, 3, 2, 8, seed=1)
    for inplace in (False, True):
        out = torch_rope.apply(x * 1, SPEC, count(3), backend=backend, inplace=inplace)
        assert_rotated(torch.autograd.grad(out, x, grad), [grad], transposed(SPEC), count(3))
        assert torch.equal(grad, tensor(1, 3, 2, 8, seed=1))


@both_backends
def test_members_and_positions_without_gradients(backend):
    q, k, unused = tensor(1, 3, 2, 8).requires_grad_(), tensor(1, 3, 1, 8), tensor(1, 3, 1, 8).requires_grad_()
    positions = count(3).float().requires_grad_()
    outs = torch_rope.apply((q, k, unused), SPEC, positions, backend=backend)
    assert [out.requires_grad for out in outs] == [True, False, True]
    outs[0].sum().backward()
    assert_rotated([q.grad], [torch.ones_like(q)], transposed(SPEC), positions)
    assert unused.grad is None
    assert positions.grad is None


@both_backends
def test_a_gradient_of_implicit_zeros(backend):
    x = tensor(1, 3, 2, 8).requires_grad_()
    torch_rope.apply(x, SPEC, count(3), backend=backend).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_changing_positions_before_backward_is_an_error():
    positions = count(3)
    out = torch_rope.apply(tensor(1, 3, 2, 8).requires_grad_(), SPEC, positions, backend="triton")
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
