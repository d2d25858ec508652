"""torch.compile, torch.export and tensors without memory."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import torch_rope
from shared_specs import ContextParallel, RopeSpec, Yarn
from tests.machine import DEVICE
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, tensor
from torch_rope._ops.rotate.op import Rotate, Rotated
from torch_rope._runtime import calls
from torch_rope._runtime.sources import Sources

SPEC = RopeSpec(8, scaling=Yarn(4.0, 64), pairing="adjacent_to_half", placement="trailing")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def projected(qkv, positions, backend, inplace=False):
    qkv = qkv * 2
    q, k = torch_rope.apply((qkv[:, :, :2], qkv[:, :, 2:3]), SPEC, positions, backend=backend, inplace=inplace)
    return q * k + qkv[:, :, 3:]


@pytest.mark.covering
@both_backends
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_forward_and_backward(backend, dynamic, inplace):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(projected, fullgraph=True, dynamic=dynamic, backend=counter)
    for length in (5, 7, 9) if dynamic else (5,):
        qkv, positions = tensor(2, length, 4, 12).requires_grad_(), count(length, 2**31 - 10)
        outs = [compiled(qkv, positions, backend, inplace), projected(qkv, positions, backend)]
        grads = [torch.autograd.grad(out, qkv, tensor(*out.shape, seed=1)) for out in outs]
        torch.testing.assert_close((outs[0], grads[0]), (outs[1], grads[1]), atol=1e-4, rtol=1e-5)
    assert counter.frame_count == 1


@both_backends
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_in_place_reaches_the_callers_tensors(backend, mode):
    def rotate(q, k, positions):
        torch_rope.apply((q, k), SPEC, positions, backend=backend, inplace=True)

    with mode():
        members = [tensor(1, 3, 2, 12, dtype=torch.bfloat16), tensor(1, 3, 1, 8, dtype=torch.bfloat16)]
        before = [member.clone() for member in members]
        torch.compile(rotate, fullgraph=True)(*members, count(3))
    assert_rotated(members, before, SPEC, count(3))


@both_backends
def test_compiled_in_place_under_a_checkpoint(backend):
    def loss(x, inplace):
        return torch_rope.apply(x.exp(), SPEC, count(3), backend=backend, inplace=inplace).sin().sum()

    x = tensor(1, 3, 2, 12).requires_grad_()
    compiled = torch.compile(
        lambda x: checkpoint(loss, x, True, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    try:
        actual = torch.autograd.grad(compiled(x), x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        torch.testing.assert_close(actual, torch.autograd.grad(loss(x, False), x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_in_place_refuses_overlap(dynamic):
    def rotate(x):
        torch_rope.apply((x[:, :, :2], x[:, :, 1:]), SPEC, count(3), inplace=True)

    with pytest.raises(Exception, match="overlap in memory"):
        torch.compile(rotate, fullgraph=True, dynamic=dynamic, backend="aot_eager")(tensor(1, 3, 3, 12))


@both_backends
def test_specs_are_told_apart_and_can_be_made_inside(backend):
    def rotate(x, spec):
        return torch_rope.apply(x, spec or RopeSpec(4, 50.0), [3, 4, 5], backend=backend)

    compiled, x = torch.compile(rotate, fullgraph=True, backend="aot_eager"), tensor(1, 3, 2, 12)
    for spec in (RopeSpec(8), RopeSpec(8, 100.0), RopeSpec(12, 7.0), SPEC, None):
        assert_rotated([compiled(x, spec)], [x], spec or RopeSpec(4, 50.0), count(3))


@both_backends
def test_compiled_transforms(backend):
    def per_example(x, positions):
        def loss(one, where):
            return (torch_rope.apply(one, SPEC, where, layout="thd", backend=backend) ** 3).sum()

        return torch.vmap(torch.func.grad(loss))(x, positions)

    arguments = tensor(2, 3, 2, 12), count(6).view(2, 3)
    compiled = torch.compile(per_example, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), per_example(*arguments))


@pytest.mark.at_most(1)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_packing_compiles(dynamic):
    def step(x, cu, offset, start):
        cp = ContextParallel(2, 1)
        local = torch_rope.shard(x, cp, axis=0, cu_seqlens=cu)
        positions = torch_rope.make_positions(local.shape[0], offset=offset, cu_seqlens=cu, cp=cp)
        plain = torch_rope.make_positions(local.shape[0], offset=start, cu_seqlens=[0, 2, 4], device=x.device)
        out = torch_rope.apply(local, SPEC, positions + plain, layout="thd")
        return torch_rope.unshard(torch.cat([out, out]), cp, axis=0, cu_seqlens=cu)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=counter)
    for cu in ([0, 4, 10, 14], [0, 2, 2, 8, 10, 18])[: 1 + dynamic]:
        arguments = tensor(cu[-1], 2, 12), torch.tensor(cu, device=DEVICE), count(len(cu) - 1), cu[-1] + 5
        torch.testing.assert_close(compiled(*arguments), step(*arguments))
    assert counter.frame_count == 1


class Block(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.rope = torch_rope.nn.RotaryEmbedding(SPEC, backend=backend)

    def forward(self, x):
        return self.rope(x, torch_rope.make_positions(x.shape[1], offset=3, device=x.device))


@pytest.mark.at_most(2)
@both_backends
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(backend, strict):
    shapes = ({1: torch.export.Dim("length", max=2**20)},)
    program = torch.export.export(Block(backend), (tensor(2, 5, 3, 12),), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = tensor(2, 7, 3, 12)
    assert_rotated([torch.export.load(file).module()(x)], [x], SPEC, count(7))
    assert ("rope_kernels.kernel" in str(program.run_decompositions().graph)) == (backend == "triton")


def test_an_export_holds_its_settings_by_name():
    class Model(torch.nn.Module):
        def forward(self, x, positions):
            return torch_rope.rms_norm_apply(x, None, SPEC, positions, eps=0.5, backend="triton")

    given = tensor(2, 5, 3, 12), count(5)
    module = torch.export.export(Model(), given).module()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.rope_kernels.kernel.default)
    text = node.args[1]
    assert "norm=Options(eps=0.5, zero_centered=False, across_heads=False)" in text

    def run_with(old, new):
        assert old in text
        node.update_arg(1, text.replace(old, new))
        module.recompile()
        return module(*given)

    assert torch.equal(run_with("has_factor=False, ", ""), Model()(*given))  # as from before that field
    with pytest.raises(ValueError, match=r"exported by a later rope-kernels.*has_gate"):
        run_with("has_factor", "has_gate")
    with pytest.raises(ValueError, match=r"exported by a later rope-kernels.*print"):
        run_with("Options", "print")


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_opcheck(layout):
    members = [tensor(2, 3, 3, 12).transpose(1, 2).requires_grad_(), tensor(2, 3, 6, 8)[:, :, ::2].requires_grad_()]
    text = calls.text(Rotate(SPEC._keys[0], layout), Rotated(members, Sources(positions=count(3))))
    results = torch.library.opcheck(torch.ops.rope_kernels.kernel, ([*members, count(3)], text))
    assert set(results.values()) == {"SUCCESS"}


def test_meta_tensors():
    x = torch.empty(2, 3, 4, 12, device="meta", dtype=torch.bfloat16, requires_grad=True)
    out = torch_rope.apply(x, SPEC, torch_rope.make_positions(3, cu_seqlens=[0, 1, 3], device="meta"))
    (grad,) = torch.autograd.grad(out, x, out)
    assert [(each.shape, each.dtype, each.is_meta) for each in (out, grad)] == [(x.shape, x.dtype, True)] * 2


@both_backends
def test_fake_tensors_leave_nothing_fake_behind(backend):
    spec = RopeSpec(8, 1234.5 + len(backend))
    with FakeTensorMode():
        x = torch.empty(2, 3, 4, 12, device=DEVICE)
        out = torch_rope.apply(x, spec, torch_rope.make_positions(3, device=DEVICE), backend=backend)
    assert (out.shape, type(out)) == (x.shape, type(x))
    x = tensor(2, 3, 4, 12)
    assert_rotated([torch_rope.apply(x, spec, count(3), backend=backend)], [x], spec, count(3))
