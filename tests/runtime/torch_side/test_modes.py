"""Eager PyTorch's modes and transforms, threads, and the module."""

import copy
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
    assert_rotated(torch.autograd.grad(out, x, x.detach()), [x], spec, positions, inverse=True)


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
    assert_rotated(pulled, [direction], transposed(SPEC), count(2), layout="thd", inverse=True)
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
    assert_rotated(batched, grads, transposed(SPEC), count(2), inverse=True)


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
    assert len(frequencies._entries) == 4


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
