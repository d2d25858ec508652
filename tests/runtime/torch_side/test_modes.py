"""Eager PyTorch's modes and transforms, threads, and the module."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_rope
from shared_specs import RopeSpec
from shared_specs._layouts import LAYOUTS
from tests.backends import transposed
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side.helpers import assert_rotated, both_backends, count, tensor
from tests.stored.contents import VALUES
from torch_rope._runtime import frequencies

SPEC = RopeSpec(4, pairing="adjacent_to_half", placement="trailing", amplitude=1.5)


@both_backends
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.exp.default]),
        },
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_activation_checkpointing(backend, options):
    def block(x):
        return torch_rope.apply(x.exp(), SPEC, count(3), backend=backend).sin().sum()

    x = tensor(1, 3, 2, 6).requires_grad_()
    checkpoint(block, x, **options).backward()
    assert torch.equal(x.grad, torch.autograd.grad(block(x), x)[0])


@both_backends
def test_training_after_a_first_call_in_inference_mode(backend):
    spec, x = RopeSpec(4, 77.0 + len(backend)), tensor(1, 3, 2, 6)
    with torch.inference_mode():
        positions = count(3)
        assert_rotated(
            [torch_rope.apply(x.clone(), spec, positions, backend=backend, inplace=True)], [x], spec, positions
        )
    out = torch_rope.apply(x.requires_grad_(), spec, positions, backend=backend)
    assert_rotated(torch.autograd.grad(out, x, x.detach()), [x], transposed(spec), positions)


@both_backends
@pytest.mark.parametrize("dims", [(0, 0), (2, None), (None, 1)], ids=str)
@pytest.mark.parametrize("axes", [None, (1, 0)], ids=["plain", "axes"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_vmap(backend, layout, axes, dims):
    spec, shape = RopeSpec(4, axes=axes), (2,) * (len(layout) - 1)
    position_shape = (2,) * ((layout != "thd") + 1 + bool(axes))
    xs, positions = tensor(3, *shape, 6), count(3 * 2 ** len(position_shape)).view(3, *position_shape)

    def rotate(x, positions):
        return torch_rope.apply(x, spec, positions, layout=layout, backend=backend)

    given = [each[0] if dim is None else each.movedim(0, dim) for each, dim in zip((xs, positions), dims, strict=True)]
    for index, out in enumerate(torch.vmap(rotate, in_dims=dims)(*given)):
        x, where = (each[0 if dim is None else index] for each, dim in zip((xs, positions), dims, strict=True))
        assert_rotated([out], [x], spec, where, layout=layout)


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
def test_func_derivatives(backend, inplace):
    def rotate(x):
        members = (x * 1, tensor(2, 1, 4))
        return torch_rope.apply(members, SPEC, count(2), layout="thd", backend=backend, inplace=inplace)[0]

    x, direction = tensor(2, 1, 6), tensor(2, 1, 6, seed=1)
    assert_rotated(torch.func.jvp(rotate, (x,), (direction,)), [x, direction], SPEC, count(2), layout="thd")
    pulled = torch.func.vjp(rotate, x)[1](direction)
    assert_rotated(pulled, [direction], transposed(SPEC), count(2), layout="thd")
    torch.testing.assert_close(torch.func.jacfwd(rotate)(x), torch.func.jacrev(rotate)(x))
    hessian = torch.func.hessian(lambda x: rotate(x).square().sum() / 2)(x).reshape(12, 12)
    torch.testing.assert_close(hessian, torch.tensor([1, 1, 2.25, 2.25, 2.25, 2.25] * 2, device=DEVICE).diag())


@both_backends
def test_functionalize(backend):
    x = tensor(1, 3, 2, 6)
    rotate = torch.func.functionalize(lambda x: torch_rope.apply(x * 1, SPEC, count(3), backend=backend, inplace=True))
    assert_rotated([rotate(x)], [x], SPEC, count(3))


@both_backends
def test_batched_gradients(backend):
    x, grads = tensor(1, 2, 1, 6).requires_grad_(), tensor(3, 1, 2, 1, 6)
    out = torch_rope.apply(x, SPEC, count(2), backend=backend)
    (batched,) = torch.autograd.grad(out, x, grads, is_grads_batched=True)
    assert_rotated(batched, grads, transposed(SPEC), count(2))


def test_threads_share_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(frequencies, "_CAPACITY", 4)
    monkeypatch.setattr(frequencies, "_entries", type(frequencies._entries)())
    x = tensor(1, 3, 2, 6)

    def work(index):
        spec = RopeSpec(4, 10.0 + index % 9)
        # Triton's interpreter is not safe across threads.
        out = torch_rope.apply(x, spec, count(3), backend="triton" if GPU else "torch")
        assert_rotated([out], [x], spec, count(3))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))
    assert 0 < len(frequencies._entries) <= 4  # Two threads may evict at once.


@both_backends
def test_the_module_has_no_state_to_spoil(backend):
    with torch.device("meta"):
        module = torch_rope.nn.RotaryEmbedding(SPEC, layout="thd", backend=backend)
    module = module.to_empty(device=DEVICE).to(torch.bfloat16)
    assert not module.state_dict()
    assert not list(module.buffers())
    x, positions = tensor(3, 2, 6), count(3, 2**30)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_rotated(twin((x, x), positions, inverse=True), [x, x], SPEC, positions, layout="thd", inverse=True)


def _made_in_inference_mode(*shape):
    with torch.inference_mode():
        return tensor(*shape)


# Each is given what rotates a pair in place, a q that could be overwritten, and a k that cannot.
REFUSALS = {
    "positions mapped, k not": lambda f, q, k: torch.vmap(lambda q, at: f(q, k[0], at))(q, count(6).view(2, 3)),
    "k captured by grad": lambda f, q, k: torch.func.grad(lambda w, q: (f(q, k) * w).sum())(tensor(6), q),
    "k captured by jvp": lambda f, q, k: torch.func.jvp(lambda q: f(q, k), (q,), (q + 1,)),
    "k a leaf": lambda f, q, k: torch.func.grad(lambda k, q: f(q, k).sum())(k, q),
    "k a chunk": lambda f, q, k: torch.func.grad(lambda k, q: f(q, (k * 1).chunk(2, -2)[0]).sum())(k, q),
    "k expanded": lambda f, q, k: torch.vmap(f)(q, k[:1].expand_as(k)),
    "k is q": lambda f, q, k: torch.vmap(f)(q, q),
    "k read-only": lambda f, q, k: torch.vmap(f)(q, _made_in_inference_mode(*k.shape)),
}


@both_backends
@pytest.mark.parametrize("name", REFUSALS)
def test_a_transform_refuses_in_place_before_any_write(backend, name):
    def rotate(q, k, positions=None):
        options = {"layout": "thd" if q.ndim == 3 else "bshd", "backend": backend, "inplace": True}
        return torch_rope.apply((q, k), SPEC, count(3) if positions is None else positions, **options)[0]

    q, k = tensor(2, 3, 2, 6), tensor(2, 3, 2, 6)
    with pytest.raises(ValueError, match="inplace"):
        REFUSALS[name](rotate, q, k)
    assert torch.equal(q, tensor(*q.shape)) and torch.equal(k, q)


@both_backends
def test_vmap_overwrites_a_member_that_it_does_not_map(backend):
    q, k = tensor(2, 3, 2, 6), tensor(3, 2, 6)
    torch.vmap(lambda q: torch_rope.apply((q, k), SPEC, count(3), layout="thd", backend=backend, inplace=True)[0])(q)
    assert_rotated([q, k.expand_as(q)], [tensor(*q.shape), tensor(*k.shape).expand_as(q)], SPEC, count(3))


@both_backends
def test_transforms_take_empty_tensors_in_place(backend):
    def rotate(x):
        return torch_rope.apply(x * 1, SPEC, count(0), layout="thd", backend=backend, inplace=True)

    x = tensor(0, 2, 6)
    outs = torch.func.grad(lambda x: rotate(x).sum())(x), torch.vmap(rotate)(x[None])[0]
    assert [out.shape for out in (*outs, *torch.func.jvp(rotate, (x,), (x,)))] == [x.shape] * 4


def test_specs_in_a_checkpoint_load_with_weights_only():
    dynamic = VALUES["dynamic"]
    values = [*VALUES.values(), dynamic.inverted(), RopeSpec.axial([4, 4], scaling=dynamic.scaling).at_length(20)]
    torch.save({"step": 3, "specs": values}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["specs"]
    assert loaded == values
    assert loaded[-1].at_length(99) == values[-1].at_length(99) != values[-1]
