"""The fused operations under torch's compiler, graphs and transforms, and on views."""

import io
import itertools

import pytest
import torch

import torch_rope
from shared_specs import UnsupportedError
from tests.covering import exhaustive
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.fused import OPERATIONS, SPEC, assert_close, with_gradients
from tests.runtime.torch_side.helpers import both_backends, count, tensor

operations = pytest.mark.parametrize(
    "operation", [exhaustive(each) if name == "qkv join" else each for name, each in OPERATIONS.items()], ids=OPERATIONS
)


_COMPILED_BY_DEFAULT = [
    ("norm", "triton"),
    ("split", "torch"),
    ("qkv with a norm and tables", "triton"),
    ("project", "triton"),
    ("qkv projection", "triton"),
    ("hyper_connect", "torch"),
]


@pytest.mark.covering
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        case if case in _COMPILED_BY_DEFAULT else exhaustive(*case)
        for case in itertools.product(OPERATIONS, ["triton", "torch"])
    ],
)
@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.slow
def test_fullgraph_with_changing_lengths(name, backend):
    operation = OPERATIONS[name]
    torch.compiler.reset()
    compiler = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(operation.call, fullgraph=True, dynamic=True, backend=compiler)
    for length in (35, 37):
        tensors = operation.tensors(length, DEVICE)
        assert_close(
            *(with_gradients(call(*tensors, count(length), backend), tensors) for call in (compiled, operation.call))
        )


@operations
def test_export_survives_saving(operation):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return operation.call(*tensors, "triton")

    tensors, file = (*(each.detach() for each in operation.tensors(5, DEVICE)), count(5)), io.BytesIO()
    torch.export.save(torch.export.export(Model(), tensors), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(*tensors), Model()(*tensors), rtol=0, atol=0)


@pytest.mark.gpu
@operations
def test_cuda_graphs_replay_forward_and_backward(operation):
    stream, graph, positions = torch.cuda.Stream(), torch.cuda.CUDAGraph(), count(70)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        tensors = operation.tensors(70, DEVICE)

        def step():
            return with_gradients(operation.call(*tensors, positions, "triton"), tensors)

        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        positions += 1000
        tensors[0].data.neg_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@operations
def test_second_derivatives(operation):
    def second(backend):
        tensors = operation.tensors(3, DEVICE)
        loss = operation.call(*tensors, count(3), backend)[0].sin().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, tensors[0], create_graph=True)[0].square().sum(), tensors)

    assert_close(second("triton"), second("torch"))


@operations
@pytest.mark.filterwarnings("ignore:rope-kernels")
def test_torch_func_falls_back_and_a_named_kernel_says_why(operation):
    first, other = operation.tensors(3, DEVICE)

    def loss(first, backend):
        return operation.call(first, other, count(3), backend)[0].sum()

    assert_close([torch.func.grad(loss)(first, "auto")], torch.autograd.grad(loss(first, "torch"), first))
    mapped = torch.vmap(loss, (0, None))(torch.stack([first, first * 2]), "auto")
    assert_close([mapped], [torch.stack([loss(first, "torch"), loss(first * 2, "torch")])])
    with pytest.raises(UnsupportedError, match=r"torch\.func|under a transform"):
        torch.func.grad(loss)(first, "triton")


@pytest.mark.at_most(12)
@both_backends
@operations
def test_strides_and_autocast_change_nothing_and_nothing_is_overwritten(operation, backend):
    tensors = operation.tensors(5, DEVICE)
    wanted = with_gradients(operation.call(*tensors, count(5), backend), tensors)
    dims = [list(range(each.ndim))[::-1] for each in tensors]
    views = [
        each.detach().permute(order).contiguous().permute(order) for each, order in zip(tensors, dims, strict=True)
    ]
    # A product follows autocast, so it gets its own dtype.
    with torch.autocast(DEVICE, torch.bfloat16 if operation.dtype == torch.float32 else operation.dtype):
        outs = operation.call(*(view.requires_grad_() for view in views), count(5), backend)
    assert_close(with_gradients(outs, views), wanted)
    torch.testing.assert_close(views, tensors, rtol=0, atol=0)


def test_hyper_connect_saves_the_streams_once_and_no_iterates():
    module, x = torch_rope.nn.HyperConnection(torch.nn.Identity(), 4, 64, backend="triton").to(DEVICE), tensor(9, 4, 64)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.setdefault(it.data_ptr(), it), lambda it: it):
        module(x.requires_grad_())
    # Besides the arguments: the layer's result, the three mappings and 25 statistics.
    others = set(saved) - {each.data_ptr() for each in (x, *module.parameters())}
    assert sum(saved[address].numel() for address in others) == 9 * (64 + 24 + 25)


@pytest.mark.parametrize("name", ["hyper_connect", "mhc in steps"])
def test_a_frozen_mhc_weight_gets_no_gradient_and_changes_no_other(name):
    x, weight = OPERATIONS[name].tensors(5, DEVICE)
    wanted = with_gradients(OPERATIONS[name].call(x, weight, count(5), "triton"), [x])
    with spy.launches() as launches:
        assert_close(with_gradients(OPERATIONS[name].call(x, weight.detach(), count(5), "triton"), [x]), wanted)
    assert [each.arguments["outs"].weight for each in launches if each.name == "mhc_project_backward"] == [None]


def test_the_mhc_module_passes_arguments_on_and_trains_its_parameters():
    module = torch_rope.nn.HyperConnection(torch.nn.Bilinear(8, 2, 8), 3, 8).to(DEVICE)
    x, other = tensor(5, 3, 8), tensor(5, 2)
    parameters = module.weight, module.alpha, module.bias
    out = module(x, other)
    torch.testing.assert_close(out, torch_rope.mhc.hyper_connect(x, lambda y: module.layer(y, other), *parameters))
    assert all(grad.any() for grad in torch.autograd.grad(out.square().sum(), list(module.parameters())))


def test_the_norm_reads_a_packed_qkv_without_a_copy():
    qkv, weights = tensor(2, 5, 8, 64), [tensor(64), tensor(64, seed=1)]
    members = qkv[:, :, :4], qkv[:, :, 4:6]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        outs = torch_rope.rms_norm_apply(members, weights, SPEC, count(5), backend="triton")
    assert not {"aten::clone", "aten::contiguous"} & {event.name for event in profiler.events()}
    assert_close(outs, torch_rope.rms_norm_apply(members, weights, SPEC, count(5), backend="torch"))


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    ("dtype", "depth", "width"), [(torch.float32, 16, 64), (torch.float16, 12, 64), (torch.float16, 8, 48)]
)
def test_projections_that_cannot_fuse_take_two_steps(dtype, depth, width, backend):
    arguments = tensor(1, 3, depth, dtype=dtype), tensor(width, depth, dtype=dtype), SPEC, count(3)
    with spy.launches() as launches:
        out = torch_rope.mla.project_q(*arguments, heads=1, backend=backend)
    assert [each.name for each in launches] == ["rope_rotate"] * (GPU or backend == "triton")
    assert_close([out], [torch_rope.mla.project_q(*arguments, heads=1, backend="torch")])


@both_backends
def test_mxfp8_leaves_a_compiled_function_and_is_saved(backend):
    torch.compiler.reset()
    x = tensor(40, 32).requires_grad_()
    found = torch.compile(torch_rope.mxfp8.quantize, fullgraph=True, backend="aot_eager")(x, "both", backend=backend)
    assert not found.rowwise.requires_grad
    assert torch.autograd.grad(found.dequantize().sum(), x)[0].eq(1).all()
    torch.save(torch_rope.mxfp8.quantize(x.detach(), "both", backend=backend), file := io.BytesIO())
    plain = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(plain.dequantize("columnwise"), found.dequantize("columnwise"))
