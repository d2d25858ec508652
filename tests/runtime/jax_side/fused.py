"""Each fused operation as a function of arrays, for the tests of transforms and meshes.

Run as a script on a GPU, it checks the real kernels on the first device's shard under a mock topology.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from shared_specs import MhcSpec, QkNorm, RopeSpec, Tables
from tests.backends import noise
from tests.runtime.jax_side import meshes
from tests.runtime.jax_side.meshes import SHARDED

SPEC = RopeSpec(64, pairing="adjacent_to_half", placement="trailing")
POSITIONS = np.arange(4 * 64, dtype=np.int32).reshape(4, 64) * 999
TOKENS = P("data", "context")
_MHC = MhcSpec(iterations=2)
_SHIFTED = MhcSpec(iterations=2, shifted=True)


class Operation(NamedTuple):
    call: object  # of two arrays, the positions and the backend
    shapes: tuple
    specs: tuple
    out_spec: object = SHARDED

    def arrays(self):
        return [noise(*shape, seed=seed) / 4 for seed, shape in enumerate(self.shapes)]


def _norm(x, weight, positions, backend):
    return [jax_rope.rms_norm_apply(x, weight, SPEC, positions, backend=backend)]


def _split(kv, k_rope, positions, backend):
    return list(jax_rope.mla.split_kv(kv, k_rope, SPEC, positions, v_dim=32, backend=backend))


def _qkv(packed, other, positions, backend):
    groups = packed.shape[-1] // 256
    options = {"heads": 2 * groups, "kv_heads": groups, "order": "grouped", "backend": backend}
    return list(jax_rope.qkv.split(packed + other, SPEC, positions, **options))


def _qkv_norm(packed, weight, positions, backend):
    groups, angles = (
        packed.shape[-1] // 256,
        positions[..., None].astype(np.float32) * np.float32(2.0) ** -np.arange(32, dtype=np.float32),
    )
    options = {"heads": 2 * groups, "kv_heads": groups, "order": "grouped", "backend": backend}
    return list(
        jax_rope.qkv.split(packed, Tables.from_angles(angles, rotary_dim=64), norm=QkNorm(weight, None), **options)
    )


def _qkv_across(packed, weight, positions, backend):
    norm = QkNorm(weight, weight[:64], across_heads=True)
    return list(jax_rope.qkv.split(packed, SPEC, positions, heads=2, kv_heads=1, norm=norm, backend=backend))


def _qkv_gated(packed, weight, positions, backend):
    groups = packed.shape[-1] // 256
    options = {
        "heads": groups,
        "kv_heads": groups,
        "gate": "per_head",
        "order": "grouped",
        "q_factor": positions % 7 / 4,
    }
    norm = QkNorm(weight, None, values=True)
    return list(jax_rope.qkv.split(packed, SPEC, positions, norm=norm, backend=backend, **options))


def _qkv_unrotated(packed, weight, positions, backend):
    groups = packed.shape[-1] // 256
    options = {"heads": 3 * groups, "kv_heads": groups, "k_is_v": True, "order": "grouped", "q_factor": 0.5}
    return list(jax_rope.qkv.split(packed, None, norm=QkNorm(None, weight), backend=backend, **options))


def _tables_by_head(x, angles, positions, backend):
    tables = Tables.from_angles(jax.lax.stop_gradient(angles), rotary_dim=64, per_head=True)
    return [jax_rope.apply(x, tables, backend=backend) + angles]


def _project(x, weight, positions, backend):
    query = jax_rope.mla.project_q(
        x, weight, SPEC, positions, heads=len(weight) // 96, quantize="both", backend=backend
    )
    return [query.dequantize(), query.dequantize("columnwise")]


def _quantize(x, other, positions, backend):
    both = jax_rope.mxfp8.quantize(x + other, "both", backend=backend)
    return [both.dequantize(), both.dequantize("columnwise")]


def _hyper_connect(x, weight, positions, backend):
    return [jax_rope.mhc.hyper_connect(x, jnp.sin, weight, weight[0, :3], weight[:, 0], _MHC, backend=backend)]


def _mhc_chain(x, weight, positions, backend):
    mhc, rest = jax_rope.mhc, (weight, weight[0, :3], weight[:, 0], _SHIFTED)
    line, carry = mhc.enter(x, *rest, backend=backend)
    line, carry = mhc.advance(carry, line, *rest, gain=weight[1, :16], backend=backend)
    return [mhc.leave(carry, line, backend=backend)]


def _mhc_in_steps(x, weight, positions, backend):
    mhc = jax_rope.mhc
    h_pre, h_post, h_res = mhc.coefficients(x, weight, weight[0, :3], weight[:, 0], _MHC, backend=backend)
    return [mhc.combine(x, mhc.aggregate(x, h_pre, backend=backend), h_post, h_res, weight[1, :16], backend=backend)]


_QUANTISING = ("project", "quantize")
_STREAMS = ((4, 64, 2, 16), (8, 32)), (_ALL_TOKENS := P("data", ("context", "tensor")), P()), _ALL_TOKENS
OPERATIONS = {
    "norm": Operation(_norm, ((4, 64, 6, 96), (96,)), (SHARDED, P())),
    "split": Operation(_split, ((4, 64, 6, 96), (4, 64, 1, 64)), (SHARDED, TOKENS)),
    "qkv": Operation(_qkv, ((4, 64, 512),) * 2, (P("data", "context", "tensor"),) * 2),
    "qkv with a norm and tables": Operation(_qkv_norm, ((4, 64, 512), (64,)), (P("data", "context", "tensor"), P())),
    "qkv across heads": Operation(_qkv_across, ((4, 64, 256), (128,)), (_ALL_TOKENS, P()), _ALL_TOKENS),
    "qkv with gates": Operation(_qkv_gated, ((4, 64, 512), (64,)), (P("data", "context", "tensor"), P())),
    "qkv without a rotation": Operation(_qkv_unrotated, ((4, 64, 512), (64,)), (P("data", "context", "tensor"), P())),
    "tables by head": Operation(_tables_by_head, ((4, 64, 6, 64),) * 2, (SHARDED, SHARDED)),
    "project": Operation(_project, ((4, 64, 16), (6 * 96, 16)), (TOKENS, P("tensor"))),
    "quantize": Operation(_quantize, ((4, 64, 6, 32),) * 2, (SHARDED, SHARDED)),
    "hyper_connect": Operation(_hyper_connect, *_STREAMS),
    "mhc chain": Operation(_mhc_chain, *_STREAMS),
    "mhc in steps": Operation(_mhc_in_steps, *_STREAMS),
}


def assert_close(actual, expected, name=None):
    """Of an operation whose `name` says that it quantises, an element between two MXFP8 codes may take either."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        wrong = np.mean(~np.isclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max()))
        assert wrong < 1e-3 if name in _QUANTISING else wrong == 0


def both_ways(call, *arrays):
    outs, back = jax.vjp(call, *arrays)
    return outs, back([jnp.ones_like(out) * jnp.arange(out.shape[-1]).reshape(1, 1, 1, -1) for out in outs])


@jax.default_matmul_precision("highest")
def check(devices, mode, name, backend, real_collectives=True):
    operation = OPERATIONS[name]
    mesh = meshes.make_mesh(devices, AxisType.Explicit if mode == "explicit" else AxisType.Auto)

    def call(a, b, positions):
        return operation.call(a, b, positions, backend)

    tokens = P(*operation.specs[0][:2])
    if mode == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=(*operation.specs, tokens), out_specs=operation.out_spec)
    placed = [meshes.place(mesh, *pair) for pair in zip(operation.arrays(), operation.specs, strict=True)]
    placed.append(meshes.place(mesh, POSITIONS, tokens))
    jax.clear_caches()
    with jax.set_mesh(mesh), meshes.kernel_shapes() as shapes:
        assert not meshes.collectives(jax.jit(call).lower(*placed).compile())
        compiled = jax.jit(lambda *x: both_ways(lambda a, b: call(a, b, x[2]), *x[:2])).lower(*placed).compile()
        outs, grads = compiled(*placed)
    assert set(meshes.collectives(compiled)) <= {"all-reduce"}
    assert all(out.sharding.is_equivalent_to(jax.NamedSharding(mesh, operation.out_spec), 4) for out in outs)
    if backend == "pallas":
        assert min(map(math.prod, shapes)) * 8 <= (placed[0] if name.startswith("qkv") else outs[0]).size
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        expected = both_ways(lambda a, b: operation.call(a, b, POSITIONS, "xla"), *operation.arrays())
    for got, want in zip(jax.tree.leaves((outs, grads)), jax.tree.leaves(expected), strict=True):
        if real_collectives or got.addressable_shards[0].data.size * 8 == got.size:  # Then nothing was summed.
            for shard in got.addressable_shards:
                assert_close(np.asarray(shard.data), np.asarray(want)[shard.index], name)
    return compiled


if __name__ == "__main__":
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    for each in meshes.MODES:
        for operation_name in OPERATIONS:
            assert "mosaic_gpu" in check(jax.devices(), each, operation_name, "pallas", False).as_text()
            print("passed", each, operation_name)
