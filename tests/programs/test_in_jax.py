"""Every operation inside JAX programs, where XLA is free to move its buffers. On a CPU they run on XLA alone.

Each program takes a step, and its operands stacked over layers. It gives the step's results, stacked likewise.
"""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.backends import Jax
from tests.covering import covering
from tests.machine import GPU
from tests.programs import calls
from tests.programs.calls import LAYERS

pytestmark = pytest.mark.jax
BACKEND = Jax("pallas" if GPU else "xla")


def _layer(stacks, at):
    return [stack[at] for stack in stacks]


def _homes(step, stacks):
    """For each result, an operand's stack that it can overwrite, as a cache does its own; or else new zeros."""
    free, homes = list(range(len(stacks)))[::-1], []
    for out in reversed(jax.eval_shape(step, *_layer(stacks, 0))):
        fits = [at for at in free if (stacks[at].shape[1:], stacks[at].dtype) == (out.shape, out.dtype)]
        homes.append(free.pop(free.index(fits[0])) if fits else jnp.zeros((LAYERS, *out.shape), out.dtype))
    return homes[::-1]


def _in_place(step, stacks, loop):
    """`loop` takes a body of the layer's number and the state, and the first state."""
    homes = _homes(step, stacks)
    state = [*stacks, *[home for home in homes if not isinstance(home, int)]]
    others = iter(range(len(stacks), len(state)))
    places = [home if isinstance(home, int) else next(others) for home in homes]

    def body(at, state):
        state = list(state)
        for place, out in zip(places, step(*_layer(state[: len(stacks)], at)), strict=True):
            state[place] = state[place].at[at].set(out)
        return state

    state = loop(body, state)
    return [state[place] for place in places]


def scan_from_inputs_to_outputs(step, stacks):
    return lax.scan(lambda _, layer: (None, step(*layer)), None, stacks)[1]


def scan_with_operands_as_its_carry(step, stacks):
    later = [jnp.roll(stack, -1, 0) for stack in stacks]
    return lax.scan(lambda layer, following: (following, step(*layer)), _layer(stacks, 0), later)[1]


def fori_loop_over_stacks(step, stacks):
    return _in_place(step, stacks, lambda body, state: lax.fori_loop(0, LAYERS, body, state))


def unrolled_updates(step, stacks):
    def unrolled(body, state):
        for at in range(LAYERS):
            state = body(at, state)
        return state

    return _in_place(step, stacks, unrolled)


def cond_in_scan(step, stacks):
    def body(at, layer):
        return at + 1, lax.cond(at % 2 == 0, step, lambda *layer: step(*map(lax.optimization_barrier, layer)), *layer)

    return lax.scan(body, 0, stacks)[1]


def checkpoint_in_scan(step, stacks):
    return scan_from_inputs_to_outputs(jax.checkpoint(step), stacks)


def vmap(step, stacks):
    return jax.vmap(step)(*stacks)


def slices_of_flat_arrays(step, stacks):
    """Each operand and each result lies at an odd offset in a larger array."""
    flats = [jnp.concatenate([stack.ravel()[:3], stack.ravel()]) for stack in stacks]
    flats, found = lax.optimization_barrier(flats), []
    for at in range(LAYERS):
        pairs = zip(flats, _layer(stacks, 0), strict=True)
        found.append(step(*[flat[3 + at * x.size :][: x.size].reshape(x.shape) for flat, x in pairs]))
    joined = [jnp.concatenate([outs[0].ravel()[:1], *map(jnp.ravel, outs)]) for outs in zip(*found, strict=True)]
    pairs = zip(lax.optimization_barrier(joined), found[0], strict=True)
    return [flat[1:].reshape(LAYERS, *out.shape) for flat, out in pairs]


PROGRAMS = [
    scan_from_inputs_to_outputs,
    scan_with_operands_as_its_carry,
    fori_loop_over_stacks,
    unrolled_updates,
    cond_in_scan,
    checkpoint_in_scan,
    vmap,
    slices_of_flat_arrays,
]


def both_ways(call, backend):
    return lambda *arrays: call.both_ways(backend, arrays, lambda out, _: out)


def inside(program, call):
    def run(on, *stacks, backend):
        return program(lambda *layer: list(call.run(on, *layer, backend=backend)), list(stacks))

    return dataclasses.replace(call, run=run)


@covering(name=calls.OPERATIONS, program=PROGRAMS, seed=calls.SEEDS)
@jax.default_matmul_precision("highest")
def test_a_program_gives_what_single_calls_give(name, program, seed):
    """Half of the calls donate their operands, and the others must find them unchanged."""
    drawn = calls.draw(name, program.__name__, seed)
    call, layers, alone = drawn.call, drawn.layers(BACKEND), jax.jit(both_ways(drawn.call, BACKEND))
    wanted = [alone(*layer) for layer in layers]
    if GPU:
        calls.assert_near_portable(BACKEND, call, wanted[0], jax.jit(both_ways(call, Jax("xla")))(*layers[0]))

    stacks = [jnp.stack(each) for each in zip(*layers, strict=True)]
    donates = (seed + PROGRAMS.index(program)) % 2 == 0
    whole = both_ways(inside(program, call), BACKEND)
    found = jax.jit(whole, donate_argnums=range(len(stacks)) if donates else ())(*stacks)
    for at in range(LAYERS):
        calls.assert_same(BACKEND, _layer(found, at), wanted[at], call.slack * call.backward)
        if not donates:
            calls.assert_same(BACKEND, _layer(stacks, at), layers[at])
