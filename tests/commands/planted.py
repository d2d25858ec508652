"""`check` on a kernel with a planted defect: `python -m tests.commands.planted FRAMEWORK DEFECT OPTION...`."""

import importlib
import os
import sys
from unittest import mock

from tests.machine import GPU


def _in_triton(defect):
    import triton
    import triton.language as tl

    from torch_rope._device import rotate

    @triton.jit
    def wrong(u, v, cos_sin):
        cos_u, sin_u, cos_v, sin_v = cos_sin
        return (u * cos_u + v * sin_u).to(u.dtype), (v * cos_v + u * sin_v).to(u.dtype)

    @triton.jit
    def broken(u, v, cos_sin):
        tl.static_assert(False, "this kernel does not compile")

    globals()["tl"] = tl  # A kernel sees only global names.
    rotate.rotate_pairs = {"wrong": wrong, "broken": broken}[defect]
    return "triton"


def _in_pallas(defect):
    from jax_rope._device import parts, rotate

    def wrong(u, v, cos, sin, right=rotate.rotate_pairs):
        return right(u, v, cos, [-each for each in sin])

    def broken(*_):
        raise NotImplementedError("this kernel does not compile")

    parts.rotate_pairs = rotate.rotate_pairs = {"wrong": wrong, "broken": broken}[defect]
    return "pallas" if GPU else "interpret"


def crashing_framework():
    """JAX's, but its process dies in the operation whose operand is float32, as it can in a compiler."""
    from jax_rope._commands import checking

    with mock.patch("jax.config.update"):  # The test's own process calls this too, and must keep its settings.
        framework = checking.framework()

    def both_ways(call, arrays, *rest):
        if arrays[0].dtype == "float32":
            os._exit(1)
        return framework.both_ways(call, arrays, *rest)

    return framework._replace(both_ways=both_ways)


if __name__ == "__main__":
    name, defect, *options = sys.argv[1:]
    backend = {"torch": _in_triton, "jax": _in_pallas}[name](defect)
    main = importlib.import_module(f"{name}_rope.__main__").main
    print("exit status", main(["check", f"--backend={backend}", "--jobs=1", *options]))
