"""The caller's tables under autograd, transforms and the compiler."""

import pytest
import torch

import torch_rope
from shared_specs import UnsupportedError, reference
from tests.covering import exhaustive
from tests.machine import DEVICE
from tests.runtime.torch_side.helpers import both_backends, count, numpy, tensor

OPTIONS = {"rotary_dim": 8, "pairing": "adjacent_to_half", "placement": "trailing"}
falls_back = pytest.mark.filterwarnings("ignore:rope-kernels")


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
def test_strided_and_expanded_tables_and_repeated_calls(backend, inplace):
    cache = tensor(9, 17)
    tables = [
        (cache[:3, :4], cache[:3, 5:9]),
        (cache[3:6, :4], cache[3:6, 5:9]),
        (cache[::3, 1::2], cache[::3, :16:2]),
        (cache[:8, :3].T.expand(2, 3, 8), cache[:1, :1].expand(2, 3, 8).double()),
    ]
    for cos, sin in tables * 2:
        x = tensor(2, 3, 2, 12)
        exact = reference.apply_cos_sin(numpy(x), numpy(cos), numpy(sin), **OPTIONS)
        out = torch_rope.apply_cos_sin(x, cos, sin, backend=backend, inplace=inplace, **OPTIONS)
        assert (out is x) == inplace
        assert (numpy(out) == exact).all()


@both_backends
def test_in_place_refuses_a_table_inside_x_but_not_tables_that_overlap(backend):
    x, table = tensor(1, 3, 2, 12), tensor(3, 4)
    with pytest.raises(ValueError, match="x and sin overlap"):
        torch_rope.apply_cos_sin(x, table, x[0, :, 0, 8:], backend=backend, inplace=True, **OPTIONS)
    wanted = torch_rope.apply_cos_sin(x, table, table, backend=backend, **OPTIONS)
    assert torch.equal(torch_rope.apply_cos_sin(x, table, table, backend=backend, inplace=True, **OPTIONS), wanted)


@falls_back
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("width", [4, 8])
def test_a_table_that_needs_a_gradient_gets_it(width, inplace):
    x, rows = tensor(1, 3, 2, 12, dtype=torch.float64).requires_grad_(), torch.tensor([2, 0, 2], device=DEVICE)
    first, second = (tensor(3, width, dtype=torch.float64, seed=seed).requires_grad_() for seed in (1, 2))

    def rotate(x, first, second):
        x = torch_rope.apply_cos_sin(x * 1, first, second, rows=rows, inplace=inplace, **OPTIONS)
        angles = torch.stack([first, second])
        return torch_rope.apply_angles(x * 1, angles, axes=(0, 1, 1, 0), amplitude=2.0, inplace=inplace, **OPTIONS)

    assert torch.autograd.gradcheck(rotate, (x, first, second), check_forward_ad=True, fast_mode=True)


def test_the_kernel_by_name_never_drops_a_tables_gradient():
    x, angles = tensor(1, 3, 2, 12), tensor(3, 4).requires_grad_()

    def rotate(angles):
        return torch_rope.apply_angles(x, angles, backend="triton", **OPTIONS)

    for attempt in (lambda: rotate(angles), lambda: torch.func.jvp(rotate, (angles.detach(),), (angles.detach(),))):
        with pytest.raises(UnsupportedError, match="cannot differentiate a table"):
            attempt()
    with torch.no_grad():
        torch.testing.assert_close(rotate(angles), torch_rope.apply_angles(x, angles, backend="torch", **OPTIONS))


def test_second_derivatives_and_batched_gradients_through_the_kernel():
    x, cos, sin = tensor(1, 3, 2, 12).requires_grad_(), tensor(3, 8, seed=1), tensor(3, 8, seed=2)
    results = []
    for backend in ("triton", "torch"):
        out = torch_rope.apply_cos_sin(x, cos, sin, backend=backend, **OPTIONS)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        mapped = torch.vmap(lambda grad, out=out: torch.autograd.grad(out, x, grad, retain_graph=True))
        results.append((mapped(tensor(2, *x.shape)), torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*results)


@falls_back
def test_vmap_over_tables_and_rows():
    x, angles, rows = tensor(1, 3, 2, 12), tensor(2, 7, 4), count(6, start=0).view(2, 3)

    def rotate(angles, rows):
        return torch_rope.apply_angles(x, angles, rows=rows, **OPTIONS)

    torch.testing.assert_close(torch.vmap(rotate)(angles, rows), torch.stack(list(map(rotate, angles, rows))))


@pytest.mark.parametrize("backend", ["triton", exhaustive("torch")])
def test_fullgraph_with_dynamic_shapes(backend):
    def rotate(x, table, rows, amplitude):
        x = torch_rope.apply_cos_sin(x, table, table * 2, rotary_dim=table.shape[-1], rows=rows, backend=backend)
        angles = torch.stack([table[rows], -table[rows]])
        return torch_rope.apply_angles(x, angles, axes=(0, 1, 1, 0), amplitude=amplitude, backend=backend, **OPTIONS)

    torch.compiler.reset()
    compiled = torch.compile(rotate, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, amplitude in [(3, 1.5), (5, 1.5), (5, 0.5)]:
        arguments = (tensor(2, length, 4, 12).requires_grad_(), tensor(9, 8), count(length), amplitude)
        outs = [function(*arguments) for function in (compiled, rotate)]
        grads = [torch.autograd.grad(out, arguments[0], outs[1].detach()) for out in outs]
        torch.testing.assert_close((outs[0], grads[0]), (outs[1], grads[1]))


def test_an_exported_kernel_refuses_derivatives_that_it_cannot_give():
    class Block(torch.nn.Module):
        def forward(self, x, angles):
            return torch_rope.apply_angles(x, angles, backend="triton", **OPTIONS)

    x, angles = tensor(1, 3, 2, 12), tensor(3, 8)
    exported = torch.export.export(Block(), (x, angles)).module()
    assert torch.equal(exported(x, angles), Block()(x, angles))
    with pytest.raises(ValueError, match="no forward mode"), torch.autograd.forward_ad.dual_level():
        exported(torch.autograd.forward_ad.make_dual(x, x), angles)
    with pytest.raises(ValueError, match="trace it again"):
        exported(x, angles.requires_grad_())
