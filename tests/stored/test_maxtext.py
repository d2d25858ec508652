"""cloudpickle stores our subclasses' code, which calls into the release that opens it."""

import pickle

import numpy as np
import pytest

from tests.backends import noise
from tests.stored.test_stored import FOLDERS

pytestmark = pytest.mark.maxtext


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_patched_modules(folder):
    from tests.stored.maxtext import layer

    norm, rotary = pickle.loads((folder / "maxtext.pickle").read_bytes())
    assert type(rotary).__module__ == "jax_rope.integrations.maxtext"
    stock, x, positions = layer(), noise(1, 3, 2, 128), np.array([[0, 5, 63]])
    wanted = stock.rotary_embedding(stock.query_norm(x), positions)
    np.testing.assert_allclose(rotary(norm(x), positions), wanted, atol=1e-4)
