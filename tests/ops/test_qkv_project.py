"""`qkv.project` in both frameworks."""

import dataclasses
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, Tables, mrope_axes, reference
from shared_specs._testing.accuracy import half_ulp
from tests.backends import assert_near, frameworks, largest, noise, recent_backends, recent_kernels
from tests.machine import GPU


@dataclasses.dataclass
class Call:
    spec: RopeSpec
    width: int
    heads: tuple
    order: str = "blocked"
    three: bool = False
    bias: bool = False
    norm: dict | None = None
    layout: str = "bshd"
    tokens: tuple = (2, 200) if GPU else (2, 5)
    depth: int = 320 if GPU else 64
    dtype: str = "bfloat16"
    tables: str | None = None

    def arrays(self):
        batch, length = self.tokens
        tokens = [
            {"b": batch, "s": length, "t": batch * length}[letter] for letter in self.layout[:-1] if letter != "h"
        ]
        rows = [count * self.width for count in (*self.heads, self.heads[1])]
        rows = rows if self.three else [sum(rows)]
        weights = [noise(count, self.depth, seed=1 + at) / 32 for at, count in enumerate(rows)]
        biases = [noise(count, seed=4 + at) / 4 for at, count in enumerate(rows) if self.bias]
        gains = [noise(self.width, seed=7 + at) / 2 for at in range(2 * (self.norm is not None))]
        return [noise(*tokens, self.depth), *weights, *biases, *gains]

    def __call__(self, on, arrays, to_array, **options):
        x, *rest = arrays
        weights, biases = ([rest.pop(0) for _ in range(count * (3 if self.three else 1))] for count in (1, self.bias))
        if self.three and self.bias:
            biases[1] = biases[1] if self.norm else None
        weight, bias = (each if self.three else each[0] if each else None for each in (weights, biases))
        tokens = (self.tokens[0] * self.tokens[1],) if self.layout == "thd" else self.tokens
        positions = np.random.default_rng(0).integers(0, 2**31, (*[3] * bool(self.spec.axes), *tokens), np.int32)
        by = self.spec, to_array(positions)
        if self.tables:
            angles, form = (
                noise(9, self.spec.rotary_dim // 2),
                {"rotary_dim": self.spec.rotary_dim, "pairing": self.spec.pairing},
            )
            rows = positions % 9
            if self.tables == "rows":
                by = Tables(to_array(np.cos(angles)), to_array(np.sin(angles)), **form), to_array(rows)
            else:
                by = Tables.from_angles(to_array(angles[rows]), **form), None
        norm = None if self.norm is None else QkNorm(*rest, **self.norm)
        options |= {"heads": self.heads[0], "kv_heads": self.heads[1], "order": self.order, "layout": self.layout}
        return list(
            on.qkv.project(x, weight, *by, bias=None if bias is None or not len(bias) else bias, norm=norm, **options)
        )


SPECS = {
    "qwen3": Call(RopeSpec(128), 128, (4, 2), norm={}),
    "grouped, ragged": Call(RopeSpec(64, amplitude=1.5), 64, (3, 1), "grouped", bias=True, layout="sbhd"),
    "three": Call(RopeSpec(128), 128, (3, 1), three=True, bias=True, layout="bhsd", dtype="float16"),
    "three with a norm": Call(RopeSpec(32, pairing="adjacent"), 64, (5, 2), three=True, bias=True, norm={"eps": 0.25}),
    "gemma": Call(RopeSpec(256), 256, (2, 1), norm={"zero_centered": True}, layout="thd"),
    "multimodal": Call(RopeSpec(64, axes=mrope_axes([11, 11, 10], "interleaved")), 256, (2, 2), "grouped", norm={}),
    "trailing": Call(RopeSpec(64, pairing="adjacent_to_half", placement="trailing"), 128, (2, 2), "grouped"),
    "angles": Call(RopeSpec(128, pairing="adjacent"), 128, (2, 1), tables="angles", norm={}),
    "rows": Call(RopeSpec(16), 64, (4, 2), tables="rows", tokens=(1, 131)),
    "one token": Call(RopeSpec(128), 128, (2, 1), tokens=(1, 1), norm={}),
}


def _rounded_first(dtype, rounds_before_bias=False):
    """The reference for a kernel, which rounds the product as its framework does. Float32 holds these sums exactly."""

    def rounded(x):
        return x.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float64)

    def project(x, weight, *by, bias=None, **options):
        weights, biases = (each if isinstance(each, list) else [each] for each in (weight, bias))
        products = [x.astype(np.float64) @ each.T for each in weights]
        products = list(map(rounded, products)) if rounds_before_bias else products
        parts = [a if b is None else a + b for a, b in zip(products, itertools.cycle(biases))]
        return reference.qkv.split(rounded(np.concatenate(parts, -1)), *by, **options)

    return SimpleNamespace(qkv=SimpleNamespace(project=project))


def _reference(backend, dtype):
    return reference if backend.name in ("torch", "xla") else _rounded_first(dtype, backend.name != "triton")


def check(backend, call, name=None):
    """Gradients are compared with the portable backend's in float32, which the tests of `split` pin."""
    values = call.arrays()
    exact = call(_reference(backend, call.dtype), values, np.asarray)
    grads, gains = [noise(*out.shape, seed=20 + at) for at, out in enumerate(exact)], 2 * (call.norm is not None)
    unused = 5 if call.three and call.bias and not call.norm else None  # k's bias, which is then None

    def both_ways(name, dtype):
        arrays = [backend.array(each, dtype if at < len(values) - gains else None) for at, each in enumerate(values)]
        others = [] if unused is None else [arrays.pop(unused)]

        def forward(given):
            return call(backend.package, [*given[:5], *others, *given[5:]], backend.array, backend=name)

        return backend.outputs_and_gradients(forward, arrays, [backend.array(grad, dtype) for grad in grads])

    outs, found = both_ways(name or backend.name, call.dtype)
    fused = name is None and backend.name not in ("torch", "xla")
    for out, want in zip(outs, exact, strict=True):
        assert str(out.dtype).endswith(call.dtype)
        slack = 1e-5 * largest(want) if fused else 4 * half_ulp(largest(want), call.dtype)
        assert_near(backend.numpy(out), want, call.dtype, slack)
    portable = "torch" if backend.package.__name__ == "torch_rope" else "xla"
    for got, want in zip(found, both_ways(portable, "float32")[1], strict=True):
        got, want = backend.numpy(got), backend.numpy(want)
        assert np.linalg.norm(got - want) <= 0.01 * np.linalg.norm(want)


@pytest.mark.covering
@recent_kernels
@pytest.mark.parametrize("name", SPECS)
def test_forward_and_backward(backend, name):
    check(backend, SPECS[name])


@pytest.mark.at_most(2)
@frameworks
@pytest.mark.parametrize("name", SPECS)
def test_the_portable_backends(backend, name):
    check(backend, SPECS[name])


@pytest.mark.gpu
@recent_kernels
@pytest.mark.parametrize("name", [*SPECS])
def test_many_tiles_for_each_processor(backend, name):
    call = SPECS[name]
    check(backend, dataclasses.replace(call, tokens=(3, 1448), heads=(4 * call.heads[0], 4 * call.heads[1])))


@pytest.mark.at_most(2)
@recent_kernels
@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"width": 96}, {"spec": RopeSpec(24)}, {"depth": 68}])
def test_where_the_fused_kernel_cannot_run_there_are_two_steps(backend, changes):
    call = dataclasses.replace(Call(RopeSpec(64), 64, (2, 1), norm={}, tokens=(1, 3)), **changes)
    check(backend, call)
    if call.dtype != "float32":
        check(backend, call, "auto")


@recent_backends
def test_no_tokens(backend):
    arrays = [backend.array(each, "bfloat16") for each in (noise(2, 0, 64), noise(256, 64))]
    outs = backend.package.qkv.project(*arrays, RopeSpec(64), np.arange(0), heads=2, kv_heads=1, backend=backend.name)
    assert [out.shape for out in outs] == [(2, 0, heads, 64) for heads in (2, 1, 1)]


@frameworks
@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        ((16, 32), {}, ValueError, r"weight has shape \(16, 32\).*transpose"),
        ((30, 16), {}, ValueError, "weight has 30 rows, which heads=2 and kv_heads=1 cannot share"),
        ([(16, 16), (8, 16)], {}, ValueError, "weight must hold three entries"),
        ([(8, 16), (16, 16), (8, 16)], {}, ValueError, r"weight has \[8, 16, 8\] rows.*need \[16, 8, 8\]"),
        ([(16, 16), (8, 16), (8, 16)], {"order": "grouped"}, ValueError, "with separate weights, leave it out"),
        ([(16, 16), (8, 16), (8, 16)], {"bias": (32,)}, ValueError, "bias must hold three entries"),
        ((32, 16), {"bias": (16,)}, ValueError, r"bias has shape \(16,\), but weight needs \(32,\)"),
        ((32, 16), {"bias": [(16,), (8,), (8,)]}, TypeError, "bias must be"),
    ],
)
def test_bad_arguments(backend, weight, options, error, message):
    def new(shapes):
        return [new(each) for each in shapes] if isinstance(shapes, list) else backend.array(noise(*shapes))

    options = {name: value if name == "order" else new(value) for name, value in options.items()}
    with pytest.raises(error, match=message):
        backend.package.qkv.project(
            new((1, 3, 16)), new(weight), RopeSpec(8), [0, 1, 2], heads=2, kv_heads=1, **options
        )


@pytest.mark.at_most(1)
@recent_kernels
def test_a_weight_for_k_alone_and_weights_of_two_dtypes(backend):
    x, weight, gain = noise(1, 3, 64), noise(256, 64, seed=1) / 32, noise(64, seed=2)
    arrays, sizes = [backend.array(each, "bfloat16") for each in (x, weight)], {"heads": 2, "kv_heads": 1}
    for for_q in (None, gain / 2):
        norm = QkNorm(for_q if for_q is None else backend.array(for_q, "bfloat16"), backend.array(gain))
        outs = backend.package.qkv.project(*arrays, RopeSpec(64), [0, 5, 9], norm=norm, backend=backend.name, **sizes)
        exact = _reference(backend, "bfloat16").qkv.project(
            x, weight, RopeSpec(64), [0, 5, 9], norm=QkNorm(for_q, gain), **sizes
        )
        for out, want in zip(outs, exact, strict=True):
            assert_near(backend.numpy(out), want, "bfloat16", 1e-5 * largest(want))
