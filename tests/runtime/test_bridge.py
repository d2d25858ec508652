import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_rope
from shared_specs import RopeSpec
from tests.backends import transposed
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side.helpers import assert_rotated, count, numpy, tensor
from torch_rope import bridge
from torch_rope._runtime import lifetime

SPEC = RopeSpec(8, pairing="adjacent_to_half", placement="trailing")
jax_backends = pytest.mark.parametrize("backend", ["xla", "pallas" if GPU else "interpret"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32])
def test_dense_tensors_share_their_memory(dtype):
    for x in (tensor(4, 6, 16, dtype=dtype), tensor(4, 6, 16, dtype=dtype).transpose(0, 1)):
        array = bridge.to_jax(x)
        back = bridge.to_torch(array)
        assert array.unsafe_buffer_pointer() == back.data_ptr() == x.data_ptr()
        np.testing.assert_array_equal(np.asarray(array * 1, np.float64), numpy(x))
        assert torch.equal(back, x)


def test_other_tensors_are_copied():
    x = tensor(4, 6, 16).requires_grad_()
    for view in (x[:, 2:4], x[..., ::2], x[:, :1].expand(4, 6, 16), x.flatten()[1:], x[:0], x[0, 0, 3]):
        np.testing.assert_array_equal(bridge.to_jax(view) * 1, numpy(view))


def test_64_bit_values_are_never_narrowed():
    wide = count(2, 2**40)
    with pytest.raises(TypeError, match="JAX would narrow"):
        bridge.to_jax(wide)
    with jax.enable_x64():
        assert bridge.to_jax(wide).tolist() == wide.tolist()


def test_what_cannot_cross_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(bridge.to_torch)(jnp.ones(2))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "x")
    with pytest.raises(ValueError, match="on 2 devices"):
        bridge.to_torch(jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P())))
    with pytest.raises(ValueError, match="on meta"):
        bridge.to_jax(torch.ones(2, device="meta"))


@jax_backends
@pytest.mark.parametrize("fraction", [0, 0.25], ids=["int64", "float64"])
def test_apply_on_a_packed_projection_with_gradients(backend, fraction):
    qkv, positions = tensor(2, 3, 4, 12, dtype=torch.bfloat16).requires_grad_(), count(3, 2**31 - 2)
    positions = positions.double() + fraction if fraction else positions
    members = (qkv[:, :, :2], qkv[:, :, 2:3])
    outs = bridge.apply(members, SPEC, positions, backend=backend)
    assert_rotated(outs, members, SPEC, positions)
    assert outs[0][:, 2, :, 4:].isnan().all()
    grads = torch.autograd.grad(outs, members, members)
    assert_rotated(grads, members, transposed(SPEC), positions)


@jax_backends
def test_dense_slices_at_any_offset_and_positions_changed_before_backward(backend):
    x, positions = tensor(5, 1, 12)[1:].requires_grad_(), count(8).int()[4:]
    out = bridge.apply(x, SPEC, positions, layout="thd", backend=backend)
    assert_rotated([out], [x], SPEC, positions, layout="thd")
    positions.zero_()
    assert_rotated(torch.autograd.grad(out, x, x), [x], transposed(SPEC), count(8)[4:], layout="thd")


def test_memory_is_held_until_the_other_side_has_finished_and_no_longer():
    memory, user, finished, freed = torch.ones(1), torch.ones(1), threading.Event(), threading.Event()
    weakref.finalize(memory, freed.set)
    lifetime.hold(memory, after=user, start_wait=lambda: finished.wait)
    del memory, user
    assert not freed.wait(0.1)
    finished.set()
    assert freed.wait(60)


def test_gradcheck_in_float64():
    def rotate(x):
        return bridge.apply(x, SPEC, [7, 9], layout="thd", backend="xla")

    x = tensor(2, 1, 10, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(rotate, x)
    assert torch.autograd.gradgradcheck(rotate, x)


def test_the_input_may_be_overwritten_at_once():
    source, positions = tensor(1, 4096, 8, 64), count(4096).int()
    wanted = bridge.apply(source, SPEC, positions, backend="pallas" if GPU else "xla")
    for _ in range(20):
        x, where = source.clone(), positions.clone()
        out = bridge.apply(x, SPEC, where, backend="pallas" if GPU else "xla")
        x.zero_(), where.zero_()
        assert torch.equal(out, wanted)


@jax.jit
def _slowly(x):
    """x, after keeping JAX's stream busy for a while."""
    ballast = jax.lax.fori_loop(0, 30, lambda _, a: jnp.tanh(a @ a), jnp.full((4096, 4096), x.ravel()[0]), unroll=True)
    return jnp.where(ballast[0, 0] > 2, 0, x)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("slow", ["torch", "jax"])
def test_apply_keeps_its_place_when_either_side_is_behind(side, slow):
    source, positions = tensor(1, 4096, 8, 64), count(4096).int()
    wanted, ballast = bridge.apply(source, SPEC, positions, backend="pallas"), _slowly(jnp.ones(4))
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.current_stream()):
        if slow == "torch":
            torch.cuda._sleep(500_000_000)
        else:
            ballast = _slowly(_slowly(ballast))
        out = bridge.apply(x.copy_(source), SPEC, positions, backend="pallas")
        x.zero_()
        assert torch.equal(out, wanted)


@pytest.mark.gpu
def test_jax_does_not_reuse_memory_that_torch_has_yet_to_read():
    fill = jax.jit(lambda value: jnp.full(2**22, value))
    torch.ones(2**22, device="cuda").clone(), fill(0.0)
    with torch.cuda.stream(torch.cuda.Stream()):
        shared = bridge.to_torch(fill(1.0))
        torch.cuda._sleep(1_000_000_000)
        copied = shared.clone()
        del shared
        jax.block_until_ready([fill(2.0) for _ in range(8)])
        assert (copied == 1).all()


@pytest.mark.gpu
def test_torch_does_not_reuse_memory_that_jax_has_yet_to_read():
    _slowly(bridge.to_jax(torch.ones(2**22, device="cuda"))).block_until_ready()
    out = _slowly(bridge.to_jax(torch.ones(2**22, device="cuda")))
    others = [torch.full((2**22,), 0.5, device="cuda") for _ in range(8)]
    assert (out == 1).all()
    del others


def test_the_bridge_takes_tables_and_specs_that_follow_the_length():
    x, angles = torch.randn(1, 3, 2, 8, device=DEVICE, requires_grad=True), torch.randn(5, 4, device=DEVICE)
    rows, dynamic = (
        torch.tensor([4, 0, 2], device=DEVICE),
        torch_rope.RopeSpec(8, scaling=torch_rope.DynamicNTK(2.0, 4)),
    )
    for by in (torch_rope.Tables(angles.cos(), angles.sin(), rotary_dim=8), dynamic.at_length(9)):
        outs = [on.apply(x, by, rows) for on in (bridge, torch_rope)]
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out, x, x)) for out in outs])
    with pytest.raises(ValueError, match="a table requires grad"):
        bridge.apply(x, torch_rope.Tables.from_angles(angles.requires_grad_(), rotary_dim=8), rows)
