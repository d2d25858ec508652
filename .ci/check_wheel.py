"""Uses the installed wheel where only the named framework is installed."""

import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import numpy as np

framework = sys.argv[1]
assert importlib.util.find_spec({"torch": "jax", "jax": "torch"}[framework]) is None
for name in ("shared_specs", "torch_rope", "jax_rope"):
    folder = Path(importlib.util.find_spec(name).origin).parent
    assert folder.is_relative_to(sys.prefix)
    assert (folder / "py.typed").exists()
importlib.import_module("_rope_kernels_plugins")

package = importlib.import_module(f"{framework}_rope")
assert package.__version__ == importlib.metadata.version("rope-kernels")
importlib.import_module(f"{framework}_rope._ops.rotate.kernel")
xp = importlib.import_module("torch" if framework == "torch" else "jax.numpy")
out = package.apply(xp.asarray([[[1.0, 0.0]]]), package.RopeSpec(2), [257], layout="thd")
np.testing.assert_allclose(np.asarray(out).ravel(), [np.cos(257), np.sin(257)], atol=1e-6)
assert importlib.import_module(f"{framework}_rope.__main__").main(["check", "--only=apply_angles", "--jobs=1"]) == 0
print(f"the wheel works with {framework} alone")
