"""A call that is like an earlier one skips its checks, and must still give its own result."""

import collections
import dataclasses
import functools
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_rope
from shared_specs import MhcSpec, QkNorm, RopeSpec, Tables, UnsupportedError
from tests.machine import DEVICE
from tests.runtime.torch_side import fused, spy
from tests.runtime.torch_side.helpers import count, tensor

SPEC = RopeSpec(32, placement="trailing")
Pair = collections.namedtuple("Pair", "q k")


def _mhc(new):
    return new(8, 16), new(3), new(8), MhcSpec(iterations=2)


def _carry(new):
    return torch_rope.mhc.Carry(new(3, 2, 8), new(3, 2), new(3, 2), new(3, 2, 2))


# Each takes a function that makes a new tensor of a shape, and the backend.
CALLS = {
    "apply": lambda new, **on: torch_rope.apply(Pair(new(1, 3, 2, 32), new(1, 3, 1, 48)), SPEC, new(3), **on),
    "cos and sin": lambda new, **on: torch_rope.apply_cos_sin(
        [new(1, 3, 2, 32)], sin=new(3, 16), cos=new(3, 16), rotary_dim=32, **on
    ),
    "angles": lambda new, **on: torch_rope.apply_angles(new(1, 3, 2, 4), new(2, 3, 2), rotary_dim=4, axes=(1, 0), **on),
    "norm": lambda new, **on: torch_rope.rms_norm_apply(
        (new(1, 3, 2, 32), new(1, 3, 1, 32)), (new(32), new(64)[::2]), SPEC, new(3), **on
    ),
    "split": lambda new, **on: torch_rope.mla.split_kv(new(1, 3, 2, 16), new(1, 3, 1, 32), SPEC, new(3), v_dim=8, **on),
    "project": lambda new, **on: torch_rope.mla.project_q(
        new(1, 3, 16).half(), new(16, 64).half().T, SPEC, new(3), heads=2, **on
    ),
    "qkv": lambda new, **on: torch_rope.qkv.split(
        new(2, 3, 192)[1:],
        Tables(new(3, 16), new(3, 16), rotary_dim=32),
        heads=2,
        kv_heads=2,
        norm=QkNorm(None, new(32)),
        order="grouped",
        **on,
    ),
    "sinkhorn": lambda new, **on: torch_rope.mhc.sinkhorn(new(3, 2, 2).mT, MhcSpec(iterations=2), **on),
    "enter": lambda new, **on: torch_rope.mhc.enter(new(3, 2, 8), *_mhc(new), **on)[1],
    "advance": lambda new, **on: torch_rope.mhc.advance(_carry(new), new(3, 8), *_mhc(new), gain=new(8), **on)[0],
    "leave": lambda new, **on: torch_rope.mhc.leave(_carry(new), new(3, 8), **on),
    "aggregate": lambda new, **on: torch_rope.mhc.aggregate(new(3, 2, 8), new(3, 2), **on),
    "combine": lambda new, **on: torch_rope.mhc.combine(new(3, 2, 8), new(3, 8), new(3, 2), new(3, 2, 2), **on),
}


def noise_from(seed):
    seeds = iter(range(seed, seed + 10))
    return lambda *shape: tensor(*shape, seed=next(seeds)) / 4


@pytest.mark.parametrize("name", CALLS)
def test_new_values_go_straight_to_the_launch(name):
    first = CALLS[name](noise_from(0), backend="triton")
    with spy.checks_forbidden():
        second = CALLS[name](noise_from(10), backend="triton")
    assert type(second) is type(first)
    wanted = [CALLS[name](noise_from(seed), backend="torch") for seed in (0, 10)]
    torch.testing.assert_close([first, second], wanted, atol=4e-3 if name == "project" else 1e-5, rtol=1e-3)


@pytest.mark.at_most(5)
@pytest.mark.parametrize("name", fused.OPERATIONS)
def test_a_training_step_goes_straight_to_its_launches_and_keeps_no_tensor(name):
    operation, positions = fused.OPERATIONS[name], count(3)

    def step(tensors, backend):
        return fused.with_gradients(operation.call(*tensors, positions, backend), tensors)

    first = operation.tensors(3, DEVICE)
    for _ in range(3):  # A call that takes several routes learns that first, and then each of them.
        step(first, "triton")
    second = [(0.5 - each.detach().flip(-1)).requires_grad_() for each in first]
    watched = [weakref.ref(each) for each in first]
    del first
    with spy.planning_forbidden():
        found = step(second, "triton")
    fused.assert_close(found, step(second, "torch"))
    assert [each() for each in watched] == [None] * len(watched)


def _normalised(x, weight, table, backend="triton"):
    tables = Tables(table[:, None], -table[:, None], rotary_dim=32)  # The kernel takes views of these.
    return torch_rope.rms_norm_apply(x, weight, tables, layout="thd", backend=backend)


def _leaves(*wanted):
    shapes = (3, 2, 32), (32,), (3, 16)
    return [
        tensor(*shape, seed=at).requires_grad_(each)
        for at, (shape, each) in enumerate(zip(shapes, wanted, strict=True))
    ]


def test_each_call_gets_the_gradients_that_it_wants():
    for wanted in 2 * [(True, True, False), (False, False, False), (True, False, False), (False, True, False)]:
        found = []
        for backend in ("triton", "torch"):
            leaves = _leaves(*wanted)
            out = _normalised(*leaves, backend)
            assert out.requires_grad == any(wanted)
            if out.requires_grad:
                out.backward(out.detach())
            found.append([out, *[leaf.grad for leaf in leaves]])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    with pytest.raises(UnsupportedError, match="cannot differentiate a table"):
        _normalised(*_leaves(True, True, True))
    with torch.no_grad():
        assert not _normalised(*_leaves(True, True, False)).requires_grad


def test_a_repeated_training_step_still_follows_autograd():
    x, weight, table = _leaves(True, True, False)

    def gradient(call, **options):
        return torch.autograd.grad(call(x, weight, table).square().sum(), x, **options)[0]

    def second(call):
        return torch.autograd.grad(gradient(call, create_graph=True).square().sum(), weight)

    first = gradient(_normalised)
    assert torch.equal(gradient(_normalised), first)
    assert torch.equal(gradient(functools.partial(checkpoint, _normalised, use_reentrant=False)), first)
    wanted = second(functools.partial(_normalised, backend="torch"))
    torch.testing.assert_close(second(_normalised), wanted, atol=1e-2, rtol=1e-3)
    out = _normalised(x, weight, table)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_every_field_of_a_norm_counts():
    packed, norm = tensor(1, 3, 96), QkNorm(tensor(32, seed=1), tensor(32, seed=2))
    changes = {
        "q_weight": None,
        "k_weight": None,
        "eps": 0.5,
        "zero_centered": True,
        "across_heads": True,
        "values": True,
    }
    assert list(changes) == [field.name for field in dataclasses.fields(norm)]
    for each in [norm, *[dataclasses.replace(norm, **{name: value}) for name, value in changes.items()]]:
        call = functools.partial(torch_rope.qkv.split, packed, SPEC, count(3), heads=1, kv_heads=1, norm=each)
        torch.testing.assert_close(call(backend="triton"), call(backend="torch"))


@pytest.mark.parametrize("weights", [1, 3])
def test_a_product_and_then_a_split_skip_their_checks_too(weights):
    def project(new):
        weight = new(96, 8) if weights == 1 else [new(32, 8) for _ in "qkv"]
        tables = Tables(new(3, 16), new(3, 16), rotary_dim=32)
        return torch_rope.qkv.project(new(1, 3, 8), weight, tables, heads=1, kv_heads=1, norm=QkNorm(new(32), None))

    wanted = project(noise_from(10))
    project(noise_from(0))
    with spy.checks_forbidden():
        torch.testing.assert_close(project(noise_from(10)), wanted, rtol=0, atol=0)


def test_positions_on_the_cpu_are_looked_at_in_every_call():
    x, positions = torch.ones(1, 3, 2, 32), torch.arange(3)
    torch_rope.apply(x, SPEC, positions)
    with pytest.warns(RuntimeWarning, match="gives NaN"):
        torch_rope.apply(x, SPEC, positions + 2**31)


def test_one_tensor_in_two_roles_teaches_nothing_about_two_tensors():
    x, cos, sin = tensor(1, 5, 2, 6), tensor(5, 3, seed=1), tensor(5, 3, seed=2)
    for tables in [(cos, cos), (cos, sin), (sin, sin), (sin, cos)]:
        outs = [torch_rope.apply_cos_sin(x, *tables, rotary_dim=6, backend=name) for name in ("triton", "torch")]
        torch.testing.assert_close(*outs)


def test_a_tensor_that_the_host_reads_is_read_each_time():
    call = tensor(1, 3, 2, 4), tensor(2, 3, 2, seed=1)
    for axes in [(0, 1), (1, 0)]:
        got = torch_rope.apply_angles(*call, rotary_dim=4, axes=torch.tensor(axes), backend="triton")
        torch.testing.assert_close(got, torch_rope.apply_angles(*call, rotary_dim=4, axes=axes, backend="torch"))


def test_settings_that_compare_equal_are_still_checked():
    call = tensor(1, 3, 2, 32), tensor(32), SPEC, count(3)
    torch_rope.rms_norm_apply(*call, eps=1, zero_centered=True, backend="triton")
    with pytest.raises(TypeError, match="zero_centered must be"):
        torch_rope.rms_norm_apply(*call, eps=1, zero_centered=1, backend="triton")
    with pytest.raises(TypeError, match="eps must be"):
        torch_rope.rms_norm_apply(*call, eps=True, zero_centered=True, backend="triton")


def test_a_result_follows_inference_mode():
    call = tensor(1, 3, 2, 32), SPEC, count(3)
    for inference in (False, True, True, False):
        with torch.inference_mode(inference):
            assert torch_rope.apply(*call, backend="triton").is_inference() == inference


@pytest.mark.gpu
def test_tritons_launch_hooks_see_a_repeated_call():
    import triton

    call, seen = (tensor(1, 3, 2, 32), SPEC, count(3)), []
    torch_rope.apply(*call, backend="triton")
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        torch_rope.apply(*call, backend="triton")
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [each.get()["name"] for each in seen] == ["rope_rotate"]
