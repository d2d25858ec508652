"""Makes one module call other global functions than the rest of its class does.

The module gets a subclass whose methods are copies with some global names changed, and the replacements go into the
same globals under those new names until the patch is undone. Nothing that other modules see changes, and
`torch.compile` sees ordinary code. A `Guard` hands each call back to the class while anything that was copied or
replaced is no longer what the class would run.
"""

import dis
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn.utils import parametrize

from torch_rope.integrations.transformers._guard import Globals, Guard, foreign_code, nested

_ORIGINAL = "_rope_kernels_original"


class Rewrite:
    """A `subclass` with copies of the methods that reach a global whose name matches `wanted`, by any route.

    `replace` returns such a global's replacement, or the reason why it has none. `edit` takes a function and
    the names of the globals that were replaced in it, and returns the code that its copy starts from.
    `cleanup` collects the steps that take the new names out of the globals again. A `forward` replaces the class's.
    """

    def __init__(
        self,
        cls: type,
        wanted: re.Pattern[str],
        replace: Callable[[Any], Callable[..., Any] | str],
        edit: Callable[[FunctionType, set[str]], CodeType],
        cleanup: ExitStack,
        forward: Any = None,
    ) -> None:
        self.replaced: dict[str, Callable[..., Any]] = {}  # the originals, by their full names
        self.skipped: dict[str, str] = {}
        self.guard = Guard()
        self._wanted, self._replace, self._edit, self._cleanup = wanted, replace, edit, cleanup
        self._copies: dict[FunctionType, FunctionType] = {}
        own = {base: self._methods(base) for base in cls.__mro__ if base not in torch.nn.Module.__mro__}
        if forward is not None:
            own[cls]["forward"] = self.guard.guarded(cls, "forward", forward, is_static=False)
        self.subclass = _subclass(cls, own) if any(own.values()) else None

    def _methods(self, base: type) -> dict[str, Any]:
        methods = {}
        for name, member in vars(base).items():
            function = member.__func__ if isinstance(member, staticmethod) else member
            if not isinstance(function, FunctionType) or name.startswith("__"):
                continue
            if (copy := self._copy(function)) is not function:
                methods[name] = self.guard.guarded(base, name, copy, is_static=function is not member)
            elif self._wanted.search(name):
                self.skipped[f"{base.__module__}.{function.__qualname__}"] = "it is a method, which cannot be probed"
        return methods

    def _copy(self, function: FunctionType) -> FunctionType:
        if function in self._copies:
            return self._copies[function]
        self._copies[function] = function  # A function may reach itself.
        namespace, renames = function.__globals__, {}
        for name in {name for code in nested(function.__code__) for name in code.co_names} & namespace.keys():
            if (new := self._new_global(function, name)) is not namespace[name]:
                renames[name] = add_global(namespace, name, new, self._cleanup)
                self.guard.stock.pin(Globals(namespace), name)
        # A decorator holds the real method in its closure.
        closure = [self._new_cell(cell) for cell in function.__closure__ or ()]
        if renames or any(new is not old for new, old in zip(closure, function.__closure__ or (), strict=True)):
            code = _renamed(self._edit(function, set(renames)), renames)
            copy = FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(closure))
            for attribute in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
                setattr(copy, attribute, getattr(function, attribute))
            vars(copy).update(vars(function))
            self._copies[function] = copy
            # Someone may keep a bound method for longer than the new names last.
            self._cleanup.callback(setattr, copy, "__code__", function.__code__)
        return self._copies[function]

    def _new_global(self, caller: FunctionType, name: str) -> Any:
        value, label = caller.__globals__[name], f"{caller.__globals__.get('__name__')}.{name}"
        is_helper = isinstance(value, FunctionType) and value.__globals__ is caller.__globals__
        new, reason = value, None
        if self._wanted.search(name) and callable(value):
            found = foreign_code(caller.__globals__, name) or self._replace(value)
            new, reason = (value, found) if isinstance(found, str) else (found, None)
        probed = new is not value
        if is_helper and not probed:
            new = self._copy(value)
        if new is not value and not _only_loaded_as_global(caller.__code__, name):
            new, reason = value, f"{caller.__qualname__} also has an attribute of that name"
        if new is value and reason is not None:
            self.skipped[label] = reason
        elif probed:
            self.replaced[label] = value
            self.guard.add_rotary(value)
        return new

    def _new_cell(self, cell: CellType) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # The cell is empty.
            return cell
        if not isinstance(value, FunctionType) or self._copy(value) is value:
            return cell
        self.guard.cells.pin(cell, "cell_contents")
        return CellType(self._copy(value))


def add_global(namespace: dict[str, Any], label: str, value: Any, cleanup: ExitStack) -> str:
    name = f"_rope_kernels_{label}_{id(value):x}"
    namespace[name] = value
    cleanup.callback(_remove_global, namespace, name)
    return name


def _remove_global(namespace: dict[str, Any], name: str) -> None:
    """A method that is running now, in another thread or around a hook, keeps the name until its code is freed."""
    running = (frame.f_code for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    if (user := next((code for code in running if name in code.co_names), None)) is None:
        namespace.pop(name, None)
    else:
        weakref.finalize(user, namespace.pop, name, None)


def _only_loaded_as_global(code: CodeType, name: str) -> bool:
    """Globals and attributes share one table of names."""
    uses = (use for each in nested(code) for use in dis.get_instructions(each) if use.opcode in dis.hasname)
    return {use.opname for use in uses if use.argval == name} == {"LOAD_GLOBAL"}


def _renamed(code: CodeType, renames: dict[str, str]) -> CodeType:
    return code.replace(
        co_names=tuple(renames.get(name, name) for name in code.co_names),
        co_consts=tuple(_renamed(each, renames) if isinstance(each, CodeType) else each for each in code.co_consts),
    )


def _subclass(cls: type, methods: dict[type, dict[str, Any]]) -> type:
    def as_original(self: torch.nn.Module, _: int) -> tuple[Any, ...]:
        """Copies and pickles are not patched, so they load without this package."""
        return object.__new__, (cls,), self.__getstate__() | _saved_methods(self, type(self), cls)

    # A base's copies go just above that base, which is where `super()` looks.
    shims = [type(base.__name__, (base,), own) for base, own in methods.items() if own and base is not cls]
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__reduce_ex__": as_original}
    return type(cls.__name__, (cls, *shims), {**members, **methods[cls], _ORIGINAL: cls})


def current_class(module: torch.nn.Module) -> type:
    """The class that a patch swaps: ours if there is one, even beneath another."""
    unpatched = type(module).__bases__[0] if _is_parametrized(module) else type(module)
    return next((cls for cls in type(module).__mro__ if _ORIGINAL in vars(cls)), unpatched)


def original_class(module: torch.nn.Module) -> type:
    return getattr(type(module), _ORIGINAL, current_class(module))


def is_bypassed(module: torch.nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, which would not follow a change of class."""
    saved = _saved_methods(module, current_class(module), current_class(module))
    return "forward" in vars(module) and not any(method.__name__ == "forward" for method in saved.values())


def swap(module: torch.nn.Module, old: type, new: type) -> None:
    """Puts `new` where `old` is among the module's classes. FSDP and parametrizations put one of their own on top."""
    saved, top = _saved_methods(module, old, new), type(module)
    if top is old:
        module.__class__ = new
    elif _is_parametrized(module) and top.__bases__ == (old,):
        # torch needs this class to stay on top. It is made anew, because deep copies of the module share it.
        module.__class__ = type(top.__name__, (new,), dict(vars(top)))
    else:
        for child in [cls for cls in top.__mro__ if old in cls.__bases__ and cls is not new]:
            child.__bases__ = tuple(new if base is old else base for base in child.__bases__)
    _update(module, saved)


def _is_parametrized(module: Any) -> bool:
    """And by its topmost class."""
    return parametrize.is_parametrized(module) and all(name in vars(type(module)) for name in module.parametrizations)


def _saved_methods(module: torch.nn.Module, old: type, new: type) -> dict[str, MethodType]:
    """accelerate's hooks keep the bound `forward` on the instance. These are the same methods, from `new`."""
    return {
        attribute: MethodType(getattr(new, value.__name__), module)
        for attribute, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(old, value.__name__, None)
    }


def _update(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    # Compiled code checks a module's class again only after a change to its attributes, so there is always one.
    vars(module).update(attributes, **{_ORIGINAL: None})
    del vars(module)[_ORIGINAL]
