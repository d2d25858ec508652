"""Parametrising a test by a product, of which a default run takes only enough cases to see every value."""

import itertools

import pytest


def covering(*, indirect=(), **parameters):
    """The values of all parameters advance together. The rest of their product is `exhaustive`."""
    columns = [list(values) for values in parameters.values()]
    chosen = {tuple(turn % len(column) for column in columns) for turn in range(max(map(len, columns)))}

    def case(picks):
        values = [column[pick] for column, pick in zip(columns, picks, strict=True)]
        name = "-".join(str(getattr(value, "name", getattr(value, "__name__", value))) for value in values)
        return pytest.param(*values, id=name, marks=() if picks in chosen else pytest.mark.exhaustive)

    cases = map(case, itertools.product(*(range(len(column)) for column in columns)))
    return pytest.mark.parametrize(tuple(parameters), list(cases), indirect=list(indirect))
