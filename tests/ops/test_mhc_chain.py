"""mHC across layers, in both frameworks."""

import dataclasses

import numpy as np
import pytest

from shared_specs import MhcSpec, reference
from tests.backends import backends, frameworks, kernels, noise
from tests.machine import GPU
from tests.ops.test_mhc import ODD, TOLERANCES, both_ways, check, parameters

SHIFTED = MhcSpec(iterations=3, shifted=True)
CHAINS = {  # the shape of the streams, their dtype, the spec, and whether there is a norm
    "DeepSeek-V4": ((1100 if GPU else 19, 4, 4096 if GPU else 96), "bfloat16", MhcSpec.deepseek_v4(), True),
    "Megatron": ((2, 3, 2, 600 if GPU else 40), "float32", MhcSpec.megatron(), False),
    "Liger": ((5, 3, 7), "float16", MhcSpec.liger(), True),
    "shifted": ((37 if GPU else 3, 2, 33), "float32", SHIFTED, True),
    "8 streams": ((70 if GPU else 2, 8, 32), "bfloat16", ODD, True),
    "1 stream": ((1, 5), "float32", dataclasses.replace(ODD, shifted=True), False),
}


def operands(shape):
    """The streams, a layer's factors, the parameters and a gain."""
    return [noise(*shape), noise(*shape[:-2], shape[-1], seed=5) / 4, *parameters(shape), noise(shape[-1], seed=6) / 2]


def chain(spec, norm=True):
    def call(on, x, other, weight, alpha, bias, gain, **options):
        rest = {"gain": gain if norm else None, "eps": 0.25, **options}
        line, carry = on.mhc.enter(x, weight, alpha, bias, spec, **rest)
        line, carry = on.mhc.advance(carry, line * other, weight, -alpha, bias, spec, **rest)
        streams = on.mhc.leave(carry, line * other, **options)
        head = on.mhc.aggregate(streams, carry.h_pre, **options)
        return [streams, head if norm else head + 0 * gain.sum()]

    return call


@pytest.mark.covering
@backends
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_and_its_gradients(backend, name):
    shape, dtype, spec, norm = CHAINS[name]
    tolerance = TOLERANCES[dtype]
    check(
        backend, chain(spec, norm), operands(shape), [dtype, dtype, *["float32"] * 4, dtype], tolerance, 2 * tolerance
    )


@pytest.mark.exhaustive
@kernels
@pytest.mark.parametrize("width", [8200, 9 * 1024])
def test_a_token_that_is_wider_than_a_block(backend, width):
    check(backend, chain(MhcSpec(iterations=2)), operands((1, 2, width)), ["float32"] * 7, 1e-4, 2e-4)


def test_the_reference_advances_by_leaving_and_entering():
    x, branch, *rest, gain = operands((3, 4, 8))
    carry = reference.mhc.enter(x, *rest)[1]
    streams = reference.mhc.hyper_connect(x, lambda _: branch, *rest)
    line = reference.mhc.aggregate(streams, reference.mhc.coefficients(streams, *rest)[0])
    normalised = gain * line / np.sqrt(np.mean(line**2, -1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(reference.mhc.advance(carry, branch, *rest, gain=gain)[0], normalised)


@frameworks
def test_a_shifted_layer_is_gathered_by_the_mapping_before(backend):
    x, branch, *rest, _ = map(backend.array, operands((3, 4, 8)))
    mhc = backend.package.mhc
    first, carry = mhc.enter(x, *rest, SHIFTED, backend=backend.name)
    second, after = mhc.advance(carry, branch, *rest, SHIFTED, backend=backend.name)
    np.testing.assert_array_equal(backend.numpy(first), backend.numpy(x)[:, 0])
    wanted = reference.mhc.aggregate(backend.numpy(after.streams), backend.numpy(carry.h_pre))
    np.testing.assert_allclose(backend.numpy(second), wanted, atol=1e-5)


@backends
def test_a_carry_may_be_used_twice_read_and_changed(backend):
    spec = MhcSpec(iterations=2)

    def call(on, x, other, weight, alpha, bias, gain, **options):
        line, carry = on.mhc.enter(x, weight, alpha, bias, spec, gain=gain, **options)
        doubled = carry._replace(streams=2 * carry.streams)
        after = on.mhc.advance(doubled, line, weight, alpha, bias, spec, gain=gain, **options)[1]
        return [on.mhc.leave(carry, line, **options), on.mhc.leave(carry, other, **options), *after]

    check(backend, call, operands((3, 2, 8)), ["float32"] * 7, 5e-5, 1e-4)


@pytest.mark.gpu
@kernels
@pytest.mark.parametrize(("width", "dtype"), [(4096, "bfloat16"), (7168, "bfloat16"), (1000, "float32")])
def test_a_token_has_the_same_bits_in_any_batch(backend, width, dtype):
    """The interpreters leave the order of a product's sums to a CPU's library, where it does depend on the batch."""
    counts = 2500, 130, 7, 1
    x, other, *rest, gain = operands((counts[0], 4, width))
    mhc, spec = backend.package.mhc, MhcSpec()
    rest, options = [*map(backend.array, rest), spec], {"backend": backend.name}

    def last_token(count):
        streams, factors = (backend.array(each[-count:] / np.float32(3), dtype) for each in (x, other))
        line, first = mhc.enter(streams, *rest, gain=backend.array(gain), **options)
        line, carry = mhc.advance(first, line * factors, *rest, gain=backend.array(gain), **options)
        outs = [line, *first, *carry, mhc.leave(carry, line, **options), *mhc.coefficients(streams, *rest, **options)]
        return [backend.numpy(out[-1]) for out in outs]

    wanted = last_token(counts[0])
    for count in counts[1:]:
        np.testing.assert_equal(last_token(count), wanted, f"{count} tokens")


@pytest.mark.gpu
@kernels
def test_gradients_repeat_bit_for_bit(backend):
    shape, dtype, spec, _ = CHAINS["DeepSeek-V4"]
    given = chain(spec), operands(shape), [dtype, dtype, *["float32"] * 4, dtype]
    np.testing.assert_equal(both_ways(backend, *given), both_ways(backend, *given))


@backends
def test_no_tokens_give_zero_gradients(backend):
    (out, _), _, found = both_ways(backend, chain(SHIFTED), operands((2, 0, 4, 8)), ["float32"] * 7)
    assert out.shape == (2, 0, 4, 8)
    assert not any(grad.any() for grad in found)


@frameworks
def test_a_branch_may_have_another_dtype(backend):
    x, branch, *rest, _ = operands((3, 4, 8))
    carry = backend.package.mhc.enter(*map(backend.array, (x, *rest)))[1]
    line, _ = backend.package.mhc.advance(carry, backend.array(branch, "bfloat16"), *map(backend.array, rest))
    wanted = reference.mhc.advance(reference.mhc.enter(x, *rest)[1], branch, *rest)[0]
    np.testing.assert_allclose(backend.numpy(line), wanted, atol=1e-3)


@frameworks
def test_a_carry_that_does_not_fit_its_call_raises(backend):
    x, branch, *rest, gain = map(backend.array, operands((3, 4, 8)))
    mhc = backend.package.mhc
    carry, shifted = mhc.enter(x, *rest)[1], mhc.enter(x, *rest, SHIFTED)[1]
    narrow = backend.array(backend.numpy(carry.h_res), "bfloat16")
    for error, message, call in [
        (ValueError, "made with shifted=False", lambda: mhc.advance(carry, branch, *rest, SHIFTED)),
        (ValueError, "made with shifted=True", lambda: mhc.advance(shifted, branch, *rest)),
        (ValueError, r"branch has shape \(2, 8\), but carry.streams", lambda: mhc.leave(carry, branch[:2])),
        (ValueError, "carry.h_post has shape", lambda: mhc.leave(carry._replace(h_post=carry.h_post[:2]), branch)),
        (TypeError, "carry.h_res is bfloat16", lambda: mhc.advance(carry._replace(h_res=narrow), branch, *rest)),
        (TypeError, "must come from mhc.enter", lambda: mhc.leave(tuple(carry), branch)),
        (ValueError, "gain has shape", lambda: mhc.advance(carry, branch, *rest, gain=gain[:4])),
        (ValueError, "eps must be positive", lambda: mhc.enter(x, *rest, gain=gain, eps=0)),
        (ValueError, "use mhc.enter", lambda: mhc.hyper_connect(x, abs, *rest, SHIFTED)),
    ]:
        with pytest.raises(error, match=message):
            call()
