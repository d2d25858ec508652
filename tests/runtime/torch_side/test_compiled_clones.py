"""Clones of a tensor that a compiled function overwrites. Inductor drops those that it takes for needless."""

import io

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import torch_rope
from tests.covering import covering, exhaustive
from tests.machine import DEVICE
from tests.runtime.torch_side import test_blocked_scales
from tests.runtime.torch_side.helpers import count, tensor
from tests.runtime.torch_side.overwriting import SPEC, store, turn

mesh = test_blocked_scales.mesh


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def _cloned_after(layer, scale):
    return store(*layer.unbind(1), scale), layer.clone(), layer[0, 1].clone()


def _cloned_between(layer, scale):
    store(*layer.unbind(1), scale)
    between = layer.clone()
    return store(*layer.unbind(1), -scale), between


def _written_to_a_clone(layer, scale):
    store(*layer.unbind(1), scale)
    fork = layer.clone()
    return store(*fork.unbind(1), -scale), fork


def _cleared_after_a_clone(layer, scale):
    fork = layer.clone()
    q = store(*fork.unbind(1), scale)
    layer.fill_(scale)
    return q, fork


def _beside_its_clone(layer, scale):
    values = layer.flatten(0, 1).clone()
    return store(layer.flatten(0, 1), values, scale), values


def _beside_a_whole_clone(layer, scale):
    fork = layer.clone()
    return store(layer[:, 0], fork[:, 1], scale), fork


_CLONES = [_cloned_between, *map(exhaustive, (_cloned_after, _written_to_a_clone, _cleared_after_a_clone))]
_CLONES += map(exhaustive, (_beside_its_clone, _beside_a_whole_clone))


@covering(step=_CLONES, at=[0, exhaustive(1)])
def test_a_clone_of_a_cache_keeps_its_values_through_later_writes(step, at):
    def outcome(function):
        pool = tensor(2, 3, 2, 4, 2, 8)
        return [function(pool[at], torch.tensor(scale, device=DEVICE)) for scale in (2.0, 3.0)], pool

    torch.testing.assert_close(outcome(torch.compile(step, fullgraph=True)), outcome(step), atol=1e-4, rtol=1e-5)


def _turned_and_cloned(q, backend):
    turn(q[1:], backend)
    return q.clone(), q[1:].clone()


def _turned_around_a_clone(q, backend):
    turn(q.detach()[1:], backend)
    between = q.clone()
    turn(q[:2], backend)
    return between


def _cleared_after_its_clone_is_turned(q, backend):
    fork = q.clone()
    turn(fork[1:], backend)
    q.fill_(2)
    return fork


def _turned_whole_after_an_assignment(q, backend):
    q[0] += 1
    before = q.clone()
    turn(q, backend, width=8)
    return before


def _turned_by_a_write(q, backend):
    k, v = torch.zeros(2, 2, 4, 2, 8, device=DEVICE)
    torch_rope.cache.write(
        q[1:], q[1:] + 1, q[1:] + 2, k, v, count(2), SPEC, count(2, 1), inplace=True, backend=backend
    )
    return q.clone()


def _turned_under_vmap(q, backend):
    torch.vmap(lambda heads: turn(heads[None], backend))(q[1:])
    return q.clone()


_TURNS = [_turned_around_a_clone, _cleared_after_its_clone_is_turned, _turned_whole_after_an_assignment]
_TURNS = [_turned_and_cloned, *map(exhaustive, (*_TURNS, _turned_by_a_write, _turned_under_vmap))]


@covering(step=_TURNS, backend=["torch", exhaustive("triton")], at=[0, exhaustive(1)])
def test_a_clone_keeps_its_values_when_torch_assigns_the_rotation(step, backend, at):
    def outcome(function):
        pool = tensor(2, 3, 2, 8)
        return [function(pool[at], backend) for _ in range(2)], pool

    torch.testing.assert_close(outcome(torch.compile(step, fullgraph=True)), outcome(step), atol=1e-4, rtol=1e-5)


_OVERWRITES = {
    "write": lambda layer: store(*layer.unbind(1)),
    "assignment": lambda layer: turn(layer[0, 0], "torch"),
    "vmap": lambda layer: torch.vmap(lambda x: turn(x, "torch"))(layer[1:, 0]),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("overwrite", _OVERWRITES.values(), ids=_OVERWRITES)
def test_the_disk_cache_tells_a_returned_clone_from_a_returned_view(overwrite):
    for last, is_view in ((lambda layer: layer.view(3, 2, 4, 2, 8), True), (torch.clone, False)):
        torch.compiler.reset()
        layer = tensor(3, 2, 4, 2, 8)
        _, result = torch.compile(lambda layer, last=last: (overwrite(layer), last(layer)), fullgraph=True)(layer)
        assert (result.data_ptr() == layer.data_ptr()) == is_view


@pytest.mark.exhaustive
@pytest.mark.parametrize("overwrite", _OVERWRITES.values(), ids=_OVERWRITES)
def test_a_gradient_comes_from_the_clone_that_was_taken_before_a_write(overwrite):
    def step(layer, weight):
        product = layer.clone() * weight
        with torch.no_grad():
            overwrite(layer)
        return product.sum()

    weight = torch.ones(3, 2, 4, 2, 8, device=DEVICE, requires_grad=True)
    torch.compile(step, fullgraph=True)(tensor(3, 2, 4, 2, 8), weight).backward()
    assert torch.equal(weight.grad, tensor(3, 2, 4, 2, 8))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_disk_cache_tells_a_clone_of_a_dtensor_from_a_view(mesh, backend):
    for last, is_view in ((lambda q: q.view(3, 2, 8), True), (torch.clone, False)):
        torch.compiler.reset()
        q = distribute_tensor(tensor(3, 2, 8), mesh, [Shard(1)])
        _, result = torch.compile(lambda q, last=last: (turn(q, backend).sum(0), last(q)), fullgraph=True)(q)
        assert (result.to_local().data_ptr() == q.to_local().data_ptr()) == is_view


@pytest.mark.exhaustive
def test_a_clone_of_a_subclass_keeps_its_values():
    def outcome(function):
        q = TwoTensor(tensor(3, 2, 8), tensor(3, 2, 8, seed=1))
        return [(each.a, each.b) for each in (*function(q, "torch"), *function(q, "torch"), q)]

    compiled = torch.compile(_turned_and_cloned, fullgraph=True)
    torch.testing.assert_close(outcome(compiled), outcome(_turned_and_cloned), atol=1e-4, rtol=1e-5)


def test_another_compiler_gets_only_torchs_operators_from_the_portable_rotation():
    graphs = []
    compiler = aot_autograd(fw_compiler=lambda module, _: graphs.append(module.code) or make_boxed_func(module))
    torch.compile(_turned_and_cloned, fullgraph=True, backend=compiler)(tensor(3, 2, 8), "torch")
    (code,) = graphs
    assert "aten.sin" in code
    assert "rope_kernels" not in code


class _Step(torch.nn.Module):
    """Overwrites an argument and a buffer. AOTInductor returns no view of a buffer, so only the argument varies."""

    def __init__(self, last, backend="auto"):
        super().__init__()
        self.last, self.backend = last, backend
        self.register_buffer("layer", tensor(3, 2, 4, 2, 8))

    def forward(self, q):
        x, slots = turn(q[1:], self.backend), count(2, 1)
        torch_rope.cache.write(x, x + 1, x + 2, *self.layer.unbind(1), slots, SPEC, slots, backend=self.backend)
        return self.last(q), self.layer.clone()


def _saved(step):
    torch.export.save(torch.export.export(step, (tensor(3, 2, 8),)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


_COMPILERS = {
    "inductor": lambda program: torch.compile(program.module(), fullgraph=True),
    "ahead of time": lambda program: aoti_load_package(aoti_compile_and_package(program)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiler", _COMPILERS.values(), ids=_COMPILERS)
def test_an_exported_program_returns_views_as_views_and_clones_as_clones(compiler):
    def outcome(function):
        q = tensor(3, 2, 8)
        return [list(function(q)) for _ in range(2)], q

    for last in (lambda x: x, lambda x: x[:, 1], lambda x: x[:, 1].clone(), lambda x: x[:], torch.clone):
        torch.compiler.reset()
        torch.testing.assert_close(outcome(compiler(_saved(_Step(last)))), outcome(_Step(last)), atol=1e-4, rtol=1e-5)


def test_an_export_of_the_portable_backend_holds_only_torchs_operators():
    assert "rope_kernels" not in _saved(_Step(torch.clone, "torch")).graph_module.code
