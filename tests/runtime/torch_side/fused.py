"""Each fused operation as a function of two tensors, for the tests of compilers, transforms and meshes."""

from typing import NamedTuple

import torch
from torch.distributed.tensor import Replicate, Shard

import torch_rope
from shared_specs import MhcSpec, QkNorm, RopeSpec, Tables
from tests.backends import noise

SPEC = RopeSpec(32, pairing="adjacent_to_half", placement="trailing")
_MHC = MhcSpec(iterations=2)
_SHIFTED = MhcSpec(iterations=2, shifted=True)


class Operation(NamedTuple):
    call: object  # of two tensors, the positions and the backend
    shapes: tuple  # with None for the sequence
    placements: tuple  # on a mesh of context x tensor
    dtype: torch.dtype = torch.float32

    def tensors(self, length, device):
        shapes = ([length if size is None else size for size in shape] for shape in self.shapes)
        values = (noise(*shape, seed=seed) / 4 for seed, shape in enumerate(shapes))
        return [torch.tensor(each, device=device).to(self.dtype).requires_grad_() for each in values]


def _norm(x, weight, positions, backend):
    return [torch_rope.rms_norm_apply(x, weight, SPEC, positions, backend=backend)]


def _split(kv, k_rope, positions, backend):
    return list(torch_rope.mla.split_kv(kv, k_rope, SPEC, positions, v_dim=16, backend=backend))


def _qkv(packed, other, positions, backend):
    return list(
        torch_rope.qkv.split(packed * other, SPEC, positions, heads=4, kv_heads=2, order="grouped", backend=backend)
    )


def _qkv_norm(packed, weight, positions, backend):
    angles = positions[:, None] / torch.arange(1, 17, device=positions.device)
    tables, options = Tables.from_angles(angles, rotary_dim=32), {"heads": 4, "kv_heads": 2, "backend": backend}
    return list(torch_rope.qkv.split(packed, tables, norm=QkNorm(weight, None), order="grouped", **options))


def _qkv_across(packed, weight, positions, backend):
    norm = QkNorm(weight, weight[:64], across_heads=True)
    return list(torch_rope.qkv.split(packed, SPEC, positions, heads=4, kv_heads=2, norm=norm, backend=backend))


def _qkv_gated(packed, weight, positions, backend):
    options = {"heads": 2, "kv_heads": 2, "gate": "per_head", "order": "grouped", "q_factor": positions / 8}
    norm = QkNorm(weight, None, values=True)
    return list(torch_rope.qkv.split(packed, SPEC, positions, norm=norm, backend=backend, **options))


def _qkv_unrotated(packed, weight, positions, backend):
    options = {"heads": 6, "kv_heads": 2, "k_is_v": True, "order": "grouped", "q_factor": 0.5}
    return list(torch_rope.qkv.split(packed, None, norm=QkNorm(weight, None), backend=backend, **options))


def _tables_by_head(x, angles, positions, backend):
    return [
        torch_rope.apply(x, Tables.from_angles(angles.detach(), rotary_dim=64, per_head=True), backend=backend) + angles
    ]


def _qkv_project(x, weight, positions, backend):
    options = {"heads": 2, "kv_heads": 2, "order": "grouped", "bias": weight[:, 0], "backend": backend}
    return list(torch_rope.qkv.project(x, weight, SPEC, positions, norm=QkNorm(None, None), **options))


def _qkv_project_three(x, weight, positions, backend):
    weights = weight, weight * 2, -weight
    return list(torch_rope.qkv.project(x, weights, SPEC, positions, heads=2, kv_heads=2, backend=backend))


def _join(x, weight, positions, backend):
    norms = QkNorm(weight, None, eps=0.5), QkNorm(-weight, weight)
    streams = (x, x * 2, -x), (x.sin(), x, x)
    return list(torch_rope.qkv.join(streams, (SPEC, None), (positions, None), norm=norms, backend=backend))


def _project(x, weight, positions, backend):
    return [torch_rope.mla.project_q(x, weight, SPEC, positions, heads=2, backend=backend)]


def _project_quantised(x, weight, positions, backend):
    query = torch_rope.mla.project_q(x, weight, SPEC, positions, heads=2, quantize="both", backend=backend)
    return [query.dequantize(), query.dequantize("columnwise")]


def _quantize(x, other, positions, backend):
    both = torch_rope.mxfp8.quantize(x + other, "both", backend=backend)
    return [both.dequantize(), both.dequantize("columnwise")]


def _mhc_parameters(weight):
    return weight, weight[0, :3], weight[:, 0]


def _hyper_connect(x, weight, positions, backend):
    return [torch_rope.mhc.hyper_connect(x, torch.sin, *_mhc_parameters(weight), _MHC, backend=backend)]


def _mhc_chain(x, weight, positions, backend):
    mhc, rest = torch_rope.mhc, (*_mhc_parameters(weight), _SHIFTED)
    line, carry = mhc.enter(x, *rest, backend=backend)
    line, carry = mhc.advance(carry, line, *rest, gain=weight[1, :16], backend=backend)
    return [mhc.leave(carry, line, backend=backend)]


def _mhc_in_steps(x, weight, positions, backend):
    mhc = torch_rope.mhc
    h_pre, h_post, h_res = mhc.coefficients(x, *_mhc_parameters(weight), _MHC, backend=backend)
    h_res = mhc.sinkhorn(h_res, _MHC, backend=backend)
    return [mhc.combine(x, mhc.aggregate(x, h_pre, backend=backend), h_post, h_res, weight[1, :16], backend=backend)]


_R, _HEADS, _PACKED = Replicate(), (2, None, 2, 64), (2, None, 256)
_BOTH, _TOKENS = [Shard(1), Shard(2)], [Shard(1), _R]
_PRODUCT = ((2, None, 16), (128, 16)), (_TOKENS, [_R, Shard(0)]), torch.float16
_STREAMS = ((2, None, 2, 16), (8, 32)), ([Shard(1), Shard(0)], [_R, _R])
OPERATIONS = {
    "norm": Operation(_norm, (_HEADS, (64,)), (_BOTH, [_R, _R])),
    "split": Operation(_split, (_HEADS, (2, None, 1, 32)), (_BOTH, _TOKENS)),
    "qkv": Operation(_qkv, (_PACKED, _PACKED), (_BOTH, _BOTH)),
    "qkv with a norm and tables": Operation(_qkv_norm, (_PACKED, (32,)), (_BOTH, [_R, _R])),
    "qkv across heads": Operation(_qkv_across, (_PACKED, (128,)), (_TOKENS, [_R, _R])),
    "qkv with gates": Operation(_qkv_gated, (_PACKED, (32,)), (_BOTH, [_R, _R])),
    "qkv without a rotation": Operation(_qkv_unrotated, (_PACKED, (32,)), (_BOTH, [_R, _R])),
    "tables by head": Operation(_tables_by_head, (_HEADS, _HEADS), (_BOTH, _BOTH)),
    "qkv projection": Operation(_qkv_project, ((2, None, 64), (384, 64)), *_PRODUCT[1:]),
    "qkv projection by three": Operation(_qkv_project_three, ((2, None, 64), (128, 64)), *_PRODUCT[1:]),
    "qkv join": Operation(_join, (_HEADS, (64,)), ([Shard(0), Shard(2)], [_R, _R])),
    "project": Operation(_project, *_PRODUCT),
    "project quantised": Operation(_project_quantised, *_PRODUCT),
    "quantize": Operation(_quantize, (_HEADS, _HEADS), (_BOTH, _BOTH)),
    "hyper_connect": Operation(_hyper_connect, *_STREAMS),
    "mhc chain": Operation(_mhc_chain, *_STREAMS),
    "mhc in steps": Operation(_mhc_in_steps, *_STREAMS),
}


def with_gradients(outs, tensors):
    return [*outs, *torch.autograd.grad(outs, tensors, [out.detach() for out in outs])]


def assert_close(actual, expected):
    """An element on the edge between two MXFP8 codes may take either."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = 2e-5 if want.dtype == torch.float32 else 1e-2
        assert (got - want).float().norm() <= tolerance * want.float().norm()
