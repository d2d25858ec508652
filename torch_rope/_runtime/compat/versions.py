"""The private APIs of Inductor, by which an input that our operators write stays in its own memory.

Inductor is given a pure graph. Each write makes a new version of its tensor, and at the end the last version is copied
into the input. Its own pass turns some of those writes back into mutations, by rules that change with every release.
Where it gives up, the copy at the end undoes another thread's writes. Where it does not, it forgets that it has dropped
a clone, and overwrites what that was to keep. So we move every read of a version before the next write, bring the
clones back, and then make all of the input's writes mutations. A graph without our operators is left alone.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, Node
from torch.utils._pytree import tree_flatten

aten = torch.ops.aten
_CUSTOM = torch.ops.higher_order.auto_functionalized_v2  # a call of an operator that overwrites
_ASSIGNMENTS = (reinplace._generalized_scatter, aten.index_put.default, aten._unsafe_index_put.default)
_inductors_pass = reinplace.reinplace_inplaceable_ops_core
_ours: set[Any] = set()


class _Write(NamedTuple):
    call: Node
    at: int  # which of the tensors that the call overwrites
    is_ours: bool

    @property
    def old(self) -> Any:
        """The version that is replaced."""
        bases: Any = self.call.kwargs["_all_bases"] if self.call.target is _CUSTOM else self.call.args
        return bases[self.at]


def watch(writer: Any) -> None:
    """For an operator that overwrites, or one in Inductor's table of those that have a form which does."""
    _ours.add(writer)
    reinplace.reinplace_inplaceable_ops_core = _reinplace


def _reinplace(graph: Graph, *args: Any, **kwargs: Any) -> None:
    writes = dict(_writes(graph))
    ours = [write for write in writes.values() if write.is_ours]
    if not ours:
        return _inductors_pass(graph, *args, **kwargs)
    ends = list(filter(_is_end, graph.find_nodes(op="call_function", target=aten.copy_.default)))
    histories = {end: history for end in ends if not set(history := _history(end, writes)).isdisjoint(ours)}
    in_place = dict.fromkeys(write for history in histories.values() for write in history)

    _copy_for_branches([write for write in writes.values() if write not in in_place], histories)
    calls = {write.call for write in writes.values()}
    for write in dict.fromkeys([*ours, *in_place]):
        _read_first(write, calls)
    _copy_what_outlives(graph, ends, writes)
    _inductors_pass(graph, *args, **kwargs)
    for write in in_place:
        _mutate(write)
    for end in histories:
        if not end._erased:
            end.replace_all_uses_with(_input(end))
            graph.erase_node(end)


def _writes(graph: Graph) -> Iterator[tuple[Node, _Write]]:
    """Each new version, with the write that makes it."""
    for node in graph.nodes:
        if node.target in _ASSIGNMENTS or (node.target in _ours and node.target in reinplace.inplaceable_ops):
            yield node, _Write(node, 0, node.target in _ours)
        elif node.target is operator.getitem and (call := node.args[0]).target is _CUSTOM:
            at = node.args[1] - len(call.meta["val"]) + len(call.kwargs["_all_bases"])
            if at >= 0:
                yield node, _Write(call, at, call.args[0] in _ours)


def _input(end: Node) -> Any:
    return end.args[0]


def _is_end(copy: Node) -> bool:
    """Whether it gives an input its last version."""
    return _input(copy).op in ("placeholder", "get_attr")


def _history(end: Node, writes: dict[Node, _Write]) -> list[_Write]:
    """The writes that lead from an input to its last version. None if anything else lies between, as `mul` may."""
    version: Any = end.args[1]
    found = []
    while version is not _input(end):
        if version in writes:
            found.append(writes[version])
            version = writes[version].old
        elif version.target is aten.reshape.default and _input(end).meta["val"].is_contiguous():
            version = version.args[0]
        else:
            return []
    return found


def _mutate(write: _Write) -> None:
    call = write.call
    if call.target is _CUSTOM:
        call.meta["only_clone_these_tensors"] = [at for at in call.meta["only_clone_these_tensors"] if at != write.at]
    elif call.target in reinplace.inplaceable_ops:
        call.target = reinplace.inplaceable_ops[call.target].inplace_op  # type: ignore[index]


def _clone(view: Node, before: Node) -> Node:
    value = view.meta["val"]
    with view.graph.inserting_before(before), value.fake_mode:
        clone = view.graph.call_function(aten.clone.default, (view,))
        clone.meta["val"] = value.clone()
    return clone


def _copy_for_branches(writes: Iterable[_Write], histories: dict[Node, list[_Write]]) -> None:
    """A write that starts from a version, and leads to no later one, was made to a clone."""
    versions = {end.args[1] for end in histories} | {write.old for each in histories.values() for write in each}
    for write in writes:
        if write.old in versions:
            write.call.replace_input_with(write.old, _clone(write.old, write.call))


def _read_first(write: _Write, fixed: Collection[Node]) -> None:
    """Inductor moves a read of the old version behind the write. One that must stay there gets a clone of its view."""
    storage = get_node_storage(write.old)
    late = _move_reads_before(write.call, storage, fixed)
    if write.call.target in _ASSIGNMENTS:
        _clone_operands(write.call, storage)
    clones: dict[Node, Node] = {}
    for reader in late:
        for view in _read_by(reader):
            if get_node_storage(view) == storage and view not in late:
                clones[view] = clones.get(view) or _clone(view, write.call)
                reader.replace_input_with(view, clones[view])


def _read_by(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if node.target is not aten.copy_.default or x is not node.args[0]]


def _move_reads_before(call: Node, storage: Any, fixed: Collection[Node]) -> dict[Node, None]:
    """Returns the nodes that cannot come before the call."""
    later = [node for node in call.graph.nodes if call < node and node.op != "output"]
    late: dict[Node, None] = {}
    is_past_a_mutation = False
    for node in later:
        is_past_a_mutation |= pattern_matcher.is_mutation_op(node)
        is_fixed = is_past_a_mutation or node in fixed or node.is_impure()
        if is_fixed or any(x is call or x in late for x in node.all_input_nodes):
            late[node] = None
    first = call
    moved: set[Node] = set()
    for node in reversed(later):
        reads = any(get_node_storage(x) == storage for x in (node, *node.all_input_nodes))
        if node not in late and (reads or not moved.isdisjoint(node.users)):
            first.prepend(node)
            moved.add(first := node)
    return late


def _clone_operands(assignment: Node, storage: Any) -> None:
    """As in `cache[1:] = cache[:-1].clone()`."""

    def kept(x: Node) -> Node:
        return _clone(x, assignment) if get_node_storage(x) == storage else x

    assignment.args = (assignment.args[0], *torch.fx.map_arg(assignment.args[1:], kept))


def _copy_what_outlives(graph: Graph, ends: Collection[Node], writes: dict[Node, _Write]) -> None:
    """A result, or the new value of another input, must not lie in an input that our operators write."""
    owners = {get_node_storage(_input(end)): _input(end) for end in ends}
    written = set()
    for version, write in writes.items():
        if owner := owners.get(get_node_storage(write.old)):
            owners[get_node_storage(version)] = owner
            written |= {owner} if write.is_ours else set()
    if not written:
        return

    def kept(x: Any, own: Node | None = None) -> Any:
        is_computed = isinstance(x, Node) and x.op == "call_function"
        return _clone(x, x.next) if is_computed and owners.get(get_node_storage(x)) in written - {own} else x

    for end in ends:
        end.update_arg(1, kept(end.args[1], _input(end)))
    output = graph.output_node()
    results, structure = tree_flatten(output.args[0])
    views = _returned_views(output.meta.get("desc") or (), len(results))
    output.update_arg(0, structure.unflatten([x if at in views else kept(x) for at, x in enumerate(results)]))


def _returned_views(descriptions: Sequence[Any], count: int) -> set[int]:
    """Which of a graph's results the function itself returns as views of an input. A subgraph describes none."""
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
