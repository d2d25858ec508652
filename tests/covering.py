"""A few of a test's cases, among which every value of every parameter still appears."""

import collections

_PORTABLE = ("torch", "xla")


def _values(item):
    return [(name, id(value)) for name, value in item.callspec.params.items()]


def left_out(items):
    """Of the tests marked `covering`. Their cases on a portable backend are quick, and all stay."""
    by_test = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering"):
            backend = item.callspec.params.get("backend")
            if getattr(backend, "name", backend) not in _PORTABLE:
                by_test[item.function].append(item)
    for cases in by_test.values():
        uses = collections.Counter()
        while unseen := [case for case in cases if not all(uses[value] for value in _values(case))]:
            chosen = min(unseen, key=lambda case: sorted(uses[value] for value in _values(case)))
            uses.update(_values(chosen))
            cases.remove(chosen)
        yield from cases
