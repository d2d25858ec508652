"""The private APIs of Inductor, by which it runs an operator in place and in the program's order."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import inductor_prims, ir, lowering
from torch._inductor.dependencies import MemoryDep, StarDep, WeakDep
from torch._inductor.fx_passes import reinplace
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from torch_rope._runtime.compat import versions


@functools.cache
def add_writer(writer: Any) -> None:
    """For an operator that overwrites its first argument, a list named `bases`."""
    lowering.make_fallback(writer)
    call = lowering.lowerings[writer]

    def lower(bases: Any, *rest: Any, **named: Any) -> Any:
        with _after_the_reads_of(bases):
            return call(bases, *rest, **named)

    lowering.lowerings[writer] = lower
    versions.watch(writer)


def add_announcer(announcer: Any) -> None:
    """For an operator that does nothing, and whose first argument torch's own operators are about to overwrite.

    Called through this module, whose import repairs the lowering of those.
    """
    versions.watch_announced(announcer)


@functools.cache
def run_in_place(by_value: Any, in_place: Any, writer: Any) -> None:
    """Lets Inductor overwrite the first argument of `by_value`, an input that is not read again, by calling `writer`.

    Its pass wants `in_place`, an operator that returns that argument, which it cannot call.
    """

    def lower(target: Any, *rest: Any) -> Any:
        with _after_the_reads_of([target]):
            lowering.fallback_handler(writer, add_to_fallback_set=False)(target, *rest)
        return target

    lowering.register_lowering(in_place, type_promotion_kind=None)(lower)
    # Only `versions` may choose. Given anything but an input, the writer might get a copy that nothing reads.
    reinplace.inplaceable_ops[by_value] = reinplace.InplaceableOp(in_place, 0, lambda _: False)
    versions.watch(by_value)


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
    count = len(graph.operations)
    yield
    if earlier and len(graph.operations) > count:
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


def _order_like_ours(mutation: Any) -> None:
    """Torch's own writes miss a read through an alias too, and there are more of those in place beside ours."""
    call = lowering.lowerings[mutation]

    def lower(target: Any, *rest: Any, **named: Any) -> Any:
        with _after_the_reads_of([target] if versions.has_our_writes(V.graph.current_node.graph) else []):
            return call(target, *rest, **named)

    lowering.lowerings[mutation] = lower


def _declare_the_writes_of_regions() -> None:
    """The scheduler is not told that a nested region overwrites an operand, and moves reads of that across it."""
    call = lowering.lowerings[torch.ops.higher_order.invoke_subgraph]

    def lower(region: Any, identifier: str, *operands: Any) -> Any:
        if not versions.has_our_writes(region.graph_module.graph):
            return call(region, identifier, *operands)
        with _after_the_reads_of([x for x in operands if isinstance(x, ir.TensorBox)]):
            results = call(region, identifier, *operands)
        step = next(each for each in reversed(V.graph.operations) if isinstance(each, ir.InvokeSubgraph))
        for name, x in zip(region.graph.graph_input_names, operands, strict=True):
            if name in region.graph.mutated_buffers:
                step.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=x.get_device()), x, step))
        return results

    lowering.lowerings[torch.ops.higher_order.invoke_subgraph] = lower


def _keep_order_in_fused_loops() -> None:
    """On a CPU, older releases forget which write a read follows when they fuse loops of different shapes."""
    recompute = SchedulerNode.recompute_size_and_body

    def with_order(node: Any, *args: Any, **kwargs: Any) -> None:
        added = OrderedSet(read for read in node.read_writes.reads if isinstance(read, (WeakDep, StarDep)))
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(added).rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = with_order  # type: ignore[assignment]


def _keep_reads_out_of_a_second_write() -> None:
    """Older releases fuse a write with a read of other elements, unaware of it if the buffer was written before."""
    is_fusable = Scheduler.fusable_weak_dep

    def under_any_name(scheduler: Any, order: WeakDep, reader: Any, writer: Any) -> bool:
        if not is_fusable(scheduler, order, reader, writer):
            return False
        first_names = scheduler.mutation_real_name
        write = next(each for each in writer.read_writes.writes if each.name == order.mutating_buf)
        reads = [read for read in reader.read_writes.reads if first_names.get(read.name) == first_names[write.name]]
        return all(
            isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size) for read in reads
        )

    Scheduler.fusable_weak_dep = under_any_name  # type: ignore[assignment]


for _mutation in (torch.ops.aten.copy_.default, torch.ops.aten.index_put_.default, inductor_prims._unsafe_index_put_):
    _order_like_ours(_mutation)
_declare_the_writes_of_regions()
if torch.__version__ < "2.14":
    _keep_order_in_fused_loops()
if torch.__version__ < "2.16":
    _keep_reads_out_of_a_second_write()
