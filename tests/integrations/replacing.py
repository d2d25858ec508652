"""Replaces a host's functions as other libraries do, one at a time, and finds those that a patch then drops."""

import contextlib
import functools
import inspect
import sys
from types import FunctionType
from unittest import mock


def scaled(function, factor=0.5):
    """A wrapper that changes each array of the result, and takes the function's name."""

    def times(value):
        if isinstance(value, tuple):
            return tuple(times(each) for each in value)
        return None if value is None else value * factor

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return times(function(*args, **kwargs))

    return wrapper


@contextlib.contextmanager
def replaced(owner, name, wrap=scaled):
    """Keeps the kind of a class's member."""
    member = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    if isinstance(member, property):
        new = property(wrap(member.fget))
    elif isinstance(member, (staticmethod, classmethod)):
        new = type(member)(wrap(member.__func__))
    else:
        new = wrap(member)
    with mock.patch.object(owner, name, new):
        yield


def codes_run(call):
    codes = set()
    sys.setprofile(lambda frame, event, _: codes.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return codes


def _code(member):
    member = member.fget if type(member) is property else member
    member = member.__func__ if type(member) in (staticmethod, classmethod) else member
    return getattr(inspect.unwrap(member), "__code__", None) if type(member) is FunctionType else None


def places_of(package, codes):
    """Each module and class of the package that holds one of these functions, with the name."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    owners = [*modules, *[cls for cls in classes if str(cls.__module__).partition(".")[0] == package]]
    return [(owner, name) for owner in owners for name, member in vars(owner).items() if _code(member) in codes]


def dropped(package, stock, patched, only_skipped=False):
    """The names of the host's functions whose replacement `stock()` runs and `patched()` does not.

    With `only_skipped`, it saves time by not trying the functions that `patched()` runs too.
    """
    stock(), patched()
    codes = codes_run(stock) - (codes_run(patched) if only_skipped else set())
    places, ran = places_of(package, codes), set()
    assert places

    def noting(place):
        def wrap(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                ran.add(place)
                return function(*args, **kwargs)

            return wrapper

        return wrap

    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(replaced(*place, noting(place)))
        stock()
    found = set()
    for place in list(ran):
        ran.clear()
        with replaced(*place, noting(place)):
            patched()
        if not ran:
            found.add(f"{place[0].__name__.rpartition('.')[2]}.{place[1]}")
    return found
