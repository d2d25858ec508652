"""A patched MaxText layer computes what the unpatched one would, whatever other code replaces."""

import pkgutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rope.integrations.maxtext import patch
from tests.integrations.maxtext.test_norm_fusion import assert_same, for_a_gpu, normed, step
from tests.integrations.maxtext.test_patch import MODULES, POSITIONS, Holder, X, module, patch_in_vain
from tests.integrations.replacing import codes_run, places_of, replaced, scaled

pytestmark = pytest.mark.maxtext


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("embeddings.RotaryEmbedding", "__call__"),
        ("embeddings.RotaryEmbedding", "timescale"),
        ("normalizations.RMSNorm", "__call__"),
    ],
)
def test_a_later_replacement_runs_and_is_reported_until_it_is_undone(owner, name):
    layer = normed(model_name="olmo3-7b" if "RMSNorm" in owner else "qwen3-0.6b")
    stock = nnx.clone(layer)
    with patch(layer) as handle:
        with replaced(pkgutil.resolve_name(f"maxtext.layers.{owner}"), name):
            assert_same(step(layer)(), step(stock)())
            assert "is fused" not in handle.report()
            assert f"other code has replaced {owner.partition('.')[2]}.{name}" in handle.report()
        assert "replaced" not in handle.report()
        assert "stablehlo.rsqrt" not in for_a_gpu(step(layer))


@pytest.mark.parametrize("kind", MODULES)
def test_every_function_that_a_rotary_module_runs_may_be_replaced(kind):
    stock = module(kind, cast_as_fprop_dtype=False)
    model = Holder(rope=stock)
    x, positions = jnp.asarray(X), jnp.asarray(POSITIONS)
    places = places_of("maxtext", codes_run(lambda: stock(x, positions)))
    assert places
    with patch(model):
        for owner, name in places:
            with replaced(owner, name):
                np.testing.assert_allclose(model.rope(x, positions), stock(x, positions), atol=1e-4, err_msg=name)


def test_a_method_that_is_replaced_on_an_instance_runs():
    stock = module("mrope", cast_as_fprop_dtype=False)
    model = Holder(rope=stock)
    with patch(model) as handle:
        for each in (stock, model.rope):
            each.apply_rotary = scaled(each.apply_rotary)
        np.testing.assert_array_equal(*[each(jnp.asarray(X), POSITIONS) for each in (stock, model.rope)])
        assert handle.report() == "rope: runs as before: it has its apply_rotary replaced on the instance"


def test_an_earlier_replacement_that_changes_nothing_yet_is_left():
    model = Holder(rope=module("plain"))
    with replaced(type(model.rope), "__call__", lambda function: scaled(function, 1.0)):
        assert patch_in_vain(model).skipped == {"rope": "other code has replaced RotaryEmbedding.__call__"}
