"""Every operation inside PyTorch programs, on views of one pool. The kernels run, on a CPU in the interpreter.

Each program takes a step, and gives a function from the operands of all layers to the results of all.
"""

import io

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_rope
from tests.backends import Torch
from tests.covering import covering
from tests.machine import DEVICE, GPU
from tests.programs import calls
from tests.programs.calls import LAYERS

pytestmark = pytest.mark.torch
BACKEND = Torch("triton")
_FILLER = 0x3C  # A byte of which every float dtype makes a finite number.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def eager(step):
    return lambda layers: [step(*layer) for layer in layers]


def each_layer_compiled(step):
    return eager(torch.compile(step, fullgraph=True, dynamic=False))


def each_layer_compiled_for_any_length(step):
    return eager(torch.compile(step, fullgraph=True, dynamic=True))


def all_layers_compiled(step):
    return torch.compile(eager(step), fullgraph=True)


def cut_again_inside(step):
    compiled = torch.compile(lambda *stacks: step(*[stack[0] for stack in stacks]), fullgraph=True, dynamic=False)
    return eager(lambda *layer: compiled(*[x[None] for x in layer]))


def read_before_and_after(step):
    """What was read before the step is used only after it, which leaves the compiler free to read it late."""

    def doubled(layer):
        return [x.detach().float() * 2 for x in layer]

    def changes(before, layer):
        return [old - new for old, new in zip(before, doubled(layer), strict=True)]

    @torch.compile(fullgraph=True)
    def compiled(*layer):
        before = doubled(layer)
        return step(*layer), changes(before, layer)

    def run(*layer):
        before = doubled(layer)
        outs, changed = compiled(*layer)
        torch.testing.assert_close(changed, changes(before, layer), equal_nan=True)
        return outs

    return eager(run)


def checkpointed(step):
    def run(*layer):
        return checkpoint(step, *layer, use_reentrant=False) if layer[0].requires_grad else step(*layer)

    return all_layers_compiled(run)


def reduced_overhead(step):
    compiled = torch.compile(eager(step), fullgraph=True, mode="reduce-overhead")

    def run(layers):
        for _ in range(2):  # The first call warms up, and the second records.
            torch.compiler.cudagraph_mark_step_begin()
            compiled([[x.detach().clone().requires_grad_(x.requires_grad) for x in layer] for layer in layers])
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(layers)

    return run


PROGRAMS = [
    eager,
    each_layer_compiled,
    each_layer_compiled_for_any_length,
    all_layers_compiled,
    checkpointed,
    cut_again_inside,
    read_before_and_after,
]


def flat(layers):
    return [x for layer in layers for x in layer]


def pooled(layers, random):
    """The same values as views of one buffer for each dtype, with gaps between them. Then those buffers."""
    starts, ends = [], {}
    for x in flat(layers):
        starts.append(ends.get(x.dtype, 0) + int(random.choice([0, 1, 16])))
        ends[x.dtype] = starts[-1] + x.numel()
    pools = {
        dtype: torch.full([(end + 16) * dtype.itemsize], _FILLER, dtype=torch.uint8, device=DEVICE).view(dtype).clone()
        for dtype, end in ends.items()
    }
    rest = iter(starts)
    views = [[pools[x.dtype][next(rest) :][: x.numel()].view(x.shape).copy_(x) for x in layer] for layer in layers]
    return views, list(pools.values())


def both_ways(call, layers, program=eager, backend="triton"):
    """For each layer, its results and then its gradients."""
    count = len(call.variables) * call.backward
    layers = [[x.detach().requires_grad_() if at < count else x for at, x in enumerate(layer)] for layer in layers]
    found = program(lambda *layer: list(call.run(torch_rope, *layer, backend=backend)))(layers)
    if not call.backward:
        return found
    outs = flat(found)
    grads = torch.autograd.grad(outs, [x for layer in layers for x in layer[:count]], [out.detach() for out in outs])
    return [[*each, *grads[at * count :][:count]] for at, each in enumerate(found)]


def check(drawn, tokens, run):
    """`run` takes the layers' operands to their results. No byte between the operands may change."""
    call, seed = drawn.call, drawn.random.integers(2**32)
    (views, pools), (plain, plain_pools) = (
        pooled(drawn.layers(BACKEND, tokens), np.random.default_rng(seed)) for _ in range(2)
    )
    copies = [[x.clone() for x in layer] for layer in plain]
    wanted = both_ways(call, copies)
    if GPU:
        (portable,) = both_ways(call, [[x.clone() for x in plain[0]]], backend="torch")
        calls.assert_near_portable(BACKEND, call, wanted[0], portable)
    for view, copy in zip(flat(plain), flat(copies), strict=True):
        view.copy_(copy)
    for got, want in zip(run(views), wanted, strict=True):
        calls.assert_same(BACKEND, got, want, call.slack)
    calls.assert_same(BACKEND, pools, plain_pools, call.slack * (not call.backward))


@pytest.mark.slow
@pytest.mark.at_most(3)
@covering(name=calls.OPERATIONS | calls.IN_PLACE, program=PROGRAMS + [reduced_overhead] * GPU, seed=calls.SEEDS[:1])
def test_a_program_gives_what_single_calls_give(name, program, seed):
    drawn = calls.draw(name, program.__name__, seed)
    tokens = [drawn.tokens + layer * (program is each_layer_compiled_for_any_length) for layer in range(LAYERS)]
    check(drawn, tokens, lambda layers: both_ways(drawn.call, layers, program))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", calls.OPERATIONS | calls.IN_PLACE)
def test_a_saved_export_compiles_as_one_graph(name, backend):
    drawn = calls.draw(name, "export", calls.SEEDS[0])

    class Step(torch.nn.Module):
        def forward(self, *layer):
            return list(drawn.call.run(torch_rope, *layer, backend=backend))

    first, got, *_ = ([x.clone() for x in layer] for layer in drawn.layers(BACKEND, None))
    wanted = [x.clone() for x in got]
    torch.export.save(torch.export.export(Step(), tuple(first)), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    found = torch.compile(program, fullgraph=True, backend="aot_eager")(*got)
    calls.assert_same(BACKEND, [*found, *got], [*Step()(*wanted), *wanted], drawn.call.slack)


@pytest.mark.gpu
@covering(name=calls.OPERATIONS | calls.IN_PLACE, seed=calls.SEEDS)
def test_a_cuda_graph_replays_on_new_values(name, seed):
    drawn = calls.draw(name, "graph", seed)

    def replayed(layers):
        values = [[x.clone() for x in layer] for layer in layers]
        for x in flat(layers):
            x.copy_(x.flip(0) if x.itemsize > 1 else torch.zeros_like(x))
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            both_ways(drawn.call, layers)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = both_ways(drawn.call, layers)
        for x, value in zip(flat(layers), flat(values), strict=True):
            x.copy_(value)
        graph.replay()
        return found

    check(drawn, None, replayed)
