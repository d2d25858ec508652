"""Chains of mHC layers as modules, and inside the programs that a carry has to cross."""

import io

import numpy as np
import pytest

from shared_specs import MhcSpec, reference
from tests.backends import Jax, Torch, noise
from tests.machine import DEVICE
from tests.ops.test_mhc_chain import SHIFTED, operands

SPEC = MhcSpec(iterations=2)
X = noise(3, 2, 8)


def torch_blocks(spec, **options):
    import torch

    from torch_rope.nn import HyperConnection

    blocks = [HyperConnection(torch.nn.Tanh(), 2, 8, spec, norm=bool(at), **options).to(DEVICE) for at in range(3)]
    for block in blocks:
        torch.nn.init.ones_(block.alpha)
    return blocks


def jax_blocks(spec):
    import jax.numpy as jnp
    from flax import nnx

    from jax_rope.nnx import HyperConnection

    return [HyperConnection(jnp.tanh, 2, 8, spec, norm=bool(at), rngs=nnx.Rngs(at)) for at in range(3)]


@pytest.mark.torch
def test_a_torch_stack_is_its_blocks_in_turn_and_runs_their_hooks():
    import torch

    from torch_rope.nn import HyperStack

    blocks, x = torch_blocks(SPEC), Torch("torch").array(X)
    stack, in_turn = HyperStack(blocks), torch.nn.Sequential(*blocks)
    assert list(stack.state_dict()) == list(in_turn.state_dict())
    for _ in range(2):
        found, wanted = (
            [out := each(x), *torch.autograd.grad(out.sum(), each.parameters())] for each in (stack, in_turn)
        )
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
        blocks[1].register_forward_hook(lambda module, args, out: out * args[0])


@pytest.mark.jax
@pytest.mark.flax
def test_a_flax_stack_is_its_blocks_in_turn():
    from flax import nnx

    from jax_rope.nnx import HyperStack

    stack, in_turn = HyperStack(blocks := jax_blocks(SPEC)), nnx.Sequential(*blocks)
    assert [path for path, _ in nnx.state(stack).flat_state()] == [path for path, _ in nnx.state(in_turn).flat_state()]
    np.testing.assert_allclose(stack(X), in_turn(X), atol=1e-4)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(Torch("torch"), marks=pytest.mark.torch, id="torch"),
        pytest.param(Jax("xla"), marks=[pytest.mark.jax, pytest.mark.flax], id="xla"),
    ],
)
def test_a_shifted_stack_can_end_with_its_last_h_pre(backend):
    is_torch = isinstance(backend, Torch)
    modules, make = (backend.package.nn, torch_blocks) if is_torch else (backend.package.nnx, jax_blocks)
    blocks, carry, branch = make(SHIFTED), None, None
    for block in blocks:
        rest = [backend.numpy(each[...]) for each in (block.weight, block.alpha, block.bias)]
        step, before = (reference.mhc.enter, [X]) if carry is None else (reference.mhc.advance, [carry, branch])
        line, carry = step(*before, *rest, SHIFTED, gain=np.ones(8) if block.norm else None)
        branch = np.tanh(line)
    wanted = reference.mhc.aggregate(reference.mhc.leave(carry, branch), carry.h_pre)
    found = modules.HyperStack(blocks, gather=True)(backend.array(X))
    np.testing.assert_allclose(backend.numpy(found), wanted, atol=1e-3)

    with pytest.raises(ValueError, match="must agree"):
        modules.HyperStack([blocks[0], make(SPEC)[0]])
    with pytest.raises(ValueError, match="needs blocks with shifted=True"):
        modules.HyperStack(make(SPEC), gather=True)
    with pytest.raises(ValueError, match="or a HyperStack"):
        blocks[1](backend.array(X))


def torch_layer(carry, line, weight, alpha, bias, gain):
    from torch_rope import mhc

    return mhc.advance(carry, line.sin(), weight, alpha, bias, SPEC, gain=gain, backend="triton")


@pytest.mark.torch
@pytest.mark.parametrize("way", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_torch_carry_crosses_single_layers(way):
    import torch
    from torch.utils.checkpoint import checkpoint

    from torch_rope import mhc

    x, _, *rest = [Torch("triton").array(each).requires_grad_() for each in operands(X.shape)]

    def run(layer):
        line, carry = mhc.enter(x, *rest[:3], SPEC, backend="triton")
        for _ in range(2):
            line, carry = layer(carry, line, *rest)
        out = mhc.leave(carry, line, backend="triton")
        return out, torch.autograd.grad(out.sum(), [x, *rest])

    def checkpointed(*given):
        return checkpoint(torch_layer, *given, use_reentrant=False)

    layer = torch.compile(torch_layer, fullgraph=True) if way == "compiled" else checkpointed
    torch.testing.assert_close(run(layer), run(torch_layer), atol=1e-4, rtol=1e-4)


@pytest.mark.torch
def test_an_exported_torch_stage_takes_a_carry_and_gives_one():
    import torch

    from torch_rope import mhc

    class Stage(torch.nn.Module):
        forward = staticmethod(torch_layer)

    x, branch, *rest = map(Torch("triton").array, operands(X.shape))
    given, file = (mhc.enter(x, *rest[:3], SPEC)[1], branch, *rest), io.BytesIO()
    program = torch.export.export(Stage(), given)
    program.example_inputs = None
    torch.export.save(program, file)
    torch.testing.assert_close(torch.export.load(file).module()(*given), torch_layer(*given))


@pytest.mark.jax
def test_a_jax_carry_crosses_a_scan_with_checkpoints_and_an_export():
    import jax
    import jax.numpy as jnp

    from jax_rope import mhc

    def run(loop, x, weight, alpha, bias, gain):
        def layer(state, alpha):
            return mhc.advance(state[1], jnp.sin(state[0]), weight, alpha, bias, SHIFTED, gain=gain), None

        line, carry = loop(layer, mhc.enter(x, weight, alpha, bias, SHIFTED), jnp.stack([alpha, -alpha]))
        return mhc.leave(carry, line).sum()

    def scanned(layer, state, alphas):
        return jax.lax.scan(jax.checkpoint(layer), state, alphas)[0]

    def unrolled(layer, state, alphas):
        return layer(layer(state, alphas[0])[0], alphas[1])[0]

    x, branch, *rest = operands(X.shape)
    found, wanted = (
        jax.jit(jax.grad(run, range(1, 6)), static_argnums=0)(loop, x, *rest) for loop in (scanned, unrolled)
    )
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-4)

    carry = mhc.enter(x, *rest[:3], SHIFTED)[1]
    leave = jax.jit(lambda carry, branch: mhc.leave(carry, branch, backend="xla"))
    stored = jax.export.deserialize(jax.export.export(leave)(carry, branch).serialize())
    np.testing.assert_allclose(stored.call(carry, branch), leave(carry, branch))
