"""Head counts, lengths and widths that Pallas's blocks do not cut evenly."""

import math
from unittest import mock

import jax
import pytest
from jaxlib.mlir.dialects import nvvm

import jax_rope
from jax_rope._kernels import rotate, walk
from jax_rope._kernels.tiling import Tuning, choose_tiling
from shared_specs import RopeSpec
from shared_specs._rotation import PAIRINGS, decode
from shared_specs._testing.cases import Case
from tests.backends import Jax, check_backward, check_forward
from tests.jax_side.test_core import KERNEL, kernels_in_gradient, lower_for_cuda

SPEC = RopeSpec(24, axes=[pair % 3 for pair in range(12)])
TUNING = Tuning.of(decode(SPEC._keys[0]))


@pytest.fixture
def folds():
    """The set of the folds so far."""
    seen = set()

    def choose(*arguments):
        tiling = choose_tiling(*arguments)
        seen.add(tiling.folded)
        return tiling

    jax.clear_caches()
    with mock.patch.object(rotate, "choose_tiling", choose):
        yield seen
    jax.clear_caches()


@pytest.mark.parametrize(
    ("layout", "per_batch", "expected"),
    [
        ("bhsd", False, {(8, 1), (2, 1)}),
        ("bhsd", True, {(4, 1), (1, 1)}),
        ("bshd", False, {(1, 1), (1, 3)}),
        ("bshd", True, {(1, 1), (1, 3)}),
    ],
)
def test_heads_that_count_as_tokens_keep_their_positions(folds, layout, per_batch, expected):
    case = Case("folds", SPEC, ((4, 24), (3, 24)), layout, length=5, per_batch=per_batch, position_dtype="float32")
    xs, positions = case.inputs()
    check_forward(Jax(KERNEL), xs, SPEC, positions, "bfloat16", layout=layout)
    check_backward(Jax(KERNEL), xs, SPEC, positions, "bfloat16", layout=layout)
    assert folds == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "heads", "length"), [("bhsd", 16, 3), ("bshd", 5, 1001)])
def test_large_arrays_that_fold(layout, heads, length):
    batch = 2**24 // (heads * length * 144) + 1
    xs, positions = Case("folds", RopeSpec(72), ((heads, 72),), layout, batch, length).inputs()
    check_forward(Jax("pallas"), xs, RopeSpec(72), positions, "bfloat16", layout=layout)


@pytest.mark.mosaic
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(("layout", "dtype"), [("bhsd", "bfloat16"), ("bshd", "float16"), ("sbhd", "float32")])
def test_large_arrays_of_awkward_heads_lower(layout, dtype, pairing):
    case = Case("large", RopeSpec(72, pairing=pairing), ((14, 72), (5, 72)), layout, batch=9999, length=3)
    assert kernels_in_gradient(case, dtype) == 2


@pytest.mark.mosaic
@pytest.mark.parametrize("position_dtype", ["int32", "float32"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_heads_that_count_as_tokens_read_positions_that_nothing_has_repeated(folds, layout, position_dtype):
    case = Case("folds", RopeSpec(72), ((3, 72),), layout, batch=4, length=5, per_batch=False)
    x, positions = jax.ShapeDtypeStruct(case.shapes()[0], "bfloat16"), jax.ShapeDtypeStruct((5,), position_dtype)
    text = lower_for_cuda(lambda x, at: jax_rope.apply(x, case.spec, at, layout=layout), x, positions)
    (call,) = (line for line in text.splitlines() if "@mosaic_gpu_v2" in line)
    assert folds == {(4, 1) if layout == "bhsd" else (1, 3)}
    assert "tensor<1x5xi32>" in call


@pytest.mark.mosaic
def test_more_than_2_to_the_31_heads_lower():
    case = Case("many", RopeSpec(2), ((65, 2),), batch=1, length=2**25)
    assert kernels_in_gradient(case, "bfloat16") == 2


@pytest.mark.mosaic
@pytest.mark.parametrize("length", [1, 37])
@pytest.mark.parametrize("pairing", ["half", "adjacent_to_half"])
@pytest.mark.parametrize(("rotary_dim", "width"), [(20, 80), (28, 40), (72, 72)])
def test_staged_stores_are_aligned(rotary_dim, width, pairing, length):
    """Only a GPU faults on a vector out of line, or on `stmatrix` with rows that do not lie on 16 bytes."""
    case = Case("staged", RopeSpec(rotary_dim, pairing=pairing), ((4, width), (1, width)), length=length)
    jax.clear_caches()
    with (
        mock.patch.object(nvvm, "stmatrix", wraps=nvvm.stmatrix) as stmatrix,
        mock.patch.object(walk.Block, "store_staged", autospec=True, side_effect=walk.Block.store_staged) as store,
    ):
        kernels_in_gradient(case, "bfloat16")
    assert {piece.first % piece.tile.per_vector for call in store.call_args_list for piece in call.args[2]} == {0}
    assert not stmatrix.called


@pytest.mark.parametrize("width", [64, 72, 80, 96, 128, 192])
def test_no_head_count_leaves_threads_without_rows_of_their_own(width):
    """A warpgroup shares out only the factors of two in a block's rows."""
    for heads in range(1, 129):
        rows = math.prod(choose_tiling((1, 2**18, heads, width), (1, 2**18, 1), 2, False, TUNING).block)
        assert rows.bit_count() == 1
        assert 4096 <= rows * width * 2 < 8192


@pytest.mark.parametrize(("rotary_dim", "width"), [(20, 80), (12, 64), (10, 80)])
def test_a_short_last_run_of_pairs_gets_more_rows(rotary_dim, width):
    tuning = Tuning.of(decode(RopeSpec(rotary_dim)._keys[0]))
    for heads in (3, 8, 9, 32):
        assert math.prod(choose_tiling((1, 2**18, heads, width), (1, 2**18, 1), 2, False, tuning).block) >= 64
