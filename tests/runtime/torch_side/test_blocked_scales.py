"""Blocked MXFP8 scales under torch's compiler, export and `vmap`, in files, and as DTensors."""

import io
import sys

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import torch_rope
from tests.covering import exhaustive
from tests.machine import DEVICE, run
from tests.runtime.torch_side.fused import SPEC
from tests.runtime.torch_side.helpers import count, tensor


class Model(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.options = {"scale_layout": "blocked", "backend": backend}

    def forward(self, x, weight, positions):
        query = torch_rope.mla.project_q(
            x, weight, SPEC, positions, heads=2, quantize="both", layout="thd", **self.options
        )
        both = torch_rope.mxfp8.quantize(x, "both", **self.options)
        return [part for it in (query, both) for part in (it.rowwise_scales, it.columnwise_scales, it.dequantize())]


def arguments(tokens):
    return tensor(tokens, 32).half(), tensor(128, 32, seed=1).half(), count(tokens)


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["triton", exhaustive("torch")])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_fullgraph_with_changing_lengths(backend):
    torch.compiler.reset()
    compiled = torch.compile(model := Model(backend), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (35, 133):
        assert_equal(compiled(*arguments(tokens)), model(*arguments(tokens)))


def test_export_survives_saving():
    model, given = Model("triton"), arguments(5)
    torch.export.save(torch.export.export(model, given), file := io.BytesIO())
    assert_equal(torch.export.load(io.BytesIO(file.getvalue())).module()(*given), model(*given))


@pytest.mark.slow
def test_saved_scales_open_in_a_process_that_has_exported_nothing(tmp_path):
    torch.export.save(torch.export.export(Model("triton"), arguments(5)), path := tmp_path / "scales.pt2")
    code = "import sys, torch, torch_rope; print(torch.export.load(sys.argv[1]).graph.output_node().args[0][0].meta)"
    assert "float8_e8m0fnu" in run(sys.executable, "-c", code, str(path))


@pytest.mark.parametrize(("tokens", "fills"), [(128, 0), (127, 1), (96, 2)])
def test_only_padding_takes_a_further_step(tokens, fills):
    """127 tokens still make a whole tile of four columnwise blocks."""
    x = tensor(tokens, 128)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch_rope.mxfp8.quantize(x, "both", scale_layout="blocked", backend="triton")
    assert [event.name for event in profile.events()].count("aten::zero_") == fills


def test_vmap():
    def scales(x):
        return torch_rope.mxfp8.quantize(x, scale_layout="blocked", backend="torch").rowwise_scales

    x = tensor(2, 5, 64)
    assert_equal(torch.vmap(scales)(x), torch.stack([scales(each) for each in x]))


def test_a_saved_result_keeps_its_layout():
    x = tensor(40, 64)
    torch.save(torch_rope.mxfp8.quantize(x, scale_layout="blocked"), file := io.BytesIO())
    found = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_equal(found.dequantize(), torch_rope.mxfp8.quantize(x).dequantize())


@pytest.fixture
def mesh():
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(torch.device(DEVICE).type, (1,))
    torch.distributed.destroy_process_group()


def test_dtensors_may_be_replicated_but_not_split(mesh):
    model, (x, weight, positions) = Model("triton"), arguments(5)

    def call(*placements):
        return model(
            *(distribute_tensor(it, mesh, [at]) for it, at in zip((x, weight), placements, strict=True)), positions
        )

    assert_equal([each.full_tensor() for each in call(Replicate(), Replicate())], model(x, weight, positions))
    with pytest.raises(ValueError, match=r"weight is split .* to_local"):
        call(Replicate(), Shard(0))
    with pytest.raises(ValueError, match=r"x is split .* to_local"):
        torch_rope.mxfp8.quantize(distribute_tensor(x, mesh, [Shard(0)]), scale_layout="blocked")
