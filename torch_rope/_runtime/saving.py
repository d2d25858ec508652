"""Lets `torch.export.save` and `load` hold the dtype of MXFP8's scales, which torch 2.11 does not know.

torch's serialiser takes over a second to import, so it is told when a program first imports it.
"""

import importlib.abc
import importlib.machinery
import sys
from typing import Any

import torch

from torch_rope._runtime import compat


class _WhenImported(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != compat.SERIALISER:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_tell(module: Any) -> None:
            run(module)
            compat.add_scale_dtype(module)

        spec.loader.exec_module = run_and_tell
        return spec


def allow_scales() -> None:
    if compat.SERIALISER in sys.modules:
        compat.add_scale_dtype(sys.modules[compat.SERIALISER])
    elif torch.__version__ < "2.16":  # That release is known to need nothing.
        sys.meta_path.insert(0, _WhenImported())
