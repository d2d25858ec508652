"""The private APIs of Dynamo, by which the graph that it is tracing is read and changed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_rope._runtime import compat


def _translator() -> Any:
    return InstructionTranslator.current_tx()


def before_compiling(edit: Callable[[torch.fx.GraphModule], None]) -> None:
    """Has Dynamo call `edit` once on the graph that it is tracing, when that is complete."""
    output = _translator().output
    if edit not in output.register_finalizer_fns:
        output.add_graph_finalizer(edit)


def traced_value(node: Any) -> Any:
    """The fake tensor of a node of Dynamo's graph."""
    return node.meta.get("example_value")


def storage(node: Any) -> int | None:
    """A number that only the aliases of this node share."""
    value = traced_value(node)
    value = value[0] if isinstance(value, (tuple, list)) and value else value  # as from `split`
    return compat.storage_number(value) if isinstance(value, torch.Tensor) else None


def storages(node: Any) -> set[int | None]:
    """Its own, and those of the tensors that it holds."""
    return {storage(node), *(compat.storage_number(x) for x in compat.parts(traced_value(node)) if torch.is_tensor(x))}


def _tracers() -> Iterator[Any]:
    """One for each graph that is being traced, from the innermost."""
    tracer = _translator().output.current_tracer
    while tracer is not None:
        yield tracer
        tracer = tracer.parent


def _tracer_of(graph: torch.fx.Graph) -> Any:
    return next(tracer for tracer in _tracers() if tracer.graph is graph)


def last_call(operator: Any) -> Any:
    return next(node for node in reversed(next(_tracers()).graph.nodes) if node.target is operator)


def _first_with_value(graph: torch.fx.Graph, like: torch.fx.Node) -> torch.fx.Node | None:
    return next((node for node in graph.nodes if traced_value(node) is traced_value(like)), None)


def passed_as(placeholder: torch.fx.Node) -> torch.fx.Node | None:
    """The same tensor in the graph around this one, if there is one."""
    outer = _tracer_of(placeholder.graph).parent
    return outer and _first_with_value(outer.graph, placeholder)


def in_current_graph(node: torch.fx.Node) -> torch.fx.Node:
    """A tensor of an outer graph becomes an input, as it does in a closure."""
    tracer = next(_tracers())
    found = _first_with_value(tracer.graph, node)
    return found or tracer.maybe_lift_tracked_freevar_to_input(torch.fx.Proxy(node, _tracer_of(node.graph))).node


def is_region(graph: torch.fx.Graph) -> bool:
    """Whether the compiler keeps this graph apart, and rebuilds the views that it overwrites, as for `cond`."""
    inherited = torch._ops.HigherOrderOperator.gen_schema
    return getattr(type(_tracer_of(graph).source_target), "gen_schema", inherited) is not inherited


def is_nested_region(graph: torch.fx.Graph) -> bool:
    return _tracer_of(graph).source_target is torch.ops.higher_order.invoke_subgraph


def computed_before(node: torch.fx.Node, numbers: Sequence[Any]) -> list[Any] | None:
    """Numbers that may be symbolic, as arguments for this node. None if the graph lacks one of their symbols."""
    formulas = [number.node.expr for number in numbers if isinstance(number, torch.SymInt)]
    if not formulas:
        return list(numbers)
    tracer = torch.fx.proxy.GraphAppendingTracer(node.graph)
    known = {
        value.node.expr: torch.fx.Proxy(earlier, tracer)
        for earlier in node.graph.nodes
        if earlier < node and isinstance(value := traced_value(earlier), torch.SymInt)
    }
    if any(formula.free_symbols - known.keys() for formula in formulas):
        return None
    with node.graph.inserting_before(node):
        return [
            tracer.create_arg(sympy_interp(PythonReferenceAnalysis, known, number.node.expr))
            if isinstance(number, torch.SymInt)
            else number
            for number in numbers
        ]


def guard_inputs(inputs: Sequence[torch.fx.Node], holds: Callable[..., bool], otherwise: str) -> None:
    """Has Dynamo run this graph only on inputs of which `holds` is true. Its logs give `otherwise` as the reason."""
    sources = [node.meta["grapharg"].source for node in inputs]

    def build(builder: Any, _: Any) -> None:
        names = ", ".join([source.name for source in sources])
        scope = {**_get_closure_vars(), "rope_kernels_guard": holds}
        builder.add_python_lambda_leaf_guard_to_root([f"rope_kernels_guard({names})"], [f"{names} {otherwise}"], scope)

    install_guard(sources[0].make_guard(build))


def real_value(node: torch.fx.Node) -> Any:
    """The tensor that an input of Dynamo's graph has in the call being traced."""
    return node.meta["grapharg"].example


def earlier_programs() -> int:
    """How often Dynamo has compiled the function that it is tracing."""
    compile_id: Any = torch._guards.CompileContext.current_compile_id()
    return compile_id.frame_compile_id or 0


def pass_apart(inputs: Sequence[torch.fx.Node]) -> bool:
    """Shows the compiler each input in a storage of its own, over the same memory. False if that has no effect."""
    output = _translator().output
    for node in inputs:
        argument, x = node.meta["grapharg"], real_value(node)
        twin = x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
        output.tracing_context.tensor_to_context[twin] = output.tracing_context.tensor_to_context[x]
        argument._example = argument.example_strong_ref = twin
    return {id(real_value(node)) for node in inputs} <= set(map(id, output.example_inputs()))
