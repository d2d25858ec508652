"""The public names and signatures are those in `public_api.txt`.

After a change that is meant, `python -m tests.test_public_api` rewrites that file. Annotations are left out: each
version of Python and of the frameworks prints them in its own way.
"""

import abc
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import shared_specs
from tests.machine import ROOT

PATH = Path(__file__).with_name("public_api.txt")
PACKAGES = ("shared_specs", "torch_rope", "jax_rope")
# These have no public name, but callers receive them.
RETURNED = {
    "shared_specs._backends": ["Explanation"],
    "shared_specs._ops.cache": ["Written", "WrittenMla"],
    "shared_specs._patch": ["Patch"],
}


def modules():
    files = (file.relative_to(ROOT) for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    names = (".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files)
    return sorted(name for name in names if "._" not in name and not name.endswith(".stored")) + list(RETURNED)


def signature(function):
    found = inspect.signature(function)
    public = (each for name, each in found.parameters.items() if name != "self" and not name.startswith("_"))
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in public]))
    return text.replace(repr(shared_specs.MhcSpec()), "MhcSpec()")


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGES)]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    base = next(base for base in cls.__mro__ if base not in ours)
    arguments = signature(cls.__init__) if "__init__" in members else ""
    yield f"class {name}{arguments}" + ("" if base in (object, abc.ABC) else f", a {base.__name__}")
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for key in sorted(members.keys() - fields):
        if not key.startswith("_") or key in ("__call__", "__enter__"):
            member = getattr(cls, key)
            yield f"    .{key}{signature(member) if callable(member) else ''}"


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(RETURNED.get(module_name) or module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield f"module {name}"
        elif module is not shared_specs and value is getattr(shared_specs, name, None):
            yield f"{name} = shared_specs.{name}"
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield f"{name}{signature(value)}" if callable(value) else f"{name} = {value!r}"


def stored():
    sections = (section.splitlines() for section in PATH.read_text().split("\n\n"))
    return {title.strip("[]"): lines for title, *lines in sections}


def _param(name):
    needs = {"torch": name.startswith("torch"), "jax": name.startswith("jax") or name == "torch_rope.bridge"}
    needs["flax"] = name.startswith(("jax_rope.nnx", "jax_rope.integrations"))
    return pytest.param(name, marks=[getattr(pytest.mark, mark) for mark, needed in needs.items() if needed])


@pytest.mark.parametrize("name", [_param(name) for name in modules()])
def test_names_and_signatures(name):
    assert list(describe(name)) == stored().get(name)


@pytest.mark.parametrize("package", [_param(name) for name in PACKAGES])
def test_no_module_has_gone(package):
    assert {name for name in stored() if name.startswith(package)} <= set(modules())


if __name__ == "__main__":
    PATH.write_text("\n\n".join("\n".join([f"[{name}]", *describe(name)]) for name in modules()) + "\n")
