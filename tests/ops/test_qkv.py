"""`qkv.split`, `QkNorm`, and `Tables` in the fused calls, in both frameworks."""

import dataclasses

import numpy as np
import pytest

from shared_specs import ContextParallel, QkNorm, RopeSpec, Tables, mrope_axes, reference
from shared_specs._layouts import LAYOUTS
from tests import cutting
from tests.backends import DTYPES, assert_near, backends, frameworks, kernels, largest, noise, transposed
from tests.covering import covering
from tests.machine import GPU

SPEC, POSITIONS = RopeSpec(8), np.arange(3, dtype=np.int32)
# A spec, and the width of its heads.
SPECS = {
    "whole": (RopeSpec(32), 32),
    "adjacent": (RopeSpec(24, pairing="adjacent", amplitude=1.5), 24),
    "partial": (RopeSpec(8, pairing="adjacent_to_half", placement="trailing"), 20),
    "multimodal": (RopeSpec(16, axes=mrope_axes([4, 2, 2], "interleaved")), 32),
}
NORMS = {
    "none": None,
    "per head": {},
    "zero-centred": {"zero_centered": True, "eps": 0.25},
    "across": {"across_heads": True},
    "no gain": {"gains": (False, False), "zero_centered": True},
    "across, k has no gain": {"gains": (True, False), "across_heads": True, "zero_centered": True},
}


@dataclasses.dataclass
class Call:
    spec: RopeSpec
    width: int
    heads: tuple = (4, 2)
    norm: dict | None = None
    order: str = "blocked"
    layout: str = "bshd"
    batch: int = 2
    length: int = 37 if GPU else 5
    per_batch: bool = False

    def __post_init__(self):
        tokens = [{"b": self.batch}.get(letter, self.length) for letter in self.layout[:-1] if letter != "h"]
        self.packed = noise(*tokens, (self.heads[0] + 2 * self.heads[1]) * self.width)
        self.options = {"heads": self.heads[0], "kv_heads": self.heads[1], "order": self.order, "layout": self.layout}
        rows = [self.batch if self.per_batch else 1] * (self.layout != "thd")
        shape = (*[3] * bool(self.spec.axes), *rows, self.length)
        self.positions = np.random.default_rng(0).integers(0, 2**31, shape, np.int32)
        self.settings = dict(self.norm or {})
        self.gains = self.settings.pop("gains", (self.norm is not None,) * 2)
        sizes = [self.width * (count if self.settings.get("across_heads") else 1) for count in self.heads]
        self.weights = [noise(size, seed=at + 1) for at, size in enumerate(sizes) if self.gains[at]]

    def __call__(self, on, packed, weights, spec, positions, **options):
        rest = iter(weights)
        norm = (
            None if self.norm is None else QkNorm(*[next(rest) if has else None for has in self.gains], **self.settings)
        )
        return list(on.qkv.split(packed, spec, positions, norm=norm, **self.options, **options))

    def exact_gradients(self, grads):
        """Each with the size of the terms that it sums. The split of a counting array says where each element was."""
        counted = np.arange(self.packed.size, dtype=float).reshape(self.packed.shape)
        places = [
            each.astype(int)
            for each in reference.qkv.split(counted, RopeSpec(2), 0 * np.arange(self.length), **self.options)
        ]
        axes = (*[self.layout.index("h")] * self.settings.get("across_heads", False), len(self.layout) - 1)
        backs = reference.apply(grads[:2], transposed(self.spec), self.positions, layout=self.layout)
        packed, size, found, weights = np.zeros(self.packed.size), np.zeros(self.packed.size), [], iter(self.weights)
        packed[places[2]] = grads[2]
        for place, back, has_gain in zip(places, backs, self.gains, strict=False):
            x, shape = self.packed.ravel()[place].astype(float), place.shape
            scale, gain = 1, np.ones(())
            if has_gain:
                gain = next(weights).reshape([n if dim in axes else 1 for dim, n in enumerate(shape)])
                gain = gain + self.settings.get("zero_centered", False)
            gained = back * gain
            if self.norm is not None:
                scale = 1 / np.sqrt(np.mean(x**2, axes, keepdims=True) + self.settings.get("eps", 1e-6))
                gained = scale * (gained - x * scale**2 * np.mean(gained * x, axes, keepdims=True))
            packed[place], size[place] = gained, scale * largest(back, axes) * np.abs(gain).max()
            if has_gain:
                shared = tuple(dim for dim in range(x.ndim) if dim not in axes)
                found.append([(each * scale).sum(shared).ravel() for each in (back * x, largest(back) * np.abs(x))])
        return [(packed.reshape(self.packed.shape), size.reshape(self.packed.shape)), *found]

    def check(self, backend, dtype="float32", by=None):
        spec, positions = by or (self.spec, backend.positions(self.positions))
        exact = self(reference, self.packed, self.weights, self.spec, self.positions)
        grads = [noise(*each.shape, seed=9 + at) for at, each in enumerate(exact)]
        arrays = [backend.array(self.packed, dtype), *map(backend.array, self.weights)]
        outs, found = backend.outputs_and_gradients(
            lambda given: self(backend.package, given[0], given[1:], spec, positions, backend=backend.name),
            arrays,
            [backend.array(grad, dtype) for grad in grads],
        )
        assert [each.dtype for each in (*outs, *found)] == [each.dtype for each in arrays[:1] * 3 + arrays]
        for out, want in zip(outs[:2], exact, strict=False):
            assert_near(backend.numpy(out), want, dtype, 4e-6 * largest(want))
        np.testing.assert_array_equal(backend.numpy(outs[2]), exact[2])
        for got, (want, size), kind in zip(
            found, self.exact_gradients(grads), (dtype, "float32", "float32"), strict=False
        ):
            assert_near(backend.numpy(got), want, kind, 8e-6 * size)
        return [backend.numpy(each) for each in found]


def test_the_reference_finds_each_head():
    packed = np.arange(8.0).repeat(2)[None]
    for order, heads in {"blocked": [[0, 1, 2, 3], [4, 5], [6, 7]], "grouped": [[0, 1, 4, 5], [2, 6], [3, 7]]}.items():
        outs = reference.qkv.split(packed, RopeSpec(2), [0], heads=4, kv_heads=2, order=order, layout="thd")
        assert [out[0, :, 0].tolist() for out in outs] == heads


@pytest.mark.at_most(8)
@backends
@pytest.mark.parametrize("index", range(12))
def test_forward_and_backward(backend, index):
    """Each norm in both orders, with the other choices in turn."""
    spec, norm = list(SPECS.values())[index % 4], list(NORMS.values())[index // 2]
    heads, order, layout = [(4, 2), (3, 3), (6, 1)][index % 3], ("blocked", "grouped")[index % 2], LAYOUTS[index // 3]
    Call(*spec, heads, norm, order, layout, per_batch=index % 5 < 2).check(backend, DTYPES[(index + index // 3) % 3])


@kernels
@covering(
    norm=["none", "per head", "across"],
    order=["blocked", "grouped"],
    layout=LAYOUTS,
    tokens=[(1, 1), (3, 1), (1, 3), (2, 3)],
)
def test_every_layout_with_few_tokens(backend, norm, order, layout, tokens):
    Call(RopeSpec(16), 16, (2, 1) if sum(tokens) % 2 else (4, 2), NORMS[norm], order, layout, *tokens).check(
        backend, "bfloat16"
    )


@pytest.mark.gpu
@kernels
@pytest.mark.parametrize(
    ("spec", "width", "heads", "norm", "order"),
    [
        (RopeSpec(128), 128, (32, 8), "none", "blocked"),
        (RopeSpec(128), 128, (28, 4), "per head", "grouped"),
        (RopeSpec(72), 72, (16, 16), "none", "blocked"),
        (RopeSpec(20), 80, (32, 32), "none", "grouped"),
        (RopeSpec(128, pairing="adjacent"), 128, (40, 40), "across", "blocked"),
        (RopeSpec(64), 128, (48, 8), "across", "blocked"),
        (RopeSpec(128), 128, (128, 7), "across", "blocked"),
        (RopeSpec(64), 256, (16, 2), "zero-centred", "blocked"),
    ],
)
def test_the_shapes_of_real_models(backend, spec, width, heads, norm, order):
    Call(spec, width, heads, NORMS[norm], order, length=67).check(backend, "bfloat16")


@pytest.mark.at_most(1)
@kernels
@pytest.mark.parametrize("norm", ["per head", "across"])
def test_weight_gradients_of_many_blocks_repeat_bit_for_bit(backend, norm):
    call = Call(RopeSpec(128), 128, (2, 1), NORMS[norm], layout="thd", length=4099 if GPU else 67)
    np.testing.assert_equal(call.check(backend, "bfloat16"), call.check(backend, "bfloat16"))


@backends
@covering(
    form=["cos and sin", "per channel", "angles", "complex"], rows=[False, True], norm=["none", "per head", "across"]
)
def test_tables_in_place_of_a_spec(backend, form, rows, norm):
    call = Call(RopeSpec(16, pairing="adjacent"), 24, norm=NORMS[norm], order="grouped", per_batch=True)
    call.positions %= 7
    angles = np.arange(7)[:, None] * call.spec.inv_freq
    angles, options = angles if rows else angles[call.positions], {"rotary_dim": 16, "pairing": "adjacent"}
    cos, sin = (np.float32(each).repeat(1 + (form == "per channel"), -1) for each in (np.cos(angles), np.sin(angles)))
    if form == "angles":
        tables = Tables.from_angles(backend.array(np.float32(angles)), **options)
    elif form == "complex":
        tables = Tables.from_complex(backend.array(np.complex64(cos + 1j * sin)))
    else:
        tables = Tables(backend.array(cos), backend.array(sin), **options)
    call.check(backend, by=(tables, backend.array(call.positions) if rows else None))


@backends
def test_packed_sequences_under_context_parallelism(backend):
    cu, cp, whole = [0, 8, 12], ContextParallel(2, 1), Call(SPEC, 8, norm={}, layout="thd", length=12)
    wanted = whole(reference, whole.packed, whole.weights, SPEC, cutting.whole_positions(cu, 12, [0, 0]))
    on, cu_seqlens = backend.package, backend.array(np.int32(cu))
    local = on.shard(backend.array(whole.packed), cp, axis=0, cu_seqlens=cu_seqlens)
    positions = on.make_positions(6, cu_seqlens=cu_seqlens, cp=cp)
    outs = whole(on, local, map(backend.array, whole.weights), SPEC, positions, backend=backend.name)
    for out, want in zip(outs, wanted, strict=True):
        np.testing.assert_allclose(backend.numpy(out), reference.shard(want, cp, axis=0, cu_seqlens=cu), atol=4e-5)


@backends
@pytest.mark.parametrize("norm", ["none", "across"])
def test_no_tokens(backend, norm):
    found = Call(SPEC, 8, norm=NORMS[norm], length=0).check(backend)
    assert [each.any() for each in found] == [False] * len(found)


@frameworks
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"heads": 3},
            ValueError,
            "packed has 64 channels, which heads=3 and kv_heads=2 cannot share.*pass the counts",
        ),
        ({"heads": 12}, ValueError, "heads of 4, which is narrower than rotary_dim=8"),
        ({"heads": 2, "kv_heads": 3, "order": "grouped"}, ValueError, "multiple of kv_heads=3.*order='blocked'"),
        ({"kv_heads": 0}, ValueError, "kv_heads must be at least 1"),
        ({"order": "interleaved"}, ValueError, "order must be one of"),
        ({"layout": "thd"}, ValueError, r"packed has shape \(1, 3, 64\).*flatten its heads"),
        ({"norm": lambda new: (new(8), new(8))}, TypeError, "norm must be a QkNorm"),
        ({"norm": lambda new: QkNorm(new(8), 1.0)}, TypeError, "norm.k_weight must be"),
        (
            {"norm": lambda new: QkNorm(new(32), None)},
            ValueError,
            r"norm.q_weight has shape \(32,\).*across_heads=True",
        ),
        ({"norm": lambda new: QkNorm(None, new(8), across_heads=True)}, ValueError, r"k_weight .* needs \(16,\)"),
        ({"norm": lambda new: QkNorm(None, None, eps=0)}, ValueError, "eps must be positive"),
        (
            {"spec": lambda new: Tables(new(9, 4), new(9, 4), rotary_dim=8), "positions": None},
            ValueError,
            "cos has shape .* pass rows",
        ),
        (
            {"spec": lambda new: Tables(new(3, 3), new(3, 3), rotary_dim=8)},
            ValueError,
            "cos has shape .* last dimension of 4",
        ),
        (
            {"spec": lambda new: Tables.from_complex(new(3, 4))},
            TypeError,
            r"complex numbers, got float32.*Tables\(cos, sin\)",
        ),
        ({"positions": None}, TypeError, "positions must be .* got None"),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    def new(*shape):
        return backend.array(noise(*shape))

    call = {"packed": new(1, 3, 64), "spec": SPEC, "positions": POSITIONS, "heads": 4, "kv_heads": 2} | changes
    with pytest.raises(error, match=message):
        backend.package.qkv.split(**{name: value(new) if callable(value) else value for name, value in call.items()})
