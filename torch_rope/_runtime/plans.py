"""Launching an op's kernel on tensors that have memory, by the plan that it wrote when it first met their geometry."""

from collections.abc import Callable, Hashable

import torch

from torch_rope._runtime import bounded, mutation
from torch_rope._runtime.calls import Call
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors, overwritten
from torch_rope._runtime.repeats import Route

_CAPACITY = 4096

_routes: dict[Hashable, Route] = {}


def route(call: Call, tensors: Tensors, outs: Tensors = ()) -> Route:
    """It makes the results, unless it takes `outs` after the operands."""
    key = call, *[(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in (*tensors, *outs)]
    if (found := _routes.get(key)) is None:
        found = Route(_planned(call, tensors, outs), by_address=True)
        bounded.remember(_routes, key, found, _CAPACITY)
    return found


def _planned(call: Call, tensors: Tensors, outs: Tensors) -> Callable[[Tensors], Tensors]:
    plan = Plan([*tensors, *outs])
    results = plan.tensors[len(tensors) :] or [plan.result(out) for out in call.op.outputs(call.operands(tensors))]
    call.op.kernel(plan, call.operands(plan.tensors), results)
    targets = len(overwritten(call.op, call.places))

    def overwrite(tensors: Tensors) -> Tensors:
        torch.autograd.graph.increment_version(tensors[:targets])
        return plan.run(tensors)

    return overwrite if targets else plan.run


def guarded(call: Call, tensors: Tensors, outs: Tensors, checked: Callable[[Tensors], Tensors]) -> Route:
    """The route of an op that overwrites. Tensors that may need more care, as if they overlap, go to `checked`."""
    launch = route(call, tensors, outs).run
    allows = mutation.permission([*tensors, *outs], len(overwritten(call.op, call.places)))
    return Route(lambda tensors: launch(tensors) if allows(tensors) else checked(tensors), by_address=True)
