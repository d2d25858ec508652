import ast
import graphlib
import sys

import pytest

from tests.machine import ROOT, run


@pytest.mark.parametrize(
    ("package", "unwanted"),
    [
        ("shared_specs", {"torch", "jax"}),
        pytest.param("torch_rope", {"jax", "transformers", "triton"}, marks=pytest.mark.torch),
        pytest.param("jax_rope", {"torch", "flax", "jax.experimental.pallas"}, marks=pytest.mark.jax),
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
    assert (found, {"transformers", "megatron", "maxtext", "diffusers"} & set(loaded)) == (path, set())


PACKAGES = ("shared_specs", "torch_rope", "jax_rope")
# A module imports from its own layer, or from those to its right.
LAYERS = ("public", "api", "op", "kernel, portable and config", "_device", "_runtime", "shared_specs")


def layer(module):
    package, folder, _, role, *_ = *module.split("."), "", "", ""
    if package == "shared_specs":
        return package
    if folder == "_ops":
        return role if role in LAYERS else LAYERS[3]
    return folder if folder in LAYERS else "public"


def _name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, those of ours that it imports anywhere, inside functions too."""
    files = {_name(file): file for package in PACKAGES for file in (ROOT / package).rglob("*.py")}
    found = {}
    for module, file in files.items():
        found[module] = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in files else node.module for name in names} & files.keys()
    return found


def test_imports_point_down_the_layers(imports):
    assert {layer(module) for module in imports} == set(LAYERS)
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert [pair for pair in pairs if LAYERS.index(layer(pair[0])) > LAYERS.index(layer(pair[1]))] == []


def test_no_modules_import_each_other(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_only_the_bridge_imports_the_other_framework(imports):
    def package(module):
        return module.split(".")[0]

    crossing = {
        module for module, others in imports.items() if set(map(package, others)) - {package(module), "shared_specs"}
    }
    assert crossing == {"torch_rope.bridge"}


# All that a drop-in may import beside public names and its own modules.
DROP_IN_HELPERS = {
    "shared_specs._changes",  # The handle, and how a patch is made and undone.
    "shared_specs._patch",
    "shared_specs._stock",  # Whether the host's code is still its own.
    "shared_specs._backends",  # One warning for each reason.
    "shared_specs._values",  # The check of a backend's name.
    "jax_rope._runtime.backends",  # Those names, and the report's obstacles.
    "torch_rope._runtime.backends",
    "torch_rope._runtime.compat",  # Whether there are hooks, which only torch's private APIs tell.
    "torch_rope._runtime.repeats",  # Decoding skips the matching of a call with its recipe.
}


def test_the_drop_ins_use_public_calls(imports):
    private = {
        module: {other for other in others if "._" in other and ".integrations." not in other}
        for module, others in imports.items()
        if ".integrations" in module
    }
    assert set().union(*private.values()) == DROP_IN_HELPERS
