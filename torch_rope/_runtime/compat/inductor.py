"""The private APIs of Inductor, by which it runs an operator in place and in the program's order."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._inductor import lowering, pattern_matcher
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet


@functools.cache
def add_writer(writer: Any) -> None:
    """For an operator that overwrites its first argument, a list named `bases`."""
    lowering.make_fallback(writer)
    call = lowering.lowerings[writer]

    def lower(bases: Any, *rest: Any, **named: Any) -> Any:
        with _after_the_reads_of(bases):
            return call(bases, *rest, **named)

    def targets(node: Node) -> list[Node]:
        return list(node.kwargs["_all_bases"]) if node.args[0] is writer else []  # type: ignore[arg-type]

    lowering.lowerings[writer] = lower
    _read_first(torch.ops.higher_order.auto_functionalized_v2, targets)


@functools.cache
def run_in_place(by_value: Any, in_place: Any, writer: Any) -> None:
    """Lets Inductor overwrite the first argument of `by_value`, an input that is not read again, by calling `writer`.

    Its pass wants `in_place`, an operator that returns that argument, which it cannot call.
    """

    def lower(target: Any, *rest: Any) -> Any:
        with _after_the_reads_of([target]):
            lowering.fallback_handler(writer, add_to_fallback_set=False)(target, *rest)
        return target

    def writes_an_input(node: Any) -> bool:
        """For any other tensor, the writer might get a copy that nothing reads."""
        first = node.args[0]
        while first.target is in_place:
            first = first.args[0]
        return first.op in ("placeholder", "get_attr")

    lowering.register_lowering(in_place, type_promotion_kind=None)(lower)
    reinplace.inplaceable_ops[by_value] = reinplace.InplaceableOp(in_place, 0, writes_an_input)
    _read_first(by_value, lambda node: node.args[:1])


@contextlib.contextmanager
def _after_the_reads_of(targets: Sequence[Any]) -> Iterator[None]:
    """Around a write's lowering. Inductor puts off elementwise work, and would then read new values for old."""
    graph: Any = V.graph
    first_alias = sys.maxsize
    for target in targets:
        target.realize()
        aliases = _aliases(target.get_name(), graph.buffers)
        first_alias = min([first_alias, *aliases.values()])
        for name in (target.get_name(), *aliases):
            for reader in graph.name_to_users.get(name, ()):
                reader.realize()
    # Its scheduler misses a read through an alias, so the write waits for all that may be one.
    earlier = [buffer.get_name() for buffer in graph.buffers[first_alias:]]
    yield
    graph.additional_buffer_deps[graph.operations[-1].get_operation_name()].update(earlier)


def _aliases(name: str, buffers: Sequence[Any]) -> dict[str, int]:
    """Views with another size of element are buffers too. The names and indices of those made since the last write."""
    found: dict[str, int] = {}
    for at, buffer in enumerate(buffers):
        if name in buffer.get_mutation_names():
            found.clear()
        elif any(each == name or each in found for each in buffer.get_inputs_that_alias_output()):
            found[buffer.get_name()] = at
    return found


def _keep_order_in_fused_loops() -> None:
    """On a CPU, older releases forget which write a read follows when they fuse loops of different shapes."""
    recompute = SchedulerNode.recompute_size_and_body

    def with_order(node: Any, *args: Any, **kwargs: Any) -> None:
        added = OrderedSet(read for read in node.read_writes.reads if isinstance(read, (WeakDep, StarDep)))
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(added).rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = with_order  # type: ignore[assignment]


def _read_first(operator: Any, targets: Callable[[Node], Any]) -> None:
    """Inductor moves a read of the old values behind the write, and would then copy the whole target to keep them."""

    def reorder(match: Any, *_: Any, **__: Any) -> None:
        (write,) = match.nodes
        if storages := set(map(get_node_storage, targets(write))) - {None}:
            _move_reads_before(write, storages)

    register: Any = pattern_matcher.register_graph_pattern
    register(pattern_matcher.CallFunctionVarArgs(operator), pass_dict=post_grad.pass_patterns[-1])(reorder)


def _move_reads_before(write: Node, storages: set[Any]) -> None:
    """A node that has to stay behind the write reads a copy of its view, which is never copied back."""

    def is_old(node: Node) -> bool:
        return get_node_storage(node) in storages

    later, stays = list(_until_a_mutation(write)), {write}
    for node in later:
        if node.is_impure() or not stays.isdisjoint(node.all_input_nodes):
            stays.add(node)
    first = write
    moved: set[Node] = set()
    for node in reversed(later):
        if node not in stays and (any(map(is_old, [node, *node.all_input_nodes])) or not moved.isdisjoint(node.users)):
            first.prepend(node)
            moved.add(first := node)
    readers = [node for node in later if node in stays and not is_old(node)]
    for view in dict.fromkeys(x for node in readers for x in node.all_input_nodes if is_old(x) and x not in stays):
        _read_a_copy(view, write, set(readers))


def _read_a_copy(view: Node, write: Node, readers: set[Node]) -> None:
    """Only a copy with the same strides can stand in for it."""
    value = view.meta["val"]
    if isinstance(value, torch.Tensor) and value.is_contiguous():
        with write.graph.inserting_before(write), value.fake_mode:  # type: ignore[attr-defined]
            copy = write.graph.call_function(torch.ops.aten.clone.default, (view,))
            copy.meta["val"] = value.clone()
        view.replace_all_uses_with(copy, readers.__contains__)


def _until_a_mutation(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "output" and not pattern_matcher.is_mutation_op(node):
        yield node


if torch.__version__ < "2.14":
    _keep_order_in_fused_loops()
