"""Gates, values of another width or from k, a norm on v, a factor on q, no rotation, and tables for each head."""

import dataclasses

import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, Tables, mrope_axes, reference
from shared_specs._layouts import LAYOUTS
from tests.backends import DTYPES, assert_near, backends, frameworks, kernels, largest, noise, recent_backends
from tests.covering import covering
from tests.machine import DEVICE, GPU

SPECS = {
    "whole": RopeSpec(16),
    "adjacent": RopeSpec(8, pairing="adjacent", placement="trailing"),
    "multimodal": RopeSpec(16, axes=mrope_axes([4, 2, 2], "interleaved")),
    "tables": RopeSpec(8, pairing="adjacent_to_half"),
    "none": None,
}
PACKINGS = {
    "plain": {},
    "gate per head": {"gate": "per_head"},
    "gate per group": {"gate": "per_group"},
    "k is v": {"k_is_v": True},
    "narrow v": {"v_dim": 8},
    "gate and k is v": {"gate": "per_head", "k_is_v": True},
    "gate and wide v": {"gate": "per_group", "v_dim": 20},
}
NORMS = {
    "none": None,
    "per head": {"zero_centered": True},
    "values": {"values": True, "eps": 0.25},
    "across": {"across_heads": True},
    "across and values": {"across_heads": True, "values": True},
}


def assert_gradients(backend, function, arrays, grads, found, dtype):
    """`function` is the reference. Each gradient is checked along directions that pick a few of its entries."""
    for at, (array, grad) in enumerate(zip(arrays, map(backend.numpy, found), strict=True)):
        for index in np.random.default_rng(at).permutation(array.size)[:40]:
            step = np.zeros(array.shape)
            step.flat[index] = 1e-5
            up, down = (function([*arrays[:at], array + each, *arrays[at + 1 :]]) for each in (step, -step))
            wanted = sum(((one - other) * by).sum() for one, other, by in zip(up, down, grads, strict=True)) / 2e-5
            slack = (1e-5 if dtype == "float32" else 8e-3) * np.abs(grad).max()
            assert abs(grad.flat[index] - wanted) <= slack, (at, index)


@dataclasses.dataclass
class Call:
    packing: dict
    norm: dict | None = None
    spec: RopeSpec | None = SPECS["whole"]
    factor: object = None
    order: str = "blocked"
    layout: str = "bshd"
    heads: tuple = (4, 2)
    width: int = 16
    by_tables: bool = False
    length: int = 37 if GPU else 3

    def __post_init__(self):
        self.tokens = [2 if letter == "b" else self.length for letter in self.layout[:-1] if letter != "h"]
        self.rows = [self.heads[0] * self.width * (2 if "gate" in self.packing else 1), self.heads[1] * self.width]
        self.rows += [] if "k_is_v" in self.packing else [self.heads[1] * self.packing.get("v_dim", self.width)]
        shape = (*[2] * (self.layout != "thd"), self.length)
        axes = [3] * bool(self.spec and self.spec.axes)
        self.positions = np.random.default_rng(0).integers(0, 2**20, (*axes, *shape), np.int32)
        self.factors = noise(*shape, seed=5)
        sizes = [self.width * (count if "across_heads" in (self.norm or {}) else 1) for count in self.heads]
        self.gains = [noise(size, seed=at + 1) for at, size in enumerate(sizes) if self.norm is not None]

    def keywords(self, array, gains):
        spec, positions = self.spec, self.spec and array(self.positions)
        if self.by_tables:
            angles = self.positions[..., None] * spec.inv_freq
            tables = (array(np.float32(each(angles))) for each in (np.cos, np.sin))
            spec, positions = Tables(*tables, rotary_dim=spec.rotary_dim, pairing=spec.pairing), None
        found = {"spec": spec, "positions": positions, "order": self.order, "layout": self.layout}
        found |= {"heads": self.heads[0], "kv_heads": self.heads[1], "head_dim": self.width, **self.packing}
        found |= {"q_factor": array(self.factors) if self.factor == "per token" else self.factor}
        return found | {"norm": None if self.norm is None else QkNorm(*gains, **self.norm)}

    def check(self, backend, dtype="float32"):
        def exact(given):
            return reference.qkv.split(given[0], **self.keywords(np.asarray, given[1:]))

        def ours(given):
            keywords = self.keywords(backend.array, given[1:])
            return list(backend.package.qkv.split(given[0], **keywords, backend=backend.name))

        arrays = [noise(*self.tokens, sum(self.rows)), *self.gains]
        grads = [noise(*each.shape, seed=9 + at) for at, each in enumerate(exact(arrays))]
        given = [backend.array(arrays[0], dtype), *map(backend.array, self.gains)]
        outs, found = backend.outputs_and_gradients(ours, given, [backend.array(grad, dtype) for grad in grads])
        assert [each.dtype for each in (*outs, *found)] == [each.dtype for each in given[:1] * len(outs) + given]
        for out, want in zip(outs, exact(arrays), strict=True):
            assert_near(backend.numpy(out), want, dtype, 4e-6 * largest(want))
        assert_gradients(backend, exact, arrays, grads, found, dtype)


@pytest.mark.parametrize(
    ("keywords", "wanted"),
    [
        ({"gate": "per_head"}, [[0, 2, 4, 6], [8, 9], [10, 11], [1, 3, 5, 7]]),
        ({"gate": "per_group"}, [[0, 1, 2, 3], [8, 9], [10, 11], [4, 5, 6, 7]]),
        ({"gate": "per_head", "order": "grouped"}, [[0, 2, 6, 8], [4, 10], [5, 11], [1, 3, 7, 9]]),
        ({"gate": "per_group", "order": "grouped"}, [[0, 1, 6, 7], [4, 10], [5, 11], [2, 3, 8, 9]]),
        ({"k_is_v": True, "order": "grouped"}, [[0, 1, 3, 4], [2, 5], [2, 5]]),
        ({"head_dim": 1, "v_dim": 2, "order": "grouped"}, [[0, 1, 5, 6], [2, 7], [3, 4, 8, 9]]),
    ],
)
def test_the_reference_finds_each_head(keywords, wanted):
    packed = np.arange(max(map(max, wanted)) + 1.0)[None]
    outs = reference.qkv.split(packed, None, heads=4, kv_heads=2, layout="thd", **keywords)
    assert [out.ravel().tolist() for out in outs] == wanted


@backends
@pytest.mark.at_most(8)
@pytest.mark.parametrize("index", range(35))
def test_the_keywords_combine(backend, index):
    """Each packing with each norm, and the other choices in turn."""
    packing, norm = list(PACKINGS.values())[index % 7], list(NORMS.values())[index % 5]
    name, factor = list(SPECS)[(index + index // 5) % 5], (None, 0.75, "per token")[index % 3]
    order, layout = ("blocked", "grouped")[index % 2], LAYOUTS[index // 2 % 4]
    heads = [(4, 2), (3, 3), (3, 1)][index // 4 % 3]
    call = Call(packing, norm, SPECS[name], factor, order, layout, heads, by_tables=name == "tables")
    call.check(backend, DTYPES[index // 3 % 3])


@kernels
@pytest.mark.parametrize(("placement", "width", "norm"), [("leading", 256, "per head"), ("trailing", 128, "across")])
def test_heads_of_which_a_part_rotates(backend, placement, width, norm):
    Call({}, NORMS[norm], RopeSpec(64, placement=placement), width=width, length=2).check(backend, "bfloat16")


@pytest.mark.gpu
@kernels
@pytest.mark.parametrize(
    ("packing", "norm", "spec", "heads", "width"),
    [
        ({"gate": "per_head"}, {"zero_centered": True}, RopeSpec(64), (16, 4), 256),
        ({}, {"values": True}, RopeSpec(256), (32, 16), 256),
        ({"k_is_v": True}, {"values": True}, RopeSpec(512), (32, 4), 512),
        ({"v_dim": 128}, None, RopeSpec(64), (64, 4), 192),
        ({"gate": "per_group"}, {}, None, (128, 16), 64),
    ],
)
def test_the_shapes_of_real_models(backend, packing, norm, spec, heads, width):
    Call(packing, norm, spec, heads=heads, width=width, length=9).check(backend, "bfloat16")


@backends
@covering(packing=["plain", "gate per head", "gate and k is v", "gate and wide v"], separate=[False, True])
def test_a_projection_is_the_split_of_its_product(backend, packing, separate):
    call = Call(PACKINGS[packing], NORMS["values"], RopeSpec(32), "per token", width=64, length=32)
    x, weight, bias = noise(*call.tokens, 64), noise(sum(call.rows), 64, seed=3) / 16, noise(sum(call.rows), seed=4)
    keywords = call.keywords(np.asarray, call.gains)
    wanted = reference.qkv.split(x.astype(float) @ weight.T + bias, **keywords)

    def given(array):
        parts = tuple(backend.array(each, "float16") for each in np.split(array, np.cumsum(call.rows)[:-1]))
        return parts if separate else backend.array(array, "float16")

    keywords = call.keywords(backend.array, list(map(backend.array, call.gains))) | {"backend": backend.name}
    outs = backend.package.qkv.project(backend.array(x, "float16"), given(weight), bias=given(bias), **keywords)
    for out, want in zip(outs, wanted, strict=True):
        assert_near(backend.numpy(out), want, "float16", 4e-3 * largest(want))


@recent_backends
@covering(spec=["whole", "none"], norm=["none", "values"], factor=[0.75, "per token"])
def test_a_write_takes_the_same_steps(backend, spec, norm, factor):
    call = Call({}, NORMS[norm], SPECS[spec], factor, layout="thd", length=5)
    packed, slots = noise(5, sum(call.rows)), np.int32([3, 0, -1, 6, 7])
    wanted = reference.qkv.split(packed, **call.keywords(np.asarray, call.gains))
    keywords = call.keywords(backend.array, list(map(backend.array, call.gains)))
    members = map(backend.array, reference.qkv.split(packed, None, heads=4, kv_heads=2, layout="thd"))
    written = backend.package.cache.write(
        *(backend.array(backend.numpy(each), "float32") for each in members),
        *(backend.array(np.zeros((2, 4, 2, 16), np.float32)) for _ in range(2)),
        backend.array(slots),
        **{name: keywords[name] for name in ("spec", "positions", "norm", "q_factor")},
        backend=backend.name,
    )
    kept = slots >= 0
    caches = [backend.numpy(each).reshape(8, 2, 16)[slots[kept]] for each in (written.k_cache, written.v_cache)]
    for got, want in zip([backend.numpy(written.q)[kept], *caches], wanted, strict=True):
        assert_near(got, want[kept], "float32", 4e-6 * largest(want[kept]))


@backends
@pytest.mark.parametrize("across_heads", [False, True])
def test_a_norm_without_a_rotation(backend, across_heads):
    x, weight = noise(2, 3, 2, 12), noise(24 if across_heads else 12, seed=1)
    axes = (2, 3) if across_heads else 3
    wanted = x / np.sqrt(np.mean(x.astype(float) ** 2, axes, keepdims=True) + 1e-6) * weight.reshape(-1, 12)
    given = backend.array(x), backend.array(weight)
    out = backend.package.rms_norm_apply(*given, None, across_heads=across_heads, backend=backend.name)
    assert_near(backend.numpy(out), wanted, "float32", 4e-6 * largest(wanted))


@backends
@covering(layout=LAYOUTS, norm=[None, "per head", "across"], form=["pairs", "channels", "angles"], batch=[1, 2])
def test_tables_for_each_head(backend, layout, norm, form, batch):
    sizes = {"b": 2, "s": 5, "t": 5, "h": 3, "d": 12}
    x, weight = noise(*map(sizes.get, layout)), noise(36 if norm == "across" else 12, seed=1)
    angles = noise(*map((sizes | {"b": batch, "d": 4}).get, layout), seed=2)

    def rotate(on, array, given, **options):
        if form == "angles":
            tables = Tables.from_angles(array(angles), rotary_dim=8, per_head=True)
        else:
            parts = (np.tile(each(angles), 1 + (form == "channels")) for each in (np.cos, np.sin))
            tables = Tables(*map(array, parts), rotary_dim=8, per_head=True)
        if norm is None:
            return [on.apply(given[0], tables, layout=layout, **options)]
        return [on.rms_norm_apply(*given, tables, across_heads=norm == "across", layout=layout, **options)]

    arrays, grads = [x, weight][: 1 + bool(norm)], [noise(*x.shape, seed=3)]
    outs, found = backend.outputs_and_gradients(
        lambda given: rotate(backend.package, backend.array, given, backend=backend.name),
        list(map(backend.array, arrays)),
        list(map(backend.array, grads)),
    )
    (wanted,) = rotate(reference, np.asarray, arrays)
    if norm is None:
        turned = (x[..., :4] + 1j * x[..., 4:8]) * np.exp(1j * angles.astype(float))
        np.testing.assert_allclose(wanted, np.concatenate([turned.real, turned.imag, x[..., 8:]], -1), atol=2e-6)
    assert_near(backend.numpy(outs[0]), wanted, "float32", 4e-6 * largest(wanted))
    assert_gradients(backend, lambda given: rotate(reference, np.asarray, given), arrays, grads, found, "float32")


@backends
def test_no_tokens(backend):
    Call(PACKINGS["gate and wide v"], NORMS["values"], factor="per token", length=0).check(backend)


@frameworks
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"head_dim": 16}, ValueError, "packed has 96 channels, but .* head_dim=16 make 128; .* pass k_is_v=True"),
        ({"head_dim": 8}, ValueError, "make 64; if it holds a gate for each query, pass gate="),
        ({"head_dim": 12, "gate": "per_head"}, ValueError, "make 144; if it holds no gates, leave gate out"),
        ({"gate": "per_group", "heads": 3}, ValueError, "with a gate for each query, cannot share as 10 heads"),
        ({"gate": True}, (ValueError, TypeError), "gate must be"),
        ({"v_dim": 8}, ValueError, "pass head_dim too"),
        ({"head_dim": 16, "v_dim": 8, "k_is_v": True}, ValueError, "v is as wide as k"),
        ({"spec": None}, ValueError, "positions is given, but spec is None"),
        (
            {"q_factor": lambda new: new(1, 3, 4)},
            ValueError,
            r"q_factor has shape \(1, 3, 4\).*an entry for each token",
        ),
        ({"q_factor": float("nan")}, ValueError, "q_factor must be"),
        ({"q_factor": "2"}, TypeError, "q_factor must be"),
        (
            {"spec": lambda new: Tables(*[new(1, 3, 4, 4)] * 2, rotary_dim=8, per_head=True), "positions": None},
            ValueError,
            "per_head=True",
        ),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    def new(*shape):
        return backend.array(noise(*shape))

    call = {"packed": new(1, 3, 96), "spec": RopeSpec(8), "positions": np.int32([0, 1, 2]), "heads": 4, "kv_heads": 2}
    with pytest.raises(error, match=message):
        backend.package.qkv.split(
            **{name: value(new) if callable(value) else value for name, value in (call | changes).items()}
        )


@backends
def test_a_factor_has_no_gradient(backend):
    def split(given):
        return list(
            backend.package.qkv.split(given[0], None, heads=1, kv_heads=1, q_factor=given[1], backend=backend.name)
        )

    arrays, grads = [noise(1, 3, 24), noise(3)], [noise(1, 3, 1, 8)] * 3
    with pytest.raises((ValueError, TypeError, NotImplementedError), match="q_factor has no gradient"):
        backend.outputs_and_gradients(split, list(map(backend.array, arrays)), list(map(backend.array, grads)))


@pytest.mark.flax
@frameworks
@pytest.mark.parametrize("packing", ["gate and k is v", "gate and wide v"])
def test_the_module_takes_the_keywords_and_a_norm_without_weights(backend, packing):
    sizes, x, factor = {"heads": 4, "kv_heads": 2, "head_dim": 16, **PACKINGS[packing]}, noise(2, 3, 8), noise(3)
    options = sizes | {"qk_norm": True, "gains": False, "values": True}
    if backend.name == "torch":
        module = backend.package.nn.QkvProjection(8, None, device=DEVICE, **options)
    else:
        from flax import nnx

        module = backend.package.nnx.QkvProjection(8, None, rngs=nnx.Rngs(0), **options)
    assert module.q_weight is module.k_weight is None
    weight, norm = backend.numpy(module.weight[...]), QkNorm(None, None, values=True)
    wanted = reference.qkv.project(x.astype(float), weight, None, norm=norm, q_factor=factor, **sizes)
    for out, want in zip(module(backend.array(x), q_factor=backend.array(factor)), wanted, strict=True):
        assert_near(backend.numpy(out), want, "float32", (4e-3 if GPU else 1e-5) * largest(want))


@pytest.mark.jax
@pytest.mark.parametrize("packing", ["plain", "gate and wide v"])
@pytest.mark.parametrize("separate", [False, True])
def test_jax_reads_the_weights_of_flax(packing, separate):
    import jax_rope

    call = Call(PACKINGS[packing], NORMS["values"])
    x, keywords = noise(*call.tokens, 8), call.keywords(np.asarray, call.gains)
    widths = [16, 16, call.packing.get("v_dim", 16)]
    kernels = [
        noise(8, rows // width, width, seed=at) for at, (rows, width) in enumerate(zip(call.rows, widths, strict=True))
    ]
    whole = np.concatenate([each.reshape(8, -1) for each in kernels], 1)
    found = jax_rope.qkv.project(x, tuple(kernels) if separate else whole.reshape(8, -1, 4), backend="xla", **keywords)
    for out, want in zip(found, reference.qkv.project(x, whole.T, **keywords), strict=True):
        assert_near(np.asarray(out), want, "float32", (4e-3 if GPU else 1e-5) * largest(want))
