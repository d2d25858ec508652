"""An operation that the runtime has never heard of gets what it declares. This one overwrites and also has a result."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import both_backends, tensor
from torch_rope._runtime import arguments, entry
from torch_rope._runtime.op import Op
from torch_rope._runtime.repeats import repeatable


@triton.jit
def _swap(store, x, out, SCALE: tl.constexpr):
    at = tl.program_id(0)
    tl.store(out + at, tl.load(store + at))
    tl.store(store + at, tl.load(x + at) * SCALE)


class Swapped(NamedTuple):
    store: torch.Tensor
    x: torch.Tensor


@dataclass(frozen=True)
class Swap(Op[Swapped]):
    name, takes, overwrites = "test_swap", Swapped, ("store",)
    scale: float

    def portable(self, given):
        old = given.store.clone()
        given.store.copy_(given.x * self.scale)
        return [old]

    def outputs(self, given):
        return [torch.empty_like(given.store)]

    def kernel(self, plan, given, outs):
        plan.launch(_swap, len(given.x), store=given.store, x=plan.contiguous(given.x), out=outs[0], SCALE=self.scale)


@repeatable
def swap(store, x, backend="triton"):
    arguments.check_tensors(store=store, x=x)
    return entry.run(Swap(2.0), Swapped(store, x), backend)[0]


@both_backends
@pytest.mark.parametrize("compiled", [False, True])
def test_it_overwrites_and_returns(backend, compiled):
    call = torch.compile(swap, fullgraph=True) if compiled else swap
    store, xs = tensor(4), [tensor(8, seed=seed)[::2] for seed in (1, 2)]
    olds = [call(store, x, backend) for x in xs]
    torch.testing.assert_close([*olds, store], [tensor(4), xs[0] * 2, xs[1] * 2])


def test_a_compiler_does_not_copy_what_it_overwrites():
    store = tensor(4)
    with spy.launches() as launches:
        torch.compile(swap, fullgraph=True)(store, tensor(4, seed=1))
    assert [each.arguments["store"].data_ptr() for each in launches] == [store.data_ptr()]


def test_a_repeated_call_goes_straight_to_its_launch():
    store, x = tensor(5), tensor(5, seed=1)
    swap(store, x)
    version = store._version
    with spy.checks_forbidden():
        assert torch.equal(swap(store, x), x * 2)
    assert store._version > version


def test_it_refuses_overlap_and_gradients_before_it_writes():
    store = tensor(6)
    swap(store[:3], tensor(4)[1:])
    before = store.clone()
    with pytest.raises(ValueError, match="store and x overlap"):
        swap(store[:3], store[1:4])
    with pytest.raises(ValueError, match="has no derivative"):
        swap(store, tensor(6).requires_grad_())
    assert torch.equal(store, before)
