"""What the stored files hold, in public names alone, so that any release can write them."""

import operator

import numpy as np

import shared_specs as specs
from shared_specs import MhcSpec, RopeSpec

MLA = RopeSpec(32, scaling=specs.Yarn(4.0, 64), pairing="adjacent_to_half", placement="trailing")
MHC = MhcSpec(iterations=2, eps_inside_root=True)
LONG = RopeSpec(4, scaling=specs.LongRope([1.0, 1.5], [2.0, 3.0], 16, factor=4.0))

VALUES = {
    "plain": RopeSpec(8, 500_000.0),
    "linear": RopeSpec(8, scaling=specs.Linear(3.0), pairing="adjacent", amplitude=0.5),
    "dynamic": RopeSpec(8, scaling=specs.DynamicNTK(2.0, 16)),
    "dynamic, fixed": RopeSpec(8, scaling=specs.DynamicNTK(2.0, 16)).at_length(50),
    "yarn": MLA,
    "long": LONG,
    "long, fixed": LONG.at_length(20),
    "llama": RopeSpec(8, scaling=specs.Llama3(8.0, 1.0, 4.0, 64)),
    "proportional": RopeSpec(8, scaling=specs.Proportional(0.5)),
    "multimodal": RopeSpec(8, axes=specs.mrope_axes([2, 1, 1], "interleaved")),
    "axial": RopeSpec.axial([4, 4], 100.0),
    "mhc": MHC,
    "group": specs.ContextParallel(4, 3, "striped"),
}

_SHAPES = {
    "q": (1, 3, 2, 64),
    "k": (1, 3, 1, 32),
    "q_weight": (64,),
    "k_weight": (32,),
    "table": (5, 16),
    "hidden": (1, 3, 16),
    "projection": (128, 16),
    "streams": (3, 2, 8),
    "mhc_weight": (8, 16),
}
CONSTANTS = ("table",)  # the float inputs that take no gradient


def exact_values(shapes):
    """Values that every float dtype holds exactly, by a formula that no release of NumPy can change."""
    values = {
        name: ((np.arange(np.prod(shape)) ** 2 * 37 + 11 * len(name)) % 255 - 127).reshape(shape) / np.float32(128)
        for name, shape in shapes.items()
    }
    return {
        name: value.astype(np.float16 if name in ("hidden", "projection") else np.float32)
        for name, value in values.items()
    }


def inputs():
    return exact_values(_SHAPES) | {"positions": np.int32([0, 77, 2**31 - 1]), "rows": np.int32([4, 0, 2])}


def every_operation(on, backend, given):
    """`on` is `torch_rope` or `jax_rope`."""
    q, k, table, positions, x = (given[name] for name in ("q", "k", "table", "positions", "streams"))
    weights, product = (given["q_weight"], given["k_weight"]), (given["hidden"], given["projection"])
    mhc = given["mhc_weight"], given["mhc_weight"][0, :3], given["mhc_weight"][:, 0]
    h_pre, h_post, h_res = on.mhc.coefficients(x, *mhc, MHC, backend=backend)
    branch = on.mhc.aggregate(x, h_pre, backend=backend)
    quantised = on.mxfp8.quantize(q, "both", backend=backend)
    return [
        *on.apply((q, k), MLA, positions, backend=backend),
        on.apply(q, VALUES["multimodal"], on.make_positions(3, offset=positions[1]), inverse=True, backend=backend),
        on.apply_cos_sin(q, table[:3], table[2:], rotary_dim=16, backend=backend),
        on.apply_angles(q, table, rotary_dim=32, rows=given["rows"], pairing="adjacent", backend=backend),
        *on.rms_norm_apply((q, k), weights, MLA, positions, zero_centered=True, backend=backend),
        *on.mla.split_kv(q, k, MLA, positions, v_dim=16, backend=backend),
        on.mla.project_q(*product, MLA, positions, heads=2, backend=backend),
        on.mla.project_q(*product, MLA, positions, heads=2, quantize="rowwise", backend=backend).dequantize(),
        quantised.dequantize(),
        quantised.dequantize("columnwise"),
        on.mhc.combine(x, branch, h_post, on.mhc.sinkhorn(h_res, MHC, backend=backend), x[0, 0], backend=backend),
        on.mhc.hyper_connect(x, lambda y: y * y, *mhc, MHC, backend=backend),
    ]


def functions(package):
    """A user's module may hold any of these, as in `self.rotate = functools.partial(torch_rope.apply, spec=spec)`."""
    names = "apply apply_angles apply_cos_sin explain make_positions mrope_axes rms_norm_apply shard unshard"
    names += " mla.project_q mla.split_kv mxfp8.quantize mhc.hyper_connect"
    return operator.attrgetter(*names.split())(package)
