"""A few of a test's cases, among which every value of every parameter still appears."""

import collections

import pytest


def covering(*, indirect=(), **parameters):
    """Parametrises a test by the product of `parameters`, and marks it `covering`."""

    def name(value):
        return str(getattr(value, "name", getattr(value, "__name__", value)))

    def decorate(test):
        for key, values in parameters.items():
            test = pytest.mark.parametrize(key, list(values), ids=name, indirect=key in indirect)(test)
        return pytest.mark.covering(test)

    return decorate


def exhaustive(*values):
    """A case that runs only with `--all`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def _values(item):
    return [(name, id(value)) for name, value in item.callspec.params.items()]


def _is_essential(name, value):
    """No cap leaves out an operation or a kernel backend."""
    is_kernel = name == "backend" and getattr(value, "name", value) not in ("torch", "xla")
    return is_kernel or name in ("operation", "function")


def _essentials(item):
    return [(name, id(value)) for name, value in item.callspec.params.items() if _is_essential(name, value)]


def left_out(items):
    """Of the tests marked `covering` or `at_most`."""
    by_test = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering") or item.get_closest_marker("at_most"):
            by_test[item.function].append(item)
    for cases in by_test.values():
        uses, limit = collections.Counter(), cases[0].get_closest_marker("at_most")
        for count in range(len(cases)):
            unseen = [case for case in cases if not all(uses[value] for value in _essentials(case))]
            if not unseen and not (limit and count >= limit.args[0]):
                unseen = [case for case in cases if not all(uses[value] for value in _values(case))]
            if not unseen:
                break
            chosen = min(unseen, key=lambda case: sorted(uses[value] for value in _values(case)))
            uses.update(_values(chosen))
            cases.remove(chosen)
        yield from cases
