"""Tells a write that Dynamo has just recorded where its targets lie, in the form that `places` reads.

This cannot wait until the graph is complete: Dynamo keeps only the last geometry of a view that `t_()` changes, and
takes no new input for a checkpoint that it has left. Imported only while it traces, since this loads Dynamo.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torch_rope._runtime import calls, mutation, overlap, places
from torch_rope._runtime.compat import dynamo

_Node = torch.fx.Node


@torch.compiler.assume_constant_result
def place_last_write() -> bool:
    call = dynamo.last_call(torch.ops.rope_kernels._run_)
    targets, others, text = call.args[:3]
    decoded = calls.decode(text)
    named = mutation.named(decoded.op, decoded.operands([*map(dynamo.traced_value, [*targets, *others])]))
    found, is_cache = [], not decoded.op.linear
    for target, (name, _) in zip(targets, named, strict=False):
        whole = _first(target, leaves_regions=False)
        _refuse_a_lost_place(name, whole, _first(target, leaves_regions=True), is_cache)
        found.append(_place(target, whole, call, is_cache))
    call.update_kwarg("offsets", [_offset(target, call) for target in targets])
    call.update_kwarg("wholes", [whole for whole, _ in found])
    call.update_kwarg("numbers", [number for _, numbers in found for number in numbers])
    return True


def _offset(target: _Node, call: _Node) -> Any:
    """-1 unless it is symbolic, and the graph can compute it."""
    offset = dynamo.traced_value(target).storage_offset()
    nodes = dynamo.computed_before(call, [offset]) if isinstance(offset, torch.SymInt) else None
    return nodes[0] if nodes else -1


def _place(target: _Node, first: _Node, call: _Node, is_cache: bool) -> tuple[_Node | None, list[Any]]:
    """Only where a write needs it. DDP may split the graph before the call, and cannot then overwrite an alias."""
    x, whole = dynamo.traced_value(target), dynamo.traced_value(first)
    is_needed = whole is not x and ((is_cache and first.op == "placeholder") or whole.dtype != x.dtype)
    if not is_needed or (numbers := places.numbers(x, whole)) is None:
        return None, []
    first = dynamo.in_current_graph(first)  # which brings the symbols of its strides
    nodes = dynamo.computed_before(call, numbers)
    return (first, nodes) if nodes else (None, [])


def _first(target: _Node, leaves_regions: bool) -> _Node:
    """The tensor that `target` was cut from. A region is a graph that is compiled apart, unlike a checkpoint's."""
    aliases = _aliases(target, leaves_regions)
    return [node for node in aliases if isinstance(dynamo.traced_value(node), torch.Tensor)][-1]


def _aliases(node: Any, leaves_regions: bool) -> Iterator[_Node]:
    storage = dynamo.storage(node)
    while isinstance(node, _Node) and dynamo.storage(node) == storage:
        yield node
        if node.op != "placeholder":
            node = next(iter(node.args), None)
        else:
            node = dynamo.passed_as(node) if leaves_regions or not dynamo.is_region(node.graph) else None


def _refuse_a_lost_place(name: str, inside: _Node, outside: _Node, is_cache: bool) -> None:
    """The compiler rebuilds some views at another offset for a region, and copies others."""
    view, whole = dynamo.traced_value(inside), dynamo.traced_value(outside)
    if view is whole:
        return
    is_plain = outside.op != "placeholder" or (overlap.is_dense(whole) and whole.dtype == view.dtype)
    may_be_copied = not is_cache and dynamo.is_nested_region(inside.graph)
    if not isinstance(view.storage_offset(), int) or not (is_plain or may_be_copied):
        raise ValueError(
            f"{name} is overwritten in a nested region or a branch, which was handed a view that the compiler cannot "
            "follow: a cast, a slice of a slice, or one at a dynamic offset; take the view inside"
        )
