"""Sizes that overflow 32-bit offsets or a grid dimension."""

import numpy as np
import pytest

from shared_specs import RopeSpec, reference
from tests.backends import Torch, assert_promise, check_backward, check_forward, kernels, noise

pytestmark = pytest.mark.gpu


@kernels
@pytest.mark.parametrize("shape", [(1, 589_824, 1, 16), (65_536, 1, 2, 16), (70_000, 2, 1, 16)])
def test_more_tokens_or_rows_than_a_grid_dimension(backend, shape):
    positions = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape[:2])
    check_forward(backend, [noise(*shape)], RopeSpec(16), positions, "bfloat16")
    check_backward(backend, [noise(*shape)], RopeSpec(16), positions, "bfloat16")


@kernels
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_more_than_2_to_the_31_elements(backend, layout):
    tokens, spec, axis = 524_289, RopeSpec(128), layout.index("s")
    one = noise(1, 1, 32, 128) if layout == "bshd" else noise(1, 32, 1, 128)
    shape, positions = (*one.shape[:axis], tokens, *one.shape[axis + 1 :]), backend.array(np.arange(tokens), "int32")
    options = {"layout": layout, "backend": backend.name}
    if isinstance(backend, Torch):
        x = backend.array(one, "bfloat16").expand(shape).contiguous()
    else:
        x = backend.array(one, "bfloat16").repeat(tokens, axis)

    def check(out, inverse):
        for token in (0, tokens // 2, tokens - 1):
            got = backend.numpy(out[(slice(None),) * axis + (slice(token, token + 1),)])
            want = reference.apply(one, spec, [token], layout=layout, inverse=inverse)
            assert_promise([got], [want], spec, "bfloat16")

    check(backend.package.apply(x, spec, positions, **options), inverse=False)
    _, (gradient,) = backend.outputs_and_gradients(
        lambda xs: backend.package.apply(xs, spec, positions, **options), [x], [x]
    )
    check(gradient, inverse=True)
