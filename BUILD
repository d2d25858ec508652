# Third-party packages come from the Python environment that is first on PATH.
load("@rules_python//python:defs.bzl", "py_library", "py_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "shared_specs",
    srcs = glob(["shared_specs/**/*.py"]),
    data = ["shared_specs/py.typed"],
    imports = ["."],
)

py_library(
    name = "jax_rope",
    srcs = glob(["jax_rope/**/*.py"]),
    data = ["jax_rope/py.typed"],
    deps = [":shared_specs"],
)

py_library(
    name = "torch_rope",
    srcs = glob(["torch_rope/**/*.py"]),
    data = ["torch_rope/py.typed"],
    deps = [":shared_specs"],
)

py_library(
    name = "test_sources",
    testonly = True,
    srcs = glob([
        "benchmarks/**/*.py",
        "examples/*.py",
        "tests/**/*.py",
    ]) + ["_rope_kernels_plugins.py"],
    data = glob([
        "benchmarks/*.json",
        "benchmarks/*.md",
        "docs/*.md",
        "docs/images/*.svg",
        "tests/*.txt",
        "tests/stored/v*/*",
        "tests/vectors/*.npz",
    ]) + [
        ".ci/tested.txt",
        "CHANGELOG.md",
        "README.md",
        "pyproject.toml",
    ],
)

[
    py_test(
        name = name,
        size = "large",
        srcs = ["tests/__main__.py"],
        args = args,
        legacy_create_init = False,
        main = "tests/__main__.py",
        deps = [":test_sources"] + deps,
    )
    for name, args, deps in [
        ("specs_test", ["tests/specs"], [":shared_specs"]),
        ("torch_test", ["--only=torch"], [":torch_rope"]),
        ("jax_test", ["--only=jax"], [":jax_rope"]),
        ("all_test", [], [":jax_rope", ":torch_rope"]),
    ]
]
