"""Strides, guard values and `inplace=True`."""

import dataclasses
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_rope
from shared_specs import RopeSpec
from shared_specs._rotation import PAIRINGS, decode
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, tensor
from torch_rope._ops.rotate import config
from torch_rope._ops.rotate.op import Rotate, Rotated
from torch_rope._runtime import plans
from torch_rope._runtime.calls import Call
from torch_rope._runtime.sources import Sources

SPEC = RopeSpec(8, pairing="adjacent_to_half", placement="trailing")

VIEWS = {
    "packed qkv": lambda: tensor(2, 3, 7, 12)[:, :, 1:4],
    "transposed": lambda: tensor(2, 3, 3, 12).transpose(1, 2),
    "batch inside sequence": lambda: tensor(3, 2, 3, 12).transpose(0, 1),
    "every other token": lambda: tensor(2, 6, 3, 12)[:, ::2],
    "every other channel": lambda: tensor(2, 3, 3, 24)[..., ::2],
    "channels outermost": lambda: tensor(12, 2, 3, 3).permute(1, 2, 3, 0),
    "misaligned": lambda: tensor(2 * 3 * 3 * 12 + 1)[1:].view(2, 3, 3, 12),
    "negated lazily": lambda: torch.complex(tensor(2, 3, 3, 12), tensor(2, 3, 3, 12, seed=1)).conj().imag,
}


def rotate_into(outs, xs, spec, positions, layout="bshd"):
    """No public call takes its results' memory, which here has guard values around it."""
    call = Call.of(Rotate(spec._keys[0], layout), Rotated(xs, Sources(positions=positions)))
    plans.route(call, [*xs, positions], outs).run([*xs, positions, *outs])


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(backend, view, inplace):
    x, positions = VIEWS[view](), count(12).view(3, 4).T[::2]
    before = x.clone()
    out = torch_rope.apply(x, SPEC, positions, backend=backend, inplace=inplace)
    assert_rotated([out], [before], SPEC, positions)
    assert (out is x) if inplace else torch.equal(x, before)


@pytest.mark.covering
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(1, 2), (3, 4), (3, 5), (7, 3), (2, 37)])
@pytest.mark.parametrize(("rotated", "width"), [(48, 64), (36, 36)])
def test_heads_outside_their_tokens_are_each_rotated_once(rotated, width, batch, length, inplace):
    """Blocks cross the ends of these sequences."""
    spec, positions = RopeSpec(rotated), count(batch * length).view(batch, length)
    xs = tensor(batch, 7, length, width), tensor(batch, length, 2, width, seed=1).transpose(1, 2)
    before = [x.clone() for x in xs]
    outs = torch_rope.apply(xs, spec, positions, layout="bhsd", backend="triton", inplace=inplace)
    assert_rotated(outs, before, spec, positions, layout="bhsd")


@pytest.mark.covering
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("width", "dtype", "heads"),
    [
        (72, torch.bfloat16, (7, 1)),
        (72, torch.bfloat16, (1,)),
        (80, torch.float16, (0, 1)),
        (40, torch.bfloat16, (2, 13, 1)),
        (24, torch.float16, (2,)),
        (12, torch.float32, (3, 0, 4)),
        (320, torch.float32, (5,)),
    ],
)
def test_blocks_of_vectors_write_all_of_the_output_and_nothing_else(width, dtype, heads, pairing, layout):
    """They begin and end inside tokens, and a vector may hold channels of both halves."""
    spec = RopeSpec(width, pairing=pairing, axes=[pair % 3 for pair in range(width // 2)], amplitude=1.5)
    positions = count(3 * 2 * 5).view(3, 2, 5) * 1000.25
    sizes = [(each, 5) if layout == "bhsd" else (5, each) for each in heads]
    xs = tuple(tensor(2, *size, width, dtype=dtype, seed=seed) for seed, size in enumerate(sizes))
    buffers = [torch.full((3, a + 4, b + 4, width + 16), 512.0, dtype=dtype, device=DEVICE) for a, b in sizes]
    outs = tuple(buffer[:2, 1:-3, 1:-3, 8:-8] for buffer in buffers)
    rotate_into(outs, xs, spec, positions, layout)
    assert_rotated(outs, xs, spec, positions, layout=layout)
    assert [(buffer != 512).sum() for buffer in buffers] == [x.numel() for x in xs]


def test_many_members_of_an_awkward_width():
    xs = [tensor(1, 5, 1, 72, dtype=torch.bfloat16, seed=seed) for seed in range(18)]
    assert_rotated(torch_rope.apply(xs, RopeSpec(72), count(5), backend="triton"), xs, RopeSpec(72), count(5))


@pytest.mark.parametrize(
    ("heads", "length", "fits"), [(2, 2**30 // 12, True), (2, 2**32 // 3, False), (256, 2**31 // (64 * 3) + 1, False)]
)
def test_only_calls_that_can_count_in_32_bits_go_in_vectors(heads, length, fits):
    """These sizes would take tens of gigabytes."""
    x = torch.empty(1, heads, length, 24, dtype=torch.bfloat16, device="meta")
    blocks = config.choose([x], "bhsd", decode(RopeSpec(24)._keys[0]), True, False)
    assert (blocks.vectors > 1, blocks.by_head) == (fits, length < 2**30)


@both_backends
def test_expanded_inputs(backend):
    x, positions = tensor(1, 3, 1, 12).expand(2, 3, 4, 12), count(3).expand(2, 3)
    assert_rotated([torch_rope.apply(x, SPEC, positions, backend=backend)], [x], SPEC, positions)


@both_backends
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_in_place_on_slices_leaves_their_neighbours_alone(backend, pairing):
    q_buffer, k_buffer = tensor(8, 16, 192, dtype=torch.bfloat16), tensor(8, 576, dtype=torch.bfloat16)
    q_before, k_before = q_buffer.clone(), k_buffer.clone()
    spec, members = RopeSpec(64, pairing=pairing), (q_buffer[..., 128:], k_buffer[:, None, 512:])
    torch_rope.apply(members, spec, count(8), layout="thd", backend=backend, inplace=True)
    assert_rotated(members, [q_before[..., 128:], k_before[:, None, 512:]], spec, count(8), layout="thd")
    assert torch.equal(q_buffer[..., :128], q_before[..., :128])
    assert torch.equal(k_buffer[:, :512], k_before[:, :512])


@pytest.mark.parametrize("heads", [1, 7, 12, 33])
def test_the_last_block_writes_nothing_outside_the_output(heads):
    spec, x, positions = RopeSpec(48, placement="trailing"), tensor(4, 1, heads, 192), count(1)
    buffer = torch.full((6, 2, heads + 9, 300), 777.0, device=DEVICE)
    out = buffer[1:5, :1, 1 : heads + 1, 4:196]
    rotate_into([out], [x], spec, positions)
    assert_rotated([out], [x], spec, positions)
    assert (buffer == 777).sum() == buffer.numel() - out.numel()


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_other_channels_pass_through_bit_for_bit(backend, dtype):
    bits = torch.tensor([0x7F81, 0x7C01, -1, -32768, 1, 0x7F80, 0x7FA5, 0], dtype=torch.int16, device=DEVICE)
    x = bits.repeat(1, 1, 2).view(dtype).requires_grad_()
    out = torch_rope.apply(x, SPEC, count(1), layout="thd", backend=backend)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    assert torch.equal(out.view(torch.int16)[0, 0, :8], bits)
    assert torch.equal(grad.view(torch.int16)[0, 0, :8], bits)


@both_backends
@pytest.mark.parametrize("recompute", [False, True])
def test_in_place_gradients_through_a_packed_projection(backend, recompute):
    def loss(weight, inplace):
        qkv = weight * 2
        q, k = torch_rope.apply((qkv[:, :, :2], qkv[:, :, 2:3]), SPEC, count(3), backend=backend, inplace=inplace)
        return (q * k * qkv[:, :, 3:] * tensor(12)).sum()

    weight = tensor(2, 3, 4, 12).requires_grad_()
    (checkpoint(loss, weight, True, use_reentrant=True) if recompute else loss(weight, True)).backward()
    torch.testing.assert_close(weight.grad, torch.autograd.grad(loss(weight, False), weight)[0])


@both_backends
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_overwriting_what_autograd_saved_is_an_error(backend, grad_mode):
    saved = tensor(1, 3, 2, 12).requires_grad_().exp()
    with grad_mode():
        torch_rope.apply(saved, SPEC, count(3), backend=backend, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@both_backends
def test_overwriting_what_a_checkpoint_saved_is_an_error(backend):
    def loss(x):
        return (torch_rope.apply(x.exp(), SPEC, count(3), backend=backend, inplace=True) * tensor(12)).sum()

    x = tensor(1, 3, 2, 12).requires_grad_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        checkpoint(loss, x, use_reentrant=True).backward()
    with pytest.raises(ValueError, match="non-reentrant checkpointing"):
        checkpoint(loss, x, use_reentrant=False)
    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with pytest.raises(ValueError, match="non-reentrant checkpointing"):
        checkpoint(loss, x, use_reentrant=False, context_fn=selective)


@both_backends
def test_overlap_is_refused_under_a_dispatch_mode(backend):
    x = tensor(1, 3, 2, 12)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="overlap in memory"):
        torch_rope.apply((x, x.detach()), SPEC, count(3), backend=backend, inplace=True)


@both_backends
def test_lazily_negated_positions(backend):
    x, positions = tensor(1, 3, 2, 12), torch.complex(tensor(3), count(3).float()).conj().imag
    assert_rotated([torch_rope.apply(x, SPEC, positions, backend=backend)], [x], SPEC, -count(3))


def _made_in_inference_mode():
    with torch.inference_mode():
        return tensor(1, 3, 2, 12)


REFUSED = {
    "twice": (lambda q: q, "overlap in memory"),
    "a slice of the first": (lambda q: q[:, :, 1:], "overlap in memory"),
    "expanded": (lambda _: tensor(1, 3, 1, 12).expand(1, 3, 2, 12), "expanded or overlaps itself"),
    "sliding windows": (lambda _: tensor(1, 3, 16).unfold(-1, 12, 4), "expanded or overlaps itself"),
    "leaf": (lambda _: tensor(1, 3, 2, 12).requires_grad_(), "autograd does not allow"),
    "view of a leaf": (lambda _: tensor(1, 3, 2, 12).requires_grad_()[:, :, :1], "autograd does not allow"),
    "from split": (lambda _: (tensor(1, 3, 2, 12).requires_grad_() * 2).split(1, 2)[0], "autograd does not allow"),
    "inference": (lambda _: _made_in_inference_mode(), "inference mode"),
}


@both_backends
@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_call_changes_nothing(backend, name):
    make, message = REFUSED[name]
    source = tensor(1, 3, 2, 12).requires_grad_()
    q = source * 2
    k = make(q)
    before = k.detach().clone()
    with pytest.raises(ValueError, match=message):
        torch_rope.apply((q, k), SPEC, count(3), backend=backend, inplace=True)
    assert torch.equal(q, source * 2)
    assert torch.equal(k, before)
    assert torch.equal(torch.autograd.grad(q.sum(), source)[0], torch.full_like(q, 2))


def test_a_repeated_call_in_place_skips_the_checks_but_no_refusal():
    def rotate(q, k, positions=None):
        positions = count(3).float() if positions is None else positions
        return torch_rope.apply((q, k), SPEC, positions, backend="triton", inplace=True)

    qkv = tensor(1, 3, 6, 12)
    rotate(qkv[:, :, :2], qkv[:, :, 2:4])
    before, version = qkv.clone(), qkv._version
    with spy.checks_forbidden():
        outs = rotate(qkv[:, :, :2], qkv[:, :, 4:])
    assert_rotated(outs, [before[:, :, :2], before[:, :, 4:]], SPEC, count(3))
    assert qkv._version > version
    assert torch.equal(qkv[:, :, 2:4], before[:, :, 2:4])

    before = qkv.clone()
    for q, k, positions in [(0, 1, None), (1, 0, None), (2, 2, None), (0, 2, qkv[0, 2, 3, 8:11])]:
        with pytest.raises(ValueError, match="overlap in memory"):
            rotate(qkv[:, :, q : q + 2], qkv[:, :, k : k + 2], positions)
    with torch.inference_mode():
        frozen = qkv.clone()
    with pytest.raises(ValueError, match="inference mode"):
        rotate(qkv[:, :, :2], frozen[:, :, 2:4])
    with torch.autograd.graph.save_on_cpu(), pytest.raises(ValueError, match="saved-tensor hooks"):
        rotate(qkv[:, :, :2], qkv[:, :, 2:4])
    assert torch.equal(qkv, before)


@pytest.mark.gpu
@pytest.mark.parametrize("pairing", ["adjacent_to_half", "half_to_adjacent"])
def test_changing_the_pairing_in_place_does_not_race(pairing):
    spec = dataclasses.replace(SPEC, rotary_dim=64, pairing=pairing)
    x, positions = torch.randn(4096, 1, 128, 192, dtype=torch.bfloat16, device=DEVICE), count(4096) * 0
    order = torch.arange(64).view((32, 2) if pairing == "adjacent_to_half" else (2, 32)).T.flatten()
    wanted = torch.cat([x[..., :128], x[..., 128:][..., order]], -1)
    for _ in range(100):
        out = torch_rope.apply(x.clone(), spec, positions, layout="sbhd", backend="triton", inplace=True)
        assert torch.equal(out, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [False, True])
def test_one_launch_and_nothing_allocated_but_the_outputs(inplace):
    qkv, positions = tensor(2, 64, 8, 64), count(64)
    members = (qkv[:, :, :4], qkv[:, :, 4:6])
    torch_rope.apply(members, RopeSpec(32), positions, backend="triton", inplace=inplace)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch_rope.apply(members, RopeSpec(32), positions, backend="triton", inplace=inplace)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before == (0 if inplace else sum(x.nbytes for x in members))
    assert [event.name for event in profiler.events() if event.device_type.name == "CUDA"] == ["rope_rotate"]
