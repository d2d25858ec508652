"""Finds Megatron-Core's functions, and puts routes in their place in every module."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from shared_specs._stock import is_defined_as
from torch_rope.integrations.megatron import _mhc, _mla, _q_projection, _qkv, _rotation
from torch_rope.integrations.megatron._bypasses import bypasses
from torch_rope.integrations.megatron._route import DECORATORS, Route, parts

_Function = Callable[..., Any]

_FUSIONS = (
    ("megatron.core.fusions.fused_mla_yarn_rope_apply", _mla.NAMES, _mla.ReroutedMla),
    ("megatron.core.fusions.fused_mhc_kernels", _mhc.NAMES, _mhc.ReroutedMhc),
)


class Rerouting:
    """Nested patches share one, so that a function which a model has kept follows whichever is in force."""

    def __init__(self, backend: str) -> None:
        from megatron import core
        from megatron.core.models.common.embeddings import rope_utils
        from megatron.core.transformer import MLATransformerConfig, TransformerConfig, attention

        self.backend: str | None = None
        self.routes: dict[_Function, Route] = {}
        self._parts: dict[Route, tuple[ModuleType, str]] = {}  # where each route finds what it stands in for
        self.qkv: _qkv.Option | None = None  # Set if `fused_single_qkv_rope` can be rerouted.
        self.q_projection: _q_projection.Option | None = None  # Set if `use_fused_mla_q_uproj` can be rerouted.
        self.skipped = _altered(rope_utils, ["apply_rotary_pos_emb"])
        if not self.skipped:
            has_engine = rope_utils.fused_apply_rotary_pos_emb_thd is not None
            route = _rotation.Rerouted(rope_utils.apply_rotary_pos_emb, core.__version__, has_engine, backend)
            self.routes[rope_utils.apply_rotary_pos_emb] = route
            self._parts[route] = rope_utils, _rotation.PARTS
            for path, names, kind in _FUSIONS:
                self._add_routes(path, names, kind, backend)
            if (reason := _qkv.obstacle(attention)) is None:
                self.qkv = _qkv.Option(attention)
            elif hasattr(TransformerConfig, "fused_single_qkv_rope"):
                self.skipped[f"{TransformerConfig.__module__}.TransformerConfig.fused_single_qkv_rope"] = reason
            if hasattr(MLATransformerConfig, _q_projection.OPTION):
                self.q_projection, rest = _q_projection.find()
                self.skipped[f"{MLATransformerConfig.__module__}.MLATransformerConfig.{_q_projection.OPTION}"] = rest
            self.skipped |= bypasses(Path(core.__file__).parent)
        self._replacements = {function: _replacement(function, route) for function, route in self.routes.items()}

    def switch(self, _: str | None, backend: str | None) -> None:
        """None puts the originals back."""
        new = self._replacements
        _rebind(new if backend is not None else {replacement: old for old, replacement in new.items()})
        self.backend = backend
        for route in self.routes.values():
            route.backend = backend
            route.skipped = parts(*self._parts[route])  # Only now, since some parts are routes themselves.

    def names(self) -> list[str]:
        """Under which the modules now hold a replacement."""
        return sorted(f"{module}.{name}" for module, _, name in _holders(self._replacements.values()))

    def _add_routes(self, path: str, names: Mapping[str, str], kind: Callable[..., Route], backend: str) -> None:
        if importlib.util.find_spec(path) is None:
            return
        try:
            module = importlib.import_module(path)
        except Exception as error:  # Megatron does without this module too, whatever it raises.
            self.skipped[path] = f"it cannot be imported: {error}"
            return
        self.skipped |= _altered(module, names)
        for name, pattern in names.items():
            if (function := getattr(module, name, None)) and f"{path}.{name}" not in self.skipped:
                self.routes[function] = kind(name, function, backend)
                self._parts[self.routes[function]] = module, pattern


def _replacement(original: _Function, route: Route) -> _Function:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return route(*args, **kwargs)

    return replacement


def _altered(module: ModuleType, names: Iterable[str]) -> dict[str, str]:
    reason = "other code has replaced it, and the kernel would discard that change"
    functions = {f"{module.__name__}.{name}": getattr(module, name, None) for name in names}
    return {name: reason for name, each in functions.items() if each and not is_defined_as(each, [name], DECORATORS)}


def _holders(functions: Iterable[_Function]) -> list[tuple[str, dict[str, Any], str]]:
    """Goes by identity, because Transformer Engine has another function of the same name."""
    wanted = set(map(id, functions))
    namespaces = [(module, getattr(each, "__dict__", None)) for module, each in list(sys.modules.items())]
    return [
        (module, namespace, name)
        for module, namespace in namespaces
        if isinstance(namespace, dict)  # A class may stand in for a module, and its namespace cannot be written.
        for name, value in list(namespace.items())
        if id(value) in wanted
    ]


def _rebind(replacements: dict[_Function, _Function]) -> None:
    for _, namespace, name in _holders(replacements):
        # A module that is known by two names comes up twice.
        namespace[name] = replacements.get(namespace[name], namespace[name])
