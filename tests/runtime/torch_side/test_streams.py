"""CUDA graphs, side streams and host syncs."""

import pytest
import torch

import torch_rope
from shared_specs import INVALID_POSITION, ContextParallel, RopeSpec, reference
from tests.backends import transposed
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, tensor
from torch_rope._runtime import frequencies

pytestmark = pytest.mark.gpu


def evict_tables_and_reuse_their_memory():
    frequencies._entries.clear()
    for index in range(64):
        frequencies.lookup(RopeSpec(64, 3.0 + index)._keys[0], torch.device("cuda", 0))


@both_backends
@pytest.mark.parametrize("warm", [True, False], ids=["warm spec", "cold spec"])
def test_a_graph_replays_new_values_after_the_cache_has_turned_over(backend, warm):
    spec = RopeSpec(64, 4321.0 + len(backend) + warm / 2)
    x, cu, offset = tensor(12, 4, 64), torch.tensor([0, 4, 12], device="cuda"), count(2)

    def step(spec):
        positions = torch_rope.make_positions(12, offset=offset, cu_seqlens=cu)
        return torch_rope.apply(x, spec, positions, layout="thd", backend=backend)

    step(spec if warm else RopeSpec(64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(spec)
    evict_tables_and_reuse_their_memory()
    x.neg_(), cu[1].fill_(7), offset.add_(1000)
    graph.replay()
    positions = torch.tensor(reference.make_positions(12, offset=[1003, 1004], cu_seqlens=[0, 7, 12]))
    assert_rotated([out, step(spec)], [x, x], spec, positions, layout="thd")


def test_graphed_training_step():
    spec, x, positions = RopeSpec(64, 555.0), tensor(1, 12, 4, 64).requires_grad_(), count(12)
    graphed = torch.cuda.make_graphed_callables(lambda x: torch_rope.apply(x, spec, positions, backend="triton"), (x,))
    out = graphed(x)
    assert_rotated([out], [x], spec, positions)
    assert_rotated(torch.autograd.grad(out, x, x.detach()), [x], transposed(spec), positions)


def test_compiled_with_cuda_graphs():
    spec, positions = RopeSpec(64, 666.0), count(12)
    compiled = torch.compile(
        lambda x: torch_rope.apply(x + 0, spec, positions, backend="triton"), mode="reduce-overhead", fullgraph=True
    )
    for seed in range(4):
        x = tensor(1, 12, 4, 64, seed=seed)
        assert_rotated([compiled(x)], [x], spec, positions)
        evict_tables_and_reuse_their_memory()


@both_backends
def test_a_busy_side_stream_keeps_its_order_and_its_table(backend):
    spec, source, positions = RopeSpec(64, 777.0 + len(backend)), tensor(1, 12, 4, 64), count(12)
    x, side = torch.zeros_like(source), torch.cuda.Stream()
    torch_rope.apply(x, spec, positions, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        out = torch_rope.apply(x.copy_(source), spec, positions, backend=backend)
    evict_tables_and_reuse_their_memory()
    side.synchronize()
    assert_rotated([out], [source], spec, positions)


@both_backends
def test_nothing_waits_for_the_device(backend):
    x, cu, cp = tensor(12, 4, 64).requires_grad_(), torch.tensor([0, 4, 12], device="cuda"), ContextParallel(2, 1)

    def step(spec):
        for cu_seqlens in (cu, [0, 4, 12]):
            positions = torch_rope.make_positions(6, offset=[5, 9], cu_seqlens=cu_seqlens, cp=cp, device="cuda")
            local = torch_rope.shard(x, cp, axis=0, cu_seqlens=cu_seqlens)
            out = torch_rope.apply(local, spec, positions, layout="thd", backend=backend)
            torch_rope.unshard(torch.cat([out, out]), cp, axis=0, cu_seqlens=cu_seqlens).sum().backward()

    step(RopeSpec(64))
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    step(RopeSpec(64, 888.0 + len(backend)))
    assert not busy.query()


def test_make_positions_is_one_launch():
    cu = torch.tensor([0, 4, 12], device="cuda")
    torch_rope.make_positions(12, cu_seqlens=cu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch_rope.make_positions(12, cu_seqlens=cu)
        torch.cuda.synchronize()
    assert [event.name for event in profiler.events() if event.device_type.name == "CUDA"] == ["rope_positions"]


def test_a_cpu_tensor_bound_for_the_gpu_is_a_host_value():
    cu, cp = torch.tensor([0, 3, 8]), ContextParallel(2, 0)
    with pytest.raises(ValueError, match="sequence 0 a length of 3"):
        torch_rope.make_positions(4, cu_seqlens=cu, cp=cp, device="cuda")
    assert torch_rope.make_positions(4, cu_seqlens=cu.cuda(), cp=cp).tolist() == [INVALID_POSITION] * 4
