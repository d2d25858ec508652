"""Edits of Inductor's pure graph, after which nothing reads a version of a tensor that `versions` overwrites."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.utils._pytree import tree_flatten

_VIEWS = "rope_kernels_views"


def clone(view: Node, before: Node) -> Node:
    value = view.meta["val"]
    with view.graph.inserting_before(before), value.fake_mode:
        copy = view.graph.call_function(torch.ops.aten.clone.default, (view,))
        copy.meta["val"] = value.clone()
    return copy


def clone_operands(call: Node, target: Node) -> None:
    """Those that lie in its target, as in `cache[1:] = cache[:-1].clone()`."""

    def kept(x: Node) -> Node:
        return clone(x, call) if get_node_storage(x) == get_node_storage(target) else x

    call.args = (call.args[0], *torch.fx.map_arg(call.args[1:], kept))
    call.kwargs = {name: x if name == "_all_bases" else torch.fx.map_arg(x, kept) for name, x in call.kwargs.items()}


def put_first(graph: Graph, writes: Sequence[tuple[Node, Node]]) -> None:
    """Each write is a call and the version that it replaces. Inductor may have put a read of that behind the call."""
    aliases = collections.defaultdict(list)
    for node in graph.nodes:
        aliases[get_node_storage(node)].append(node)
    # A scatter hides the symbolic numbers that it depends on.
    fixed = {call for call, _ in writes} | {
        node for node in graph.nodes if node.target is reinplace._generalized_scatter
    }
    for call, version in writes:
        old = set(aliases[get_node_storage(version)])
        if any(call < user and view in _read_by(user) for view in old for user in view.users):
            late = _late_nodes(call, fixed)
            _move_before(call, old, late)
            _clone_for(late, old.difference(late), call)


def _read_by(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if node.target is not torch.ops.aten.copy_.default or x is not node.args[0]]


def _after(call: Node) -> list[Node]:
    return [node for node in call.graph.nodes if call < node and node.op != "output"]


def _late_nodes(call: Node, fixed: Collection[Node]) -> dict[Node, None]:
    """Those that cannot come before the call, in order."""
    late: dict[Node, None] = {}
    is_past_a_mutation = False
    for node in _after(call):
        is_past_a_mutation |= pattern_matcher.is_mutation_op(node)
        is_fixed = is_past_a_mutation or node in fixed or node.is_impure()
        if is_fixed or any(x is call or x in late for x in node.all_input_nodes):
            late[node] = None
    return late


def _move_before(call: Node, old: set[Node], late: Collection[Node]) -> None:
    """What reads the old version, and what that depends on."""
    first = call
    moved: set[Node] = set()
    for node in reversed(_after(call)):
        if node not in late and not (old.isdisjoint([node, *node.all_input_nodes]) and moved.isdisjoint(node.users)):
            first.prepend(node)
            moved.add(first := node)


def _clone_for(readers: Collection[Node], views: Collection[Node], before: Node) -> None:
    clones: dict[Node, Node] = {}
    for reader in readers:
        for view in filter(views.__contains__, _read_by(reader)):
            clones[view] = clones.get(view) or clone(view, before)
            reader.replace_input_with(view, clones[view])


def note_returned_views(graph: Graph, bases: Collection[Any]) -> set[int]:
    """The indices of the results that lie in one of `bases`. Only the first answer counts."""
    output, storages = graph.output_node(), set(map(get_node_storage, bases))
    results = enumerate(tree_flatten(output.args[0])[0])
    views = {at for at, x in results if isinstance(x, Node) and get_node_storage(x) in storages}
    return output.meta.setdefault(_VIEWS, views)


def replace_results(graph: Graph, replace: Callable[[Any], Any]) -> None:
    """But for those that the function itself returns as views of an input, which torch makes anew from that."""
    output = graph.output_node()
    results, structure = tree_flatten(output.args[0])
    is_exported = V.aot_compilation and _VIEWS in output.meta
    views = output.meta[_VIEWS] if is_exported else _returned_views(output.meta.get("desc") or (), len(results))
    output.update_arg(0, structure.unflatten([x if at in views else replace(x) for at, x in enumerate(results)]))


def _returned_views(descriptions: Sequence[Any], count: int) -> set[int]:
    """Their indices. A subgraph does not describe its results."""
    context = torch._guards.TracingContext.try_get()
    if len(descriptions) != count or not (context and context.fw_metadata):
        return set()
    returned = [at for at, description in enumerate(descriptions) if _is_returned(description)]
    kinds = [info.output_type for info in context.fw_metadata.output_info]
    views = (OutputType.alias_of_input, OutputType.is_input)
    return {at for at, kind in zip(returned, kinds, strict=False) if kind in views}


def _is_returned(description: Any) -> bool:
    """A part of a subclass has the whole as its base."""
    return _is_returned(description.base) if hasattr(description, "base") else isinstance(description, PlainAOTOutput)
