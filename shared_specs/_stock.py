"""Tells whether the code that a drop-in stands in for is still its host's own.

    stock = Stock().watch(RMSNorm, "forward")
    if reason := stock.replaced(norm):
        return norm(x)

Other libraries replace a host's functions at any time, so a drop-in asks at every call. That takes one comparison of
identity for each name.
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FunctionType, MethodType
from typing import Any, Self

# The frameworks' own base classes, which hold only placeholders for a layer's work.
_ROOTS = "Module", "Function", "object"


@dataclass(eq=False)
class _Place:
    """An attribute of a class or a Python module."""

    owner: Any
    name: str
    definitions: Sequence[str]  # patterns for the full name of the host's own value
    stock: Any = None  # that value, once it has been seen here


class Stock:
    """Some of a host's functions and methods.

    Args:
        trusted: The starts of the names of the modules that the host takes its own decorators from.
    """

    def __init__(self, *trusted: str) -> None:
        self._trusted = trusted
        self._places: list[_Place] = []
        self._methods: dict[str, type] = {}  # by name, the class that it was first watched on

    def watch(self, owner: Any, *names: str) -> Self:
        """Adds what a Python module has of these names, or a class, its bases, and the modules that define them."""
        if not isinstance(owner, type):
            package = owner.__name__.partition(".")[0]
            for name in filter(vars(owner).__contains__, names):
                self._add(owner, name, [f"{package}.*.{name}"])
            return self
        definitions = [f"{base.__module__}.{base.__qualname__}.*" for base in owner.__mro__]
        bases = list(itertools.takewhile(lambda base: base.__name__ not in _ROOTS, owner.__mro__))
        for name in names:
            if any(name in vars(base) for base in owner.__mro__):
                hidden = [base for base in bases if name in vars(base)][1:]  # `super()` reaches these.
                for cls in (owner, *hidden):
                    self._add(cls, name, definitions)
        for module in dict.fromkeys(base.__module__ for base in bases):
            if module in sys.modules:
                self.watch(sys.modules[module], *names)
        return self

    def pin(self, owner: Any, name: str, stock: Any = None) -> Self:
        """Adds an attribute whose host's value is `stock`, or else the present one, wherever that comes from."""
        self._add(owner, name, [], getattr(owner, name) if stock is None else stock)
        return self

    def replaced(self, instance: Any = None, subject: str = "it") -> str | None:
        """What other code has replaced just now, if anything, also on an `instance` that the reason calls `subject`."""
        if reason := self._replaced_place():
            return reason
        if instance is not None:
            own = instance.__dict__
            for name in self._methods:
                if name in own and not self._is_its_own(instance, name):
                    return f"{subject} has its {name} replaced on the instance"
        return None

    def overridden(self, instance: Any) -> str | None:
        """`replaced`, for an instance that may be of a subclass."""
        for name, owner in self._methods.items():
            if getattr(type(instance), name) is not getattr(owner, name):
                return f"{type(instance).__name__} has its own {name}"
        return self.replaced(instance)

    def _replaced_place(self) -> str | None:
        for place in self._places:
            value = getattr(place.owner, place.name, None)
            if value is not place.stock and not self._recognises(place, value):
                return f"other code has replaced {getattr(place.owner, '__name__', 'a closure')}.{place.name}"
        return None

    def _add(self, owner: Any, name: str, definitions: Sequence[str], stock: Any = None) -> None:
        self._places.append(place := _Place(owner, name, definitions, stock))
        self._recognises(place, getattr(owner, name))
        if isinstance(owner, type):
            self._methods.setdefault(name, owner)

    def _recognises(self, place: _Place, value: Any) -> bool:
        """A place learns its stock value when it first holds one, which is late if other code was there before."""
        if place.stock is None and is_defined_as(value, place.definitions, self._trusted):
            place.stock = value
        # Each lookup binds a class method anew.
        return value is place.stock or (type(value) is MethodType and value == place.stock)

    def _is_its_own(self, instance: Any, name: str) -> bool:
        """A wrapper that has been removed leaves the class's method on the instance."""
        return is_bound(getattr(instance, name), instance, name)


def is_bound(method: Any, instance: Any, name: str) -> bool:
    """Whether this is the method that the instance's class has under that name."""
    if not isinstance(method, MethodType):
        return False
    return method.__self__ is instance and method.__func__ is getattr(type(instance), name, None)


def home(value: Any) -> str:
    """The module that holds the code of a function or a callable object, which `functools.wraps` does not hide."""
    return value.__globals__.get("__name__", "") if type(value) is FunctionType else type(value).__module__


def is_defined_as(value: Any, patterns: Sequence[str], trusted: tuple[str, ...] = ()) -> bool:
    """Whether a function or class has such a full name, and no wrappers but those from `trusted` modules."""
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is property:
        value = value.fget
    if isinstance(value, type):
        name = f"{value.__module__}.{value.__qualname__}"
    elif hasattr(value, "__wrapped__"):
        return home(value).startswith(trusted) and is_defined_as(value.__wrapped__, patterns, trusted)
    else:
        name = f"{home(value)}.{value.__code__.co_qualname}" if type(value) is FunctionType else ""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def call_method(cls: type, name: str, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls whatever a class now has under this name as Python would, which binds a function but not a mock."""
    member = getattr(cls, name)
    return member(instance, *args, **kwargs) if hasattr(type(member), "__get__") else member(*args, **kwargs)
