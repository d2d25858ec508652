"""Multi-head latent attention's queries, keys and values."""

from typing import Any

import numpy as np

from shared_specs import _checks, _layouts
from shared_specs._ops import blocked_scales
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._ops import projection as projection_rules
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs.reference import mxfp8
from shared_specs.reference._rotation import apply, sources

__all__ = ["project_q", "split_kv"]


def split_kv(
    kv: Any, k_rope: Any, spec: RopeSpec | Tables, positions: Any = None, *, v_dim: int, layout: str = "bshd"
) -> Any:
    """The last `v_dim` channels of `kv` are the value. The key is the others, followed by `k_rope` rotated."""
    _checks.check_ndarrays(kv=kv, k_rope=k_rope)
    mla_kv_rules.mla_key(spec)
    v_dim = mla_kv_rules.check_split(kv, k_rope, spec.rotary_dim, v_dim, layout)
    sources({"k_rope": k_rope}, spec, positions, layout)
    plain, value = np.split(kv.astype(np.float64), [kv.shape[-1] - v_dim], axis=-1)
    shared = np.broadcast_to(apply(k_rope, spec, positions, layout=layout), (*kv.shape[:-1], spec.rotary_dim))
    return np.concatenate([plain, shared], axis=-1), value


def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: str | None = None,
    scale_layout: str = "plain",
    layout: str = "bshd",
) -> Any:
    """`x @ weight.T`, cut into heads and rotated. With `quantize`, that is rounded to float32 and quantised."""
    _checks.check_ndarrays(x=x, weight=weight)
    mla_kv_rules.mla_key(spec)
    unmade = projection_rules.check_projection(x, weight, spec.rotary_dim, heads, None, layout)
    sources({"the resulting query": unmade}, spec, positions, layout)
    width, axis = unmade.shape[-1], _layouts.token_axis(layout)
    blocked_scales.check("the query", unmade.shape, quantize, axis, scale_layout)
    product = (x.astype(np.float64) @ weight.astype(np.float64).T).reshape(*x.shape[:-1], heads, width)
    query = apply(np.moveaxis(product, -2, layout.index("h")), spec, positions, layout=layout)
    if quantize is None:
        return query
    return mxfp8.quantize(query.astype(np.float32), quantize, axis=axis, scale_layout=scale_layout)
