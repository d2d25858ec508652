"""`inplace=True` under torch.compile and the other tracers."""

import io

import pytest
import torch

import torch_rope
from shared_specs import RopeSpec
from tests.covering import covering
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import assert_rotated, count, tensor

SPEC = RopeSpec(8, pairing="adjacent_to_half", placement="trailing")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rotate(*xs, positions, inplace=True):
    return torch_rope.apply(xs, SPEC, positions, backend="triton", inplace=inplace)


def copies_in(profiler):
    """Every kernel that Inductor generates here would be a copy."""
    names = {event.name for event in profiler.events()}
    return {name for name in names if name in ("aten::copy_", "aten::clone") or "_fused" in name}


def watched(function, *arguments):
    """The result of a compiled call, the addresses that the kernel wrote to, and the copies made."""
    # On a GPU, Inductor may copy the operands of a matrix product to pad them.
    options = {"cpp.enable_kernel_profile": True, "shape_padding": False}
    compiled = torch.compile(function, fullgraph=True, options=options)
    compiled(*[each.detach().clone().requires_grad_(each.requires_grad) for each in arguments])
    with spy.launches(run=False) as launches, torch.profiler.profile() as profiler:
        result = compiled(*arguments)
    (launch,) = launches
    assert [x.data.data_ptr() for x in launch.arguments["xs"]] == [x.data.data_ptr() for x in launch.arguments["outs"]]
    return result, [x.data.data_ptr() for x in launch.arguments["outs"]], copies_in(profiler)


def test_arguments_are_rotated_where_they_lie():
    q, k = tensor(1, 3, 2, 12), tensor(1, 3, 1, 8)
    _, written, copies = watched(lambda q, k, positions: rotate(q, k, positions=positions), q, k, count(3))
    assert (written, copies) == ([q.data_ptr(), k.data_ptr()], set())


@pytest.mark.parametrize("trains", [False, True])
def test_slices_of_a_projection_are_rotated_where_they_lie(trains):
    def project(x, weight, positions):
        qkv = (x @ weight).view(1, 3, 4, 12)
        rotate(qkv[:, :, :2], qkv[:, :, 2:3], positions=positions)
        return qkv

    qkv, written, copies = watched(project, tensor(3, 5), tensor(5, 48).requires_grad_(trains), count(3))
    assert (written, copies) == ([qkv.data_ptr(), qkv[:, :, 2].data_ptr()], set())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("whole", [False, True])
def test_gradients_pass_through_an_overwritten_argument(compiler, whole):
    def overwrite(x):
        rotate(x if whole else x[:, :, :2], positions=count(3))
        return x.sum()

    def gradient(function):
        leaf = tensor(1, 3, 3, 12).requires_grad_()
        x = leaf * 2
        total = function(x)
        return x.detach(), *torch.autograd.grad(total + (x * tensor(12, seed=1)).sum(), leaf)

    torch.testing.assert_close(
        gradient(torch.compile(overwrite, fullgraph=True, backend=compiler)), gradient(overwrite)
    )


def some_heads(x):
    before = x.clone()
    rotate(x[:, :, :1], x[:, :, 2:], positions=count(x.shape[1]))
    return before[0] @ x[0].mT


def flat_pair(q, k):
    return [2 * x for x in rotate(q.view(1, 3, 2, 8), k.view(1, 3, 2, 8), positions=count(3))]


def detached(x):
    later = (2 * x)[1:].detach()
    rotate(later[:, :, :1].detach(), later[:, :, 1:].detach(), positions=count(3))
    return later


def twice(x):
    heads = (2 * x).view(1, 3, 3, 8)
    between = rotate(heads[:, :, :2], positions=count(3))[0] + 1
    rotate(heads[:, :, 1:], positions=count(3))
    return between, heads


# Each has a function, and the arguments of its calls as views of one (3, 3, 3, 8) tensor.
VIEWS = {
    "offset": (some_heads, lambda x: [[x[1:2]], [x[2:]]]),
    "offset later": (some_heads, lambda x: [[x[:1]], [x[2:]]]),
    "transposed, offset later": (some_heads, lambda x: [[x[:1].transpose(1, 2)], [x[2:].transpose(1, 2)]]),
    "longer later": (
        some_heads,
        lambda x: [[x.view(1, 9, 3, 8)[:, at]] for at in (slice(2), slice(2, 5), slice(5, 9))],
    ),
    "gaps": (some_heads, lambda x: [[x.view(1, 3, 9, 8)[:, :, 1:4]]]),
    "one storage": (flat_pair, lambda x: [[x.view(3, 72)[:, 8:24], x.view(3, 72)[:, 24:40]]]),
    "detached": (detached, lambda x: [[x]]),
    "twice": (twice, lambda x: [[x[0]]]),
}


@covering(name=VIEWS, inference=[False, True], compiler=["inductor", "aot_eager"])
def test_a_view_is_overwritten_where_eager_code_overwrites_it(name, inference, compiler):
    function, calls = VIEWS[name]

    @torch.inference_mode(inference)
    def effects(function):
        memory = tensor(3, 3, 3, 8)
        return [function(*arguments) for arguments in calls(memory)], memory

    torch.testing.assert_close(effects(torch.compile(function, fullgraph=True, backend=compiler)), effects(function))


@pytest.mark.jit_trace
def test_a_jit_trace_overwrites():
    traced = torch.jit.trace(lambda x, at: rotate(x, positions=at), (tensor(1, 3, 2, 8), count(3)), check_trace=False)
    traced(x := tensor(1, 3, 2, 8, seed=1), count(3, start=9))
    assert_rotated([x], [tensor(1, 3, 2, 8, seed=1)], SPEC, count(3, start=9))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_overwrites_and_trains(strict):
    class Block(torch.nn.Module):
        def forward(self, q, k, positions):
            return rotate(q, k, positions=positions)

    def arguments():
        return tensor(1, 3, 2, 12), tensor(1, 3, 2, 12, seed=1), count(3)

    torch.export.save(torch.export.export(Block(), arguments(), strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    for _ in range(2):
        q, k, positions = arguments()
        program(q, k, positions)
        assert_rotated([q, k], arguments()[:2], SPEC, positions)

    leaf, upstream = q.requires_grad_(), k.clone()
    outs = program(leaf * 1, k, positions)[0], rotate(leaf, positions=positions, inplace=False)[0]
    torch.testing.assert_close(*[torch.autograd.grad(out, leaf, upstream) for out in outs])


@pytest.mark.parametrize(
    "cut",
    [
        pytest.param(lambda x: x[:, :, 2:3], id="whole strides", marks=pytest.mark.slow),
        pytest.param(lambda x: x[:, :, -1:], id="last head", marks=pytest.mark.exhaustive),
        pytest.param(lambda x: x[..., -8:], id="last channels", marks=pytest.mark.exhaustive),
        pytest.param(lambda x: x[1:], id="batch rows", marks=pytest.mark.exhaustive),
    ],
)
def test_a_view_whose_offset_is_symbolic_is_the_one_overwritten(cut):
    def run(x, backend):
        x = x * 2
        torch_rope.apply(cut(x), RopeSpec(8), count(x.shape[1]), inplace=True, backend=backend)
        return x

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for shape in ((3, 5, 4, 12), (3, 7, 6, 10)):
        with spy.launches() as found:
            out = compiled(tensor(*shape), "triton")
        torch.testing.assert_close(out, run(tensor(*shape), "torch"), atol=1e-5, rtol=1e-5)
        read, written = (found[0].arguments[name][0].data.data_ptr() for name in ("xs", "outs"))
        assert read == written


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_ddp_may_split_the_graph_between_a_view_and_its_rotation(backend, request):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (torch.nn.Linear(768, 768, False, DEVICE) for _ in range(4))

        def forward(self, x):
            q, k, v = (projection(x).view(*x.shape[:2], -1, 64) for projection in (self.q, self.k, self.v))
            q, k = torch_rope.apply((q, k), RopeSpec(64), count(x.shape[1]), inplace=True, backend=backend)
            return self.out((q * k * v).flatten(2)).sum()

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    torch.compiler.reset()
    model = Attention()
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2))
    for x in (tensor(2, 3, 768), tensor(2, 5, 768)):
        wanted = torch.autograd.grad(model(x), list(model.parameters()))
        model.zero_grad()
        compiled(x).backward()
        torch.testing.assert_close([weight.grad for weight in model.parameters()], wanted, atol=1e-4, rtol=1e-4)
