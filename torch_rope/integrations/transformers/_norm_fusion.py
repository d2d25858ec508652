"""Recompiles an attention method so that its norms wait for the rotary call that they feed."""

import ast
import linecache
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

import torch

from torch_rope.integrations.transformers import _flow, _norm_probe, _pending
from torch_rope.integrations.transformers._guard import nested
from torch_rope.integrations.transformers._norm_probe import Norm
from torch_rope.integrations.transformers._rebinding import add_global
from torch_rope.integrations.transformers._recipe import Recipe


class Fusion:
    """Edits the methods of one class, and remembers what it found for the report."""

    def __init__(
        self, model: torch.nn.Module, recipes: Mapping[Callable[..., Any], Recipe], backend: str, cleanup: ExitStack
    ) -> None:
        self._model, self._recipes, self._backend, self._cleanup = model, recipes, backend, cleanup
        # For each attribute that holds a norm which waits: all that wait for the same call, itself included.
        self.partners: dict[str, list[str]] = {}
        self.norms: list[Norm] = []
        self.lacks_source = False

    def edit(self, function: FunctionType, replaced: set[str]) -> CodeType:
        """The function's code, with `self.norm(x)` as `defer(self.norm, x)` wherever the rotary call can take that."""
        code, namespace = function.__code__, function.__globals__
        rotary = {
            name: self._recipes[namespace[name]]
            for name in replaced - {*code.co_varnames, *code.co_cellvars}
            if namespace[name] in self._recipes
        }
        if not rotary or not any(map(_flow.NORM.fullmatch, code.co_names)):
            return code
        if (source := _source(function)) is None:
            self.lacks_source = True
            return code
        module, definition = source
        links = list(_flow.links(definition.body, rotary, {*code.co_varnames} - {*code.co_cellvars}))
        for link in links:
            if _all_members_wait(link.rotary, links, rotary):
                self.partners[link.attribute] = [each.attribute for each in links if each.rotary is link.rotary]
        held = {link.attribute for link in links}
        paths = self._model.named_modules(remove_duplicate=False)
        norms = _norm_probe.identify([each for path, each in paths if path.rpartition(".")[2] in held])
        if not norms:
            return code
        self.norms += norms
        defer = add_global(namespace, "defer", _pending.deferring(norms), self._cleanup)
        for link in links:
            link.norm.func, link.norm.args = ast.Name(defer, ast.Load()), [link.norm.func, *link.norm.args]
            if isinstance(callee := link.rotary.func, ast.Name) and callee.id in rotary:  # q and k may share the call.
                fusing = _pending.fusing(rotary[callee.id], namespace[callee.id], self._backend)
                callee.id = add_global(namespace, callee.id, fusing, self._cleanup)
        return _compiled(ast.fix_missing_locations(module), code) or code


def _all_members_wait(call: ast.Call, links: list[_flow.Link], rotary: Mapping[str, Recipe]) -> bool:
    """The kernel normalises all that it rotates, or none of it."""
    signature = rotary[ast.unparse(call.func)].signature
    given = [*zip(signature.names, call.args, strict=False), *[(each.arg, each.value) for each in call.keywords]]
    members = {ast.unparse(value) for name, value in given if name in signature.members}
    return members <= {"None", *[link.variable for link in links if link.rotary is call]}


def _source(function: FunctionType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Its file and its definition there. None unless they compile to the very code that is running."""
    code = function.__code__
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        if _compiled(module, code) != code:
            return None
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            start = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if start == code.co_firstlineno:
                return module, node
    return None


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, though never run, because a function's bytecode depends on its surroundings."""
    codes = nested(compile(module, like.co_filename, "exec", dont_inherit=True))
    place = like.co_qualname, like.co_firstlineno
    return next((code for code in codes if (code.co_qualname, code.co_firstlineno) == place), None)
