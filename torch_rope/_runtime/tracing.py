"""What runs while Dynamo traces a call. Imported only then, since this loads Dynamo.

If a function overwrites an input that shares its storage with another, the compiler merges the two, and writes their
offsets into the program. Dynamo never checks those offsets again, so a step that is given each layer of a pool in turn
would write every layer into the first. So the first few programs are pinned to their offsets by a guard. Dynamo keeps
only a few, so the next is told that the inputs are unrelated, and serves all other layers without our kernel.
Where merging would only lead to a copy, the first program is told so.
"""

from collections.abc import Collection, Sequence

import torch

from shared_specs import __version__
from torch_rope._runtime import compat, dispatch, overlap, places
from torch_rope._runtime.compat import dynamo

_MOST_PINNED = 4  # half of the programs that Dynamo keeps of a function
_REASON = "are overwritten, and share memory in another way than before; pass their whole buffer, and slice it inside"


@torch.compiler.allow_in_graph
def run_text(tensors: list[torch.Tensor], text: str, backend: str, key: str = "") -> list[torch.Tensor]:
    """The first tensor and then the results, because Dynamo wants a tensor back from an op that has none."""
    places.note_only(tensors, key)
    return [tensors[0], *dispatch.run_text(tensors, text, backend)]


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Dynamo runs this, and does not trace it. In torch 2.11 it would trace the answer as always true."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def watch_writes() -> bool:
    dynamo.before_compiling(_prepare_writes)
    return True


def _prepare_writes(graph: torch.fx.GraphModule) -> None:
    """A checkpoint or a nested region is a graph of its own, inside this one."""
    graphs = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    writes, opaque = (
        [call for each in graphs for call in each.graph.find_nodes(op="call_function", target=target)]
        for target in (torch.ops.rope_kernels._run_, run_text)
    )
    overwritten = {dynamo.storage(target) for call in (*writes, *opaque) for target in call.args[0]}
    views = [at for at, x in enumerate(graph.graph.output_node().all_input_nodes) if dynamo.storages(x) & overwritten]
    # The compiler's disk cache knows no offsets, and cannot tell a returned view from a returned clone.
    key = f"{__version__} {_guard_sharing(graph, overwritten)} returns {views}"
    for call in (*writes, *opaque):
        call.update_kwarg("key", key)
    for each in graphs:
        each.recompile()


def _guard_sharing(graph: torch.fx.GraphModule, overwritten: Collection[int | None]) -> str:
    """Keeps the program to inputs that share memory as these do. Returns how that is."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    inputs = [node for node in placeholders if dynamo.storage(node) is not None and dynamo.storage(node) in overwritten]
    if len(inputs) < 2:
        return ""
    examples = list(map(dynamo.real_value, inputs))
    groups = [[examples[at] for at in group] for group in _groups(examples)]
    merged = {node: group for node, group in zip(inputs, groups, strict=True) if len(group) > 1}
    can_pin = dynamo.earlier_programs() < _MOST_PINNED
    apart = [node for node, group in merged.items() if not (can_pin and _is_better_merged(group))]
    if apart and _can_be_apart(*examples) and dynamo.pass_apart(apart):
        dynamo.guard_inputs(inputs, _can_be_apart, _REASON)
        if len(apart) == len(merged):
            return "apart"
    for node in merged:  # Inductor reads a merged input wrongly if its offset is symbolic.
        compat.constant(dynamo.traced_value(node).storage_offset())
    traced = _sharing(*examples)
    dynamo.guard_inputs(inputs, lambda *tensors: _sharing(*tensors) == traced, _REASON)
    return repr(traced)


def _groups(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """For each tensor, the indices of all that have its storage."""
    owners: dict[int, list[int]] = {}
    groups = [owners.setdefault(compat.storage_number(x), []) for x in tensors]
    for at, group in enumerate(groups):
        group.append(at)
    return groups


def _sharing(*tensors: torch.Tensor) -> list[tuple[int, int] | None]:
    """For each tensor that shares its storage: the first that has it, and the tensor's own offset."""
    return [
        (group[0], int(x.storage_offset())) if len(group) > 1 else None
        for x, group in zip(tensors, _groups(tensors), strict=True)
    ]


def _is_better_merged(views: Sequence[torch.Tensor]) -> bool:
    """Inductor copies a base that is not dense. Contiguous views are not merged, and it copies those too."""
    bases = [base for x in views if (base := compat.base(x)) is not x]
    return all(map(overlap.is_dense, bases)) and not all(x.is_contiguous() for x in views)


def _can_be_apart(*tensors: torch.Tensor) -> bool:
    """Whether a write to one can change nothing in another, nor in its gradient."""
    return compat.has_addresses(tensors) and not any(x.requires_grad for x in tensors) and overlap.are_apart(tensors)
