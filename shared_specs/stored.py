"""Reading what earlier releases stored, in any framework. Nothing writes these forms."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def keep_module_names(package: ModuleType) -> None:
    """A pickle of format version 1 names a function by the private module that then defined it."""
    former = {package: ("_api", "_norm", "_packing"), package.mla: ("_project", "_split"), package.mxfp8: ("_mxfp8",)}
    sys.modules.update({f"{package.__name__}.{name}": module for module, names in former.items() for name in names})


def with_typed_scales(state: Mapping[str, Any], typed: Callable[[Any], Any]) -> dict[str, Any]:
    """The fields of a pickled `Mxfp8`. Format versions 1 and 2 held its scales as `uint8`."""
    names = [name for name in ("rowwise_scales", "columnwise_scales") if state[name] is not None]
    return {**state, **{name: typed(state[name]) for name in names}}
