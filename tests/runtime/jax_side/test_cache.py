"""The cache calls under `jit`, `scan` and `vmap`, and on a mesh."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from shared_specs import QkNorm, RopeSpec, UnsupportedError, reference
from tests.backends import Jax, noise
from tests.covering import covering
from tests.machine import GPU
from tests.runtime.jax_side import meshes
from tests.runtime.jax_side.fused import assert_close
from tests.runtime.jax_side.test_core import KERNEL, lower_for_cuda
from tests.serving import E4M3, assert_results, check, gain, on, write_call

SPEC, MLA = RopeSpec(128, 1e6), RopeSpec(64, pairing="adjacent", placement="trailing")
both_backends = pytest.mark.parametrize("backend", ["xla", pytest.param(KERNEL, marks=pytest.mark.mosaic)])


def _write(backend, caches, packed, slots):
    q, k, v = (part.reshape(len(packed), -1, 128) for part in jnp.split(packed, [4096, 5120], 1))
    norm = QkNorm(gain(128), gain(128, 1))
    q, _, *caches = jax_rope.cache.write(q, k, v, *[*caches, None][:2], slots, SPEC, slots, norm=norm, backend=backend)
    return caches, q


def _write_mla(backend, caches, packed, slots):
    q, latent, k_rope = packed.reshape(len(packed), 32, 192), packed[:, :512], packed[:, 512:576]
    q, cache = jax_rope.cache.write_mla(
        q, latent, k_rope, *caches, slots, MLA, slots, weight=gain(512), backend=backend
    )
    return [cache], q


def _shift(backend, caches, packed, slots):
    return [jax_rope.cache.shift(*caches, slots, SPEC, 7, width=128, backend=backend)]


# Each has a step, and the shapes of its caches after their pages and slots.
_STEPS = {
    "write": (_write, [(8, 128)] * 2),
    "write to one row": (_write, [(8, 256)]),
    "write_mla": (_write_mla, [(576,)]),
    "shift": (_shift, [(8, 256)]),
}


def _donating(name, backend, dtype, tokens):
    step, rows = _STEPS[name]
    caches = [jax.ShapeDtypeStruct((999, 16, *row), dtype) for row in rows]
    others = jax.ShapeDtypeStruct((tokens, 6144), jnp.bfloat16), jax.ShapeDtypeStruct((tokens,), jnp.int32)
    return jax.jit(functools.partial(step, backend), donate_argnums=0).trace(caches, *others)


@pytest.mark.mosaic
@covering(name=_STEPS, dtype=["bfloat16", E4M3], tokens=[1, 8192])
def test_one_kernel_writes_to_the_donated_caches(name, dtype, tokens):
    text = _donating(name, "pallas", dtype, tokens).lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("@mosaic_gpu_v2"), text.count("tf.aliasing_output")) == (1, len(_STEPS[name][1]))
    assert not re.search(r"= stablehlo\.(?!custom_call|optimization_barrier).*<999x16x", text)


@covering(name=_STEPS, backend=["xla", "pallas"][: 1 + GPU], dtype=["bfloat16", E4M3] if GPU else ["float32"])
def test_jit_copies_no_donated_cache(name, backend, dtype):
    """On a CPU, XLA widens a 16- or 8-bit array to scatter into it."""
    compiled = _donating(name, backend, dtype, 3).lower().compile()
    memory, size = compiled.memory_analysis(), sum(999 * 16 * np.prod(row) for row in _STEPS[name][1])
    assert memory.alias_size_in_bytes == size * jnp.dtype(dtype).itemsize
    assert memory.temp_size_in_bytes < size / 16
    assert not re.search(r"\[999,16,\S* copy\(", compiled.as_text())


@pytest.mark.mosaic
def test_slices_of_a_packed_array_are_read_where_they_lie():
    caches, packed = [jax.ShapeDtypeStruct((9, 16, 8, 256), jnp.bfloat16)], jnp.zeros((7, 6144), jnp.bfloat16)
    text = lower_for_cuda(functools.partial(_write, "pallas"), caches, packed, np.arange(7))
    assert not re.search(r"@mosaic_gpu_v2.*: \(.*<7x(32|8)x128xbf16>.*\) ->", text)


def _write_cut_latent(backend, row):
    """`row` is a projection that ends with the latent and `k_rope`. Its width is no multiple of the latent's."""
    q, cache, slots = jnp.ones((7, 2, 192), row.dtype), jnp.zeros((2, 4, 576), row.dtype), np.arange(7)
    parts = row[:, -576:-64], row[:, -64:]
    return jax_rope.cache.write_mla(q, *parts, cache, slots, MLA, slots, weight=gain(512), backend=backend)


@pytest.mark.mosaic
@covering(width=[2112, 576])
def test_a_latent_is_read_where_its_projection_left_it(width):
    text = lower_for_cuda(functools.partial(_write_cut_latent, "pallas"), noise(7, width))
    assert not re.search(r"@mosaic_gpu_v2.*: \(.*<7x(1x)*(512|64)xf32>.*\) ->", text)


@covering(width=[2112, 576])
def test_a_cut_latent_is_written_as_a_copy_of_it_would_be(width):
    with contextlib.nullcontext() if GPU else meshes.xla_as_kernels():
        found = [jax.jit(_write_cut_latent, static_argnums=0)(name, noise(7, width)) for name in ("pallas", "xla")]
    assert_close(*found)


@both_backends
def test_a_scan_carries_the_cache_and_vmap_takes_one_for_each_layer(backend):
    def write(on, cache, packed, slots, **options):
        q, k, v = packed[:, :2], packed[:, 2:3], packed[:, 3:]
        found = on.cache.write(q, k, v, cache, None, slots, RopeSpec(16), slots * 100, **options)
        return found.k_cache, found.q

    ours = functools.partial(write, jax_rope, backend=backend)
    caches, packed, slots = noise(2, 3, 2, 1, 32), noise(2, 2, 4, 16, seed=1), np.int32([[5, 0], [-1, 2]])
    first, second = (write(reference, *each) for each in zip(caches, packed, slots, strict=True))
    assert_close(jax.vmap(ours)(caches, packed, slots), list(map(np.stack, zip(first, second, strict=True))))
    cache, qs = jax.lax.scan(lambda cache, given: ours(cache, *given), caches[0], (packed, slots))
    assert_close([cache, qs[1]], write(reference, first[0], packed[1], slots[1]))


@covering(mode=meshes.MODES, kv_heads=[2, 1], backend=["pallas", "xla"])
def test_heads_split_over_a_mesh_need_no_communication(mode, kv_heads, backend):
    mesh = meshes.make_mesh(jax.devices("cpu"), AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    call = write_call(None, (3,), (4, kv_heads), cache=E4M3, k_scale=np.float32([0.5, 2][:kv_heads]))
    split = "tensor" if kv_heads > 1 else None
    specs = {"q": P(None, "tensor"), "k": P(None, split), "v": P(None, split), "k_scale": P(split)}
    specs |= dict.fromkeys(["k_cache", "v_cache"], P(None, None, split))

    def write(arrays):
        found = jax_rope.cache.write(**call | arrays, backend=backend)
        return {name: getattr(found, name) for name in ("q", "k_cache", "v_cache")}

    if mode == "shard_map":
        results = {name: specs[name] for name in ("q", "k_cache", "v_cache")}
        write = jax.shard_map(write, mesh=mesh, in_specs=(specs,), out_specs=results, check_vma=kv_heads > 1)
    with jax.set_mesh(mesh), meshes.xla_as_kernels():
        arrays = {name: meshes.place(mesh, call[name], spec) for name, spec in specs.items()}
        compiled = jax.jit(write).lower(arrays).compile()
        found = compiled(arrays)
    assert not meshes.collectives(compiled)
    assert_results(Jax("xla"), found | {"k": None}, reference.cache.write(**call)._asdict(), call)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_tokens_split_over_a_mesh_reach_every_copy_of_the_cache(kind):
    mesh, call = meshes.make_mesh(jax.devices("cpu"), kind), write_call(None, (4,), shared=True)
    with jax.set_mesh(mesh), meshes.xla_as_kernels():
        arrays = {name: meshes.place(mesh, call[name], P("data")) for name in ("q", "k", "v", "slots", "positions")}
        found = jax.jit(lambda arrays: jax_rope.cache.write(**call | arrays, backend="pallas"))(arrays)
    for shard in found.k_cache.addressable_shards:
        whole = found._asdict() | {"k_cache": shard.data}
        assert_results(Jax("xla"), whole, reference.cache.write(**call)._asdict(), call)


def test_float64_goes_into_an_8_bit_cache():
    call = write_call(dtype="float64", cache=E4M3, k_scale=0.3)
    with jax.enable_x64(True):
        found = jax_rope.cache.write(**call, backend="xla")
    assert_results(Jax("xla"), found._asdict(), reference.cache.write(**call)._asdict(), call)


def test_the_kernel_declines_adjacent_pairs_for_rows_of_an_odd_width():
    call = write_call(RopeSpec(8, pairing="adjacent_to_half"), widths=(8, 7), shared=True)
    with pytest.raises(UnsupportedError, match="rows of an even width"):
        check(Jax("interpret"), "write", call)


def test_an_export_writes_its_cache():
    call = write_call(cache=E4M3, k_scale=0.5)
    arrays = on(Jax("xla"), {name: each for name, each in call.items() if isinstance(each, np.ndarray)})
    exported = jax.export.export(jax.jit(lambda arrays: jax_rope.cache.write(**call | arrays)._asdict()))(arrays)
    found = jax.export.deserialize(exported.serialize()).call(arrays)
    assert_results(Jax("xla"), found, reference.cache.write(**call)._asdict(), call)


def test_lists_may_pass_through_jit():
    call = write_call(cache="float32", slots=[7, -1, 2], positions=[5, 6, 70_000])

    @jax.jit
    def step(slots, positions, cu_seqlens):
        written = jax_rope.cache.write(**call | {"slots": slots, "positions": positions})
        shifted = jax_rope.cache.shift(written.k_cache, slots, call["spec"], positions, source=slots)
        return shifted, jax_rope.make_positions(3, cu_seqlens=cu_seqlens)

    shifted, counted = step(call["slots"], call["positions"], [0, 1, 3])
    wanted = reference.cache.write(**call | {"positions": 2 * np.array(call["positions"])}).k_cache
    np.testing.assert_allclose(shifted, wanted, atol=2e-5)
    assert counted.tolist() == [0, 0, 1]
