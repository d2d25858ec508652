"""What `qkv.split` launches, copies and keeps."""

import io
import itertools
from unittest import mock

import pytest
import torch

import torch_rope
from shared_specs import QkNorm, RopeSpec, Tables
from tests.covering import covering
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.fused import assert_close, with_gradients
from tests.runtime.torch_side.helpers import both_backends, count, tensor
from torch_rope._runtime import backends
from torch_rope._runtime.op import flatten

SPEC = RopeSpec(16)
POSITIONS = count(5)


def split(packed, *weights, backend="triton", **options):
    norm = QkNorm(*weights) if weights else None
    return torch_rope.qkv.split(packed, SPEC, POSITIONS, heads=4, kv_heads=2, norm=norm, backend=backend, **options)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_one_pass_each_way_and_v_is_a_view(norm, compiled):
    torch.compiler.reset()
    tensors = [each.requires_grad_() for each in (tensor(2, 5, 128), *[tensor(16), tensor(16, seed=1)] * norm)]
    call = torch.compile(split, fullgraph=True, backend="inductor" if GPU else "aot_eager") if compiled else split
    grads = [tensor(2, 5, heads, 16) for heads in (4, 2, 2)]

    def both_ways(outs):
        return [*outs, *torch.autograd.grad(outs, tensors, grads)]

    both_ways(call(*tensors))
    with spy.launches() as launches, torch.profiler.profile() as profiler:
        found = both_ways(call(*tensors))
    names = ["rope_rms_norm", "rope_rms_norm_backward", "rope_column_sums"] if norm else ["rope_rotate"] * 2
    assert [each.name for each in launches] == names
    events = {event.name for event in profiler.events()}
    assert not events & {"aten::cat", "aten::add", "aten::slice_backward", "aten::zeros", "aten::clone"}
    assert not any(name.startswith("triton_") for name in events)
    assert found[2].untyped_storage().data_ptr() == tensors[0].untyped_storage().data_ptr()
    assert_close(found, both_ways(split(*tensors, backend="torch")))


def test_without_a_norm_no_activation_is_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.shape) or it, lambda it: it):
        split(tensor(2, 5, 128).requires_grad_())
    assert saved == [(5,)]


@both_backends
@pytest.mark.parametrize("order", ["blocked", "grouped"])
def test_results_go_straight_into_flash_attention(backend, order):
    packed = tensor(2, 128, 5, dtype=torch.bfloat16).mT.requires_grad_()
    q, k, v = split(packed, order=order, layout="bhsd", backend=backend)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert torch.autograd.grad(out.sum(), packed)[0].isfinite().all()


@pytest.mark.parametrize("used", [0, 2])
def test_a_result_that_goes_unused_has_a_zero_gradient(used):
    packed = tensor(2, 5, 128).requires_grad_()
    grads = [torch.autograd.grad(split(packed, backend=name)[used].sum(), packed) for name in ("triton", "torch")]
    assert_close(*grads)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_for_inference(mode):
    torch.compiler.reset()
    with mode():
        compiled = torch.compile(lambda x: split(x * 2), fullgraph=True, backend="aot_eager")
        assert_close(compiled(tensor(2, 5, 128)), split(tensor(2, 5, 128) * 2, backend="torch"))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_trains(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(tensor(16))

        def forward(self, packed):
            return split(packed, self.gain, None, order="grouped")

    packed, file = tensor(2, 5, 128).requires_grad_(), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (packed,), strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(*(with_gradients(model(packed), [packed, model.gain]) for model in (loaded, Model())))


@pytest.mark.parametrize("dynamic", [None, True])
def test_tables_and_norms_are_arguments_of_compiled_functions(dynamic):
    def step(packed, tables, norm):
        return torch_rope.qkv.split(packed, tables, heads=4, kv_heads=2, norm=norm, backend="triton")

    torch.compiler.reset()
    compiled, angles = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager"), tensor(2, 5, 4)
    for tables, eps in [
        (Tables.from_angles(angles, rotary_dim=8, axes=(0, 1, 1, 0), amplitude=1.5), 1e-6),
        (Tables.from_angles(angles[..., :2], rotary_dim=4, axes=(1, 0), amplitude=0.5), 0.25),
        (Tables.from_complex(torch.polar(torch.ones(5, 4, device=DEVICE), angles[0])), 0.5),
    ]:
        arguments = tensor(2, 5, 128), tables, QkNorm(tensor(16), None, eps=eps)
        assert_close(compiled(*arguments), step(*arguments))


def test_a_complex_table_is_read_where_it_lies():
    table, x = torch.polar(torch.ones(5, 8, device=DEVICE), tensor(5, 8)), tensor(1, 5, 2, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        out = torch_rope.apply(x, Tables.from_complex(table), backend="triton")
    assert not {"aten::clone", "aten::contiguous"} & {event.name for event in profiler.events()}
    torch.testing.assert_close(
        out, torch.view_as_real(torch.view_as_complex(x.view(1, 5, 2, 8, 2)) * table[:, None]).flatten(3)
    )
    torch.testing.assert_close(torch_rope.apply(out, Tables.from_complex(table.conj()), backend="triton"), x)


def test_the_module_refuses_tables():
    with pytest.raises(TypeError, match="keeps no tables"):
        torch_rope.nn.RotaryEmbedding(Tables(tensor(5, 8), tensor(5, 8), rotary_dim=16))


def project(x, weight, *gains, backend="triton", **options):
    options |= {"heads": 2, "kv_heads": 1, "norm": QkNorm(*gains) if gains else None, "backend": backend}
    return torch_rope.qkv.project(x, weight, RopeSpec(64), POSITIONS, **options)


def factors(seed=0):
    return [each.half() for each in (tensor(2, 5, 64, seed=seed), tensor(256, 64, seed=1) / 16, tensor(64), tensor(64))]


@pytest.mark.parametrize("training", [False, True])
def test_a_projection_is_one_launch_that_keeps_q_and_k_only_for_a_gradient(training):
    with spy.launches() as launches:
        project(*[each.requires_grad_(training) for each in factors()])
    assert [each.name for each in launches] == ["rope_project" if GPU else "rope_rms_norm"]
    written = [each for each in flatten(launches[0].arguments["outs"]) if isinstance(each, torch.Tensor)]
    assert len(written) == (5 if training else 3)


def test_a_projection_that_was_exported_without_gradients_still_has_them():
    class Model(torch.nn.Module):
        def forward(self, *given):
            return project(*given)

    loaded, given = (
        torch.export.export(Model(), tuple(factors())).module(),
        [each.requires_grad_() for each in factors()],
    )
    assert_close(*(with_gradients(model(*given), given) for model in (loaded, Model())))


@pytest.mark.parametrize("three", [False, True])
@pytest.mark.parametrize("gains", [0, 2])
def test_few_tokens_take_two_steps_and_repeat_without_checks(three, gains):
    def call(seed, backend):
        x, weight, *rest = factors(seed)
        return project(
            x, weight.split([128, 64, 64]) if three else weight, *rest[:gains], layout="bhsd", backend=backend
        )

    with spy.launches() as launches:
        for seed in range(3):
            assert_close(call(seed, "auto"), call(seed, "torch"))
    assert [each.name for each in launches] == [("rope_rms_norm" if gains else "rope_rotate")] * (3 if GPU else 0)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_module_is_a_linear_layer_and_a_split(autocast):
    options = {"heads": 4, "kv_heads": 2, "order": "grouped"}
    module = torch_rope.nn.QkvProjection(
        24, SPEC, head_dim=32, bias=True, qk_norm=True, zero_centered=True, device=DEVICE, **options
    )
    assert {name: each.shape for name, each in module.state_dict().items()} == {
        "weight": (256, 24),
        "bias": (256,),
        "q_weight": (32,),
        "k_weight": (32,),
    }
    x, norm = tensor(2, 5, 24), QkNorm(module.q_weight, module.k_weight, zero_centered=True)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        packed = torch.nn.functional.linear(x, module.weight, module.bias)
        both = module(x, POSITIONS), torch_rope.qkv.split(packed, SPEC, POSITIONS, norm=norm, **options)
    assert_close(*(with_gradients(outs, list(module.parameters())) for outs in both))
    assert both[0][0].float().square().mean().item() == pytest.approx(1, abs=0.01)


def _products(x, weight, backend):
    options = {"heads": 2, "backend": backend}
    yield from torch_rope.qkv.project(x, weight, _WIDE, count(3), kv_heads=1, bias=weight[:, 0] * 2, **options)
    yield from torch_rope.qkv.project(x, weight.split([128, 64, 64]), _WIDE, count(3), kv_heads=1, **options)
    yield torch_rope.mla.project_q(x, weight, _WIDE, count(3), **options)


_WIDE = RopeSpec(64, placement="trailing")


@covering(backend=["auto", "triton"], dtype=[torch.float32, torch.bfloat16], compiled=[False, True])
def test_products_follow_autocast_as_linear_does(backend, dtype, compiled):
    """The weight is a float32 master copy, which gets a float32 gradient."""
    x, weight = tensor(1, 3, 64, dtype=dtype), (tensor(256, 64, seed=1) / 16).requires_grad_()

    def products(x, weight):
        return list(_products(x, weight, backend))

    def both_ways(outs):
        return outs, torch.autograd.grad(outs, weight, [out.detach() for out in outs])

    with torch.autocast(DEVICE, torch.bfloat16):
        found = (torch.compile(products, fullgraph=True, backend="aot_eager") if compiled else products)(x, weight)
    wanted = products(x.bfloat16(), weight.bfloat16())
    assert {out.dtype for out in found} == {torch.bfloat16}
    (found, (grad,)), (wanted, (wanted_grad,)) = both_ways(found), both_ways(wanted)
    torch.testing.assert_close(found, wanted)
    assert (grad - wanted_grad).norm() < 1e-2 * wanted_grad.norm()


@torch.no_grad()
def test_a_repeated_product_notices_autocast_and_keeps_float64():
    x, weight = tensor(1, 3, 64, dtype=torch.float16), tensor(256, 64, dtype=torch.float16)
    for backend, enabled in itertools.product(["auto", "triton"], [False, True, True, False]):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            assert {out.dtype for out in _products(x, weight, backend)} == {torch.bfloat16 if enabled else x.dtype}
    module = torch_rope.nn.QkvProjection(64, _WIDE, heads=2, kv_heads=1, backend="torch", device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        with pytest.raises(TypeError, match="x has dtype int64"):
            module(x.long(), count(3))
        assert module.double()(x.double(), count(3))[0].dtype == torch.float64


@pytest.mark.parametrize("option", ["zero_centered", "across_heads"])
def test_a_module_refuses_the_options_of_a_norm_that_it_lacks(option):
    with pytest.raises(ValueError, match=f"{option}=True describes a norm, but qk_norm is False"):
        torch_rope.nn.QkvProjection(64, _WIDE, heads=2, kv_heads=1, **{option: True})


@pytest.mark.gpu
@pytest.mark.parametrize("is_hopper", [True, False])
def test_auto_leaves_the_query_product_to_the_vendor_on_other_gpus(is_hopper):
    x, weight = tensor(1, 8192 + is_hopper, 64, dtype=torch.bfloat16), tensor(8192, 64, dtype=torch.bfloat16)
    with mock.patch.object(backends, "is_hopper", return_value=is_hopper), spy.launches() as found:
        torch_rope.mla.project_q(x, weight.requires_grad_(), _WIDE, count(x.shape[1]), heads=64)
    assert [each.name for each in found] == ["rope_project" if is_hopper else "rope_rotate"]
