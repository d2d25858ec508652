import dataclasses

import numpy as np
import pytest

from shared_specs import QkNorm, RopeSpec, reference, reordering
from shared_specs._rotation import PAIRINGS
from tests.backends import noise

SPEC, SIZES = RopeSpec(8, 100.0), {"heads": 4, "kv_heads": 2, "head_dim": 12}


@pytest.mark.parametrize("more", [{}, {"gate": "per_head", "v_dim": 4}, {"gate": "per_group"}])
@pytest.mark.parametrize("orders", [("blocked", "grouped"), ("grouped", "blocked"), ("blocked", "blocked")])
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_reordered_weights_attend_alike(pairing, orders, more):
    new_spec = dataclasses.replace(SPEC, pairing=pairing, placement="trailing")
    rows, channels = reordering(SPEC, new_spec, order=orders[0], new_order=orders[1], **SIZES, **more)
    x, weight, gains = noise(3, 5), noise(len(rows), 5, seed=1), noise(2, 12, seed=2)

    def attended(weight, gains, spec, order):
        options = {"norm": QkNorm(*gains), "order": order, "layout": "thd"}
        q, k, *rest = reference.qkv.project(x, weight, spec, [0, 7, 30], **options, **SIZES, **more)
        return np.einsum("shd,tgd->sthg", q, k), *rest

    both = attended(weight[rows], gains[:, channels], new_spec, orders[1]), attended(weight, gains, SPEC, orders[0])
    for got, want in zip(*both, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-11)


def test_other_angles_are_refused():
    with pytest.raises(ValueError, match="in more than pairing and placement"):
        reordering(SPEC, RopeSpec(8, 200.0), **SIZES)
