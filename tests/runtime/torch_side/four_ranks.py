"""Run by torchrun on four CPU processes, as a context x tensor mesh. Rank 0 prints each check that passes."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_rope
from shared_specs import ContextParallel, RopeSpec
from tests import interpreter
from tests.backends import noise
from tests.runtime.torch_side import fused

SPEC = RopeSpec(8, pairing="adjacent_to_half", placement="trailing")
R = Replicate()


def tensor(*shape, seed=0):
    return torch.tensor(noise(*shape, seed=seed))


def shards_need_no_communication(mesh, backend):
    per_batch = torch.arange(15).view(3, 5) * 1000
    axes = RopeSpec(8, axes=(0, 1, 1, 0))
    for layout, shape, placements, spec, positions in [
        ("bshd", (3, 5, 3, 12), [Shard(1), Shard(2)], SPEC, per_batch),
        ("bshd", (3, 5, 3, 12), [Shard(0), Shard(1)], SPEC, per_batch[:1]),
        ("sbhd", (5, 3, 3, 12), [Shard(1), R], SPEC, per_batch),
        ("bhsd", (3, 3, 5, 12), [Shard(2), Shard(2)], axes, torch.stack([per_batch, -per_batch])),
        ("bhsd", (3, 1, 5, 12), [Shard(0), Shard(1)], axes, per_batch[0]),
        ("thd", (5, 3, 12), [Shard(0), Shard(1)], axes, per_batch[:2]),
    ]:
        whole, upstream = tensor(*shape).requires_grad_(), tensor(*shape, seed=1)
        wanted = torch_rope.apply(whole, spec, positions, layout=layout, backend=backend)
        x, grad = (distribute_tensor(each.detach(), mesh, placements) for each in (whole, upstream))
        with CommDebugMode() as communication:
            out = torch_rope.apply(x.requires_grad_(), spec, positions, layout=layout, backend=backend)
            (x_grad,) = torch.autograd.grad(out, x, grad)
            overwritten = x.detach().clone()
            torch_rope.apply(overwritten, spec, positions, layout=layout, backend=backend, inplace=True)
        assert not communication.get_comm_counts(), (layout, placements, communication.get_comm_counts())
        assert out.placements == x.placements
        torch.testing.assert_close([out.full_tensor(), overwritten.full_tensor()], [wanted, wanted])
        torch.testing.assert_close(x_grad.full_tensor(), torch.autograd.grad(wanted, whole, upstream)[0])


def tables_are_global_too(mesh, backend):
    whole, rows = tensor(3, 5, 3, 12), torch.arange(15).view(3, 5) % 7
    x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    for angles, options in [
        (tensor(3, 5, 4), {}),
        (tensor(5, 8), {}),
        (tensor(2, 5, 4), {"axes": (0, 1, 1, 0)}),
        (tensor(2, 3, 5, 8), {"axes": (0, 1, 1, 0)}),
        (tensor(7, 4), {"rows": rows}),
    ]:
        options |= {"rotary_dim": 8, "backend": backend}
        with CommDebugMode() as communication:
            out = torch_rope.apply_angles(x, angles, **options)
        assert communication.get_total_counts() == 0
        torch.testing.assert_close(out.full_tensor(), torch_rope.apply_angles(whole, angles, **options))
    with pytest.raises(ValueError, match="only its share"):
        torch_rope.apply_angles(x, tensor(5, 4).requires_grad_(), rotary_dim=8)


def _attend(q, k, v, q_positions, k_positions):
    mask = k_positions <= q_positions[:, None]
    return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in (q, k, v)), mask, enable_gqa=True)


def attention_matches_one_process(mesh, backend):
    x, positions = tensor(12, 10), torch.arange(12)
    weights = [(tensor(10, heads * 12, seed=seed) / 16).requires_grad_() for seed, heads in enumerate((4, 2, 2))]
    q, k, v = ((x.requires_grad_() @ weight).unflatten(1, (-1, 12)) for weight in weights)
    wanted = _attend(*torch_rope.apply((q, k), SPEC, positions, layout="thd", backend=backend), v, positions, positions)
    wanted_grads = torch.autograd.grad(wanted.square().sum(), [x, *weights])

    cp = ContextParallel.from_group(mesh.get_group("context"))
    assert cp == ContextParallel.from_group(mesh["context"])
    local_positions = torch_rope.make_positions(6, cp=cp)
    positions = DTensor.from_local(local_positions, mesh, [Shard(0), R])
    x = DTensor.from_local(torch_rope.shard(x.detach(), cp, axis=0), mesh, [Shard(0), R]).requires_grad_()
    weights = [distribute_tensor(weight.detach(), mesh, [R, Shard(1)]).requires_grad_() for weight in weights]
    q, k, v = (
        (x @ weight).redistribute(mesh, [Shard(0), Shard(1)]).unflatten(1, (weight.shape[1] // 12, 12))
        for weight in weights
    )
    with CommDebugMode() as communication:
        q, k = torch_rope.apply((q, k), SPEC, positions, layout="thd", backend=backend)
    assert communication.get_total_counts() == 0
    k, v = (each.redistribute(mesh, [R, Shard(1)]).to_local(grad_placements=[Partial(), Shard(1)]) for each in (k, v))
    out = _attend(q.to_local(), k, v, local_positions, positions.full_tensor())
    out = DTensor.from_local(out, mesh, [Shard(1), Shard(0)]).full_tensor()
    out.square().sum().backward()
    grads = [torch_rope.unshard(x.grad.full_tensor(), cp, axis=0), *(weight.grad.full_tensor() for weight in weights)]
    torch.testing.assert_close(torch_rope.unshard(out, cp, axis=1), wanted)
    torch.testing.assert_close(grads, list(wanted_grads), atol=1e-4, rtol=1e-4)


def fused_operations_match_one_process(mesh, backend):
    positions = torch.arange(64) * 1000
    for name, operation in fused.OPERATIONS.items():
        wholes = operation.tensors(64, "cpu")
        pairs = zip(wholes, operation.placements, strict=True)
        tensors = [distribute_tensor(whole.detach(), mesh, placements).requires_grad_() for whole, placements in pairs]
        with CommDebugMode() as communication:
            outs = operation.call(*tensors, positions, backend)
        assert communication.get_total_counts() == 0, name
        wanted = fused.with_gradients(operation.call(*wholes, positions, backend), wholes)
        fused.assert_close([each.full_tensor() for each in fused.with_gradients(outs, tensors)], wanted)
    whole, options = tensor(2, 64, 256), {"heads": 4, "kv_heads": 2, "backend": backend}
    blocked = torch_rope.qkv.split(distribute_tensor(whole, mesh, [Shard(1), Shard(2)]), SPEC, positions, **options)
    fused.assert_close(
        [each.full_tensor() for each in blocked], torch_rope.qkv.split(whole, SPEC, positions, **options)
    )
    with pytest.raises(ValueError, match="4 ranks cannot hold in whole blocks of 128"):
        torch_rope.qkv.split(
            distribute_tensor(whole, mesh, [Shard(2)] * 2), SPEC, positions, order="grouped", **options
        )
    with pytest.raises(ValueError, match="whole blocks of 32"):
        torch_rope.mxfp8.quantize(distribute_tensor(tensor(40, 32), mesh, [Shard(0), R]), "both")


def each_rank_writes_its_own_heads(mesh, backend):
    for kv_heads, placement in ((2, Shard), (1, lambda _: R)):
        xs = [tensor(3, heads, 12, seed=seed) for seed, heads in enumerate((4, kv_heads, kv_heads))]
        cache, rest = tensor(2, 4, kv_heads, 24), (None, torch.tensor([6, -1, 1]), SPEC, torch.arange(3))
        placements = Shard(1), placement(1), placement(1), placement(2)
        given = [distribute_tensor(x.clone(), mesh, [R, at]) for x, at in zip((*xs, cache), placements, strict=True)]
        with CommDebugMode() as communication:
            q = torch_rope.cache.write(*given, *rest, backend=backend).q
            torch_rope.cache.shift(given[3], rest[1], SPEC, 5, width=12, backend=backend)
        assert communication.get_total_counts() == 0
        wanted = torch_rope.cache.write(*xs, cache, *rest, backend=backend).q
        torch_rope.cache.shift(cache, rest[1], SPEC, 5, width=12, backend=backend)
        torch.testing.assert_close([q.full_tensor(), given[3].full_tensor()], [wanted, cache])


def few_key_heads_stay_whole_beside_sharded_queries(mesh, backend):
    x, positions = tensor(1, 3, 8).bfloat16(), torch.arange(3)
    for kv_heads, gate in [(3, None), (1, "per_head")]:
        rows = [6 * 32 * (2 if gate else 1), 32 * kv_heads, 32 * kv_heads]
        weights = [tensor(count, 8, seed=1 + at).bfloat16() / 16 for at, count in enumerate(rows)]
        options = {"heads": 6, "kv_heads": kv_heads, "gate": gate, "backend": backend}
        wanted = torch_rope.qkv.project(x, weights, SPEC, positions, **options)
        placements = [[R, Shard(0)], [R, R], [R, R]]
        spread = [distribute_tensor(each, mesh, where) for each, where in zip(weights, placements, strict=True)]
        everywhere = distribute_tensor(x, mesh, [R, R])
        found = torch_rope.qkv.project(everywhere, spread, SPEC, positions, **options)
        assert [out.placements for out in found[:3]] == [(R, Shard(2)), (R, R), (R, R)]
        torch.testing.assert_close([out.full_tensor() for out in found], list(wanted))
    biases = [None, distribute_tensor(weights[1][:, 0], mesh, [R, Shard(0)]), None]
    with pytest.raises(ValueError, match=r"weight\[1\] has 32 entries"):
        torch_rope.qkv.project(everywhere, spread, SPEC, positions, bias=biases, **options)


def compiles(mesh, backend):
    def rotate(x, positions, inplace=False):
        return torch_rope.apply(x, SPEC, positions, backend=backend, inplace=inplace)

    whole, positions = tensor(2, 6, 4, 12), torch.arange(6)
    x = distribute_tensor(whole, mesh, [Shard(1), Shard(2)])
    compiled, wanted = torch.compile(rotate, fullgraph=True, backend="aot_eager"), rotate(whole, positions)
    torch.testing.assert_close(compiled(x, positions).full_tensor(), wanted)
    compiled(x, positions, inplace=True)
    torch.testing.assert_close(x.full_tensor(), wanted)


def refusals(mesh, backend):
    whole = tensor(2, 6, 4, 12)
    by_sequence = distribute_tensor(whole, mesh, [Shard(1), R])
    for x, length, error, message in [
        (distribute_tensor(whole, mesh, [Shard(3), R]), 6, ValueError, "redistribute it"),
        (DTensor.from_local(whole, mesh, [Partial(), R]), 6, ValueError, "redistribute it"),
        (by_sequence, 3, ValueError, r"positions has shape \(3,\)"),
        ((by_sequence, whole), 6, TypeError, "mix DTensors with plain tensors"),
        ((by_sequence, distribute_tensor(whole, mesh, [R, R])), 6, ValueError, "separate calls"),
    ]:
        with pytest.raises(error, match=message):
            torch_rope.apply(x, SPEC, torch.arange(length), backend=backend)


if __name__ == "__main__":
    interpreter.hasten()
    dist.init_process_group("gloo")
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "tensor"))
    for check in (
        shards_need_no_communication,
        tables_are_global_too,
        attention_matches_one_process,
        fused_operations_match_one_process,
        each_rank_writes_its_own_heads,
        few_key_heads_stay_whole_beside_sharded_queries,
        compiles,
        refusals,
    ):
        check(grid, sys.argv[1])
        if dist.get_rank() == 0:
            print("passed", check.__name__)
    dist.destroy_process_group()
