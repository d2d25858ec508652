import sys

import pytest

from tests.machine import run


@pytest.mark.parametrize(
    ("package", "unwanted"),
    [
        ("shared_specs", {"torch", "jax"}),
        pytest.param("torch_rope", {"jax", "transformers"}, marks=pytest.mark.torch),
        pytest.param("jax_rope", {"torch", "flax"}, marks=pytest.mark.jax),
    ],
)
def test_a_package_loads_only_its_own_framework(package, unwanted):
    loaded = run(sys.executable, "-c", f"import sys, {package}; print(*sys.modules)").split()
    assert package in loaded
    assert not unwanted & set(loaded)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param("torch_rope.integrations.transformers", marks=pytest.mark.torch),
        pytest.param("jax_rope.integrations.maxtext", marks=[pytest.mark.jax, pytest.mark.flax]),
    ],
)
def test_a_drop_in_is_an_attribute_and_loads_no_library(path):
    code = f"import sys, {path.split('.')[0]}; print({path}.patch.__module__, *sys.modules)"
    found, *loaded = run(sys.executable, "-c", code).split()
    assert (found, {"transformers", "megatron", "maxtext"} & set(loaded)) == (path, set())
