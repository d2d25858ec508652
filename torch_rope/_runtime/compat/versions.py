"""The private APIs of Inductor, by which an input that our operators write stays in its own memory.

Inductor is given a pure graph. Each write makes a new version of its tensor, and at the end the last version is copied
into the input. Its own pass turns some of those writes back into mutations, by rules that change with every release.
Where it gives up, the copy at the end undoes another thread's writes. Where it does not, it forgets that it has dropped
a clone, and overwrites what that was to keep. So we move every read of a version before the next write, bring the
clones back, and then make all of the input's writes mutations. A graph without our operators is left alone, so
where one of torch's assignments stands in for a kernel, `announcing` adds one.
"""

import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node

from shared_specs import __version__
from torch_rope._runtime.compat import reads

aten = torch.ops.aten
_CUSTOM = torch.ops.higher_order.auto_functionalized_v2  # a call of an operator that overwrites
_ASSIGNMENTS = (reinplace._generalized_scatter, aten.index_put.default, aten._unsafe_index_put.default)
_REARRANGEMENTS = (aten.reshape, aten.permute, aten.squeeze, aten.unsqueeze)
_MARK = "rope_kernels_writes"
_inductors_pass = reinplace.reinplace_inplaceable_ops_core
_drop_needless = post_grad.remove_noop_ops
_ours: set[Any] = set()
_announcers: set[Any] = set()


class _Write(NamedTuple):
    call: Node
    at: int  # which of the tensors that the call overwrites
    calls_ours: bool

    @property
    def _bases(self) -> Any:
        return self.call.kwargs["_all_bases"] if self.call.target is _CUSTOM else self.call.args[:1]

    @property
    def old(self) -> Any:
        """The version that is replaced."""
        return self._bases[self.at]

    @property
    def new(self) -> list[Node]:
        """The nodes of the version that is made. An operator's results end with those of its bases."""
        if self.call.target is not _CUSTOM:
            return [self.call]
        index = len(self.call.meta["val"]) - len(self._bases) + self.at
        return [user for user in self.call.users if user.target is operator.getitem and user.args[1] == index]

    def start_from(self, version: Node) -> None:
        """The call may be given the old one again, as another base."""
        if self.call.target is not _CUSTOM:
            return self.call.update_arg(0, version)
        self.call.update_kwarg("_all_bases", [*self._bases[: self.at], version, *self._bases[self.at + 1 :]])


def watch(writer: Any) -> None:
    """For an operator that overwrites, or one in Inductor's table of those that have a form which does."""
    _ours.add(writer)
    reinplace.reinplace_inplaceable_ops_core = _reinplace


def watch_announced(announcer: Any) -> None:
    """Assignments to the first argument of this operator count as ours, if it lies in an input."""
    _announcers.add(announcer)
    post_grad.remove_noop_ops = _drop_after_noting_views
    reinplace.reinplace_inplaceable_ops_core = _reinplace


def has_our_writes(graph: Graph) -> bool:
    """Once Inductor has made them mutations."""
    return _MARK in graph.output_node().meta


def _drop_after_noting_views(graph: Graph) -> None:
    """An exported program does not say which results are views, and once its clones are dropped nothing shows it."""
    if calls := _announcements(graph):
        views = reads.note_returned_views(graph, [x for end in _ends(graph) for x in (end, *end.all_input_nodes)])
        for call in calls:  # The disk cache must tell them apart too.
            call.update_arg(1, f"{call.args[1]} {__version__} returns {sorted(views)}")
    _drop_needless(graph)


def _reinplace(graph: Graph, *args: Any, **kwargs: Any) -> None:
    writes, announced = list(_writes(graph)), _take_announcements(graph)
    if not (announced or any(write.calls_ours for write in writes)):
        return _inductors_pass(graph, *args, **kwargs)
    ends = _ends(graph)
    made_by = {version: write for write in writes for version in write.new}
    announced &= _owners(ends, made_by).keys()
    ours = [write for write in writes if write.calls_ours or get_node_storage(write.old) in announced]
    if not (ours or announced):
        return _inductors_pass(graph, *args, **kwargs)
    graph.output_node().meta[_MARK] = True
    histories = {end: history for end in ends if not set(history := _history(end, made_by)).isdisjoint(ours)}
    in_place = dict.fromkeys(write for history in histories.values() for write in history)

    _copy_for_branches([write for write in writes if write not in in_place], histories)
    for write in in_place:
        if not write.calls_ours:  # Ours look for an overlap when they run.
            reads.clone_operands(write.call, write.old)
    reads.put_first(graph, [(write.call, write.old) for write in dict.fromkeys([*ours, *in_place])])
    _copy_what_outlives(graph, ends, made_by, {*announced, *(get_node_storage(write.old) for write in ours)})
    _inductors_pass(graph, *args, **kwargs)
    for write in in_place:
        _mutate(write)
    for end in histories:
        if not end._erased:
            end.replace_all_uses_with(_input(end))
            graph.erase_node(end)


def _writes(graph: Graph) -> Iterator[_Write]:
    for node in graph.nodes:
        if node.target is _CUSTOM:
            yield from (_Write(node, at, _calls_ours(node)) for at in range(len(node.kwargs["_all_bases"])))
        elif node.target in _ASSIGNMENTS or (node.target in _ours and node.target in reinplace.inplaceable_ops):
            yield _Write(node, 0, node.target in _ours)


def _announcements(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in _announcers]


def _take_announcements(graph: Graph) -> set[Any]:
    """The storages of the versions that they name."""
    calls = _announcements(graph)
    storages = {get_node_storage(call.all_input_nodes[0]) for call in calls}
    for call in calls:
        graph.erase_node(call)
    return storages


def _calls_ours(call: Node) -> bool:
    """It may call a nested region or the branches of a `cond`, which Inductor has seen to first."""
    inner = [getattr(call.graph.owning_module, str(x.target)) for x in call.all_input_nodes if x.op == "get_attr"]
    return call.args[0] in _ours or any(has_our_writes(each.graph) for each in inner if isinstance(each, GraphModule))


def _input(end: Node) -> Any:
    return end.args[0]


def _ends(graph: Graph) -> list[Node]:
    """The copies that give inputs their last versions."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [copy for copy in copies if _input(copy).op in ("placeholder", "get_attr")]


def _history(end: Node, made_by: dict[Node, _Write]) -> list[_Write]:
    """The writes that lead from an input to its last version. Empty if anything else lies between, as `mul` may."""
    version: Any = end.args[1]
    found = []
    while version is not _input(end):
        if write := made_by.get(version):
            found.append(write)
            version = write.old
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
        call.target = reinplace.inplaceable_ops[call.target].inplace_op


def _copy_for_branches(writes: Iterable[_Write], histories: dict[Node, list[_Write]]) -> None:
    """A write that starts from a version, and leads to no later one, was made to a clone."""
    versions: list[Any] = [end.args[1] for end in histories]
    versions += [write.old for history in histories.values() for write in history]
    storages = set(map(get_node_storage, versions))
    for write in writes:
        is_base = write.calls_ours and write.call.target is _CUSTOM
        if get_node_storage(write.old) in storages or (is_base and _is_part_or_cast(write.old)):
            write.start_from(reads.clone(write.old, write.call))


def _is_part_or_cast(node: Any) -> bool:
    """We record no such view as the base of a write. Inductor would copy another part for it, or miss its readers."""
    while node.target is operator.getitem or getattr(node.target, "overloadpacket", None) in _REARRANGEMENTS:
        node = node.args[0]
    return getattr(node.target, "is_view", False)


def _owners(ends: Iterable[Node], made_by: dict[Node, _Write]) -> dict[Any, Node]:
    """By the storage of a version: the input whose memory it may get."""
    owners = {get_node_storage(_input(end)): _input(end) for end in ends}
    for version, write in made_by.items():
        if owner := owners.get(get_node_storage(write.old)):
            owners[get_node_storage(version)] = owner
    return owners


def _copy_what_outlives(graph: Graph, ends: Collection[Node], made_by: dict[Node, _Write], replaced: set[Any]) -> None:
    """A result, or the new value of another input, must not lie in an input that owns a storage in `replaced`."""
    owners = _owners(ends, made_by)
    written = {owners[storage] for storage in replaced if storage in owners}
    if not written:
        return

    def kept(x: Any, own: Node | None = None) -> Any:
        is_overwritten = isinstance(x, Node) and owners.get(get_node_storage(x)) in written - {own}
        return reads.clone(x, _after_the_inputs(x.next)) if is_overwritten else x

    for end in ends:
        end.update_arg(1, kept(end.args[1], _input(end)))
    reads.replace_results(graph, kept)


def _after_the_inputs(node: Node) -> Node:
    while node.op == "placeholder":
        node = node.next
    return node
