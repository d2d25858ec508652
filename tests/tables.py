"""Calls that bring their own tables, in every form."""

import dataclasses
import itertools

import numpy as np

from shared_specs import RopeSpec, reference
from shared_specs._rotation import PAIRINGS
from shared_specs._testing.accuracy import share_of_bound
from shared_specs._testing.cases import CASES
from shared_specs.reference._rotation import _partners
from tests.backends import noise


@dataclasses.dataclass(frozen=True)
class TableCase:
    case: object
    function: str
    per_channel: bool
    with_rows: bool
    pairing: str

    def __str__(self):
        width, rows = "channels" if self.per_channel else "pairs", "rows" if self.with_rows else "tokens"
        return "-".join([self.case.name, self.function, width, rows, self.pairing])

    @property
    def spec(self):
        return RopeSpec(self.case.spec.rotary_dim, pairing=self.pairing, placement=self.case.spec.placement)

    @property
    def options(self):
        spec = self.case.spec
        options = {"rotary_dim": spec.rotary_dim, "pairing": self.pairing, "placement": spec.placement}
        if self.function == "apply_angles":
            options |= {"amplitude": spec.attention_factor, "axes": spec.axes}
        return options | {"layout": self.case.layout}

    def inputs(self, inverse=False):
        """Members, tables and rows. No entry repeats, so a channel that takes its partner's is caught.

        For an `inverse`, the entries keep each pair's matrix far from singular.
        """
        random, spec = np.random.default_rng(0), self.case.spec
        shape = self.case.position_shape()
        if spec.axes and self.function == "apply_cos_sin":
            shape = shape[1:]
        rows = random.integers(0, 11, shape).astype(np.int32) if self.with_rows else None
        if self.with_rows:
            shape = (*shape[: bool(self.options.get("axes"))], 11)
        shape = (*shape, spec.rotary_dim if self.per_channel else spec.rotary_dim // 2)
        if self.function == "apply_angles":
            tables = [(random.choice([-1, 1], shape) * 2 ** random.uniform(-3, 30.9, shape)).astype(np.float32)]
            tables = [noise(*shape) / 16] if inverse and self.per_channel else tables
        else:
            tables = [noise(*shape, seed=seed) / 4 for seed in (1, 2)]
            tables = [np.floor(each * 32) / 128 + 1 for each in tables] if inverse else tables
        return self.case.inputs()[0], tables, rows

    def exact(self, xs, tables, rows, **options):
        return getattr(reference, self.function)(list(xs), *tables, rows=rows, **self.options, **options)

    def exact_gradients(self, grads, tables, rows, **options):
        """The reference's matrix, found by rotating one channel of each pair at a time, and then transposed."""
        results = []
        for grad in grads:
            styles = self.pairing.split("_to_")[:: -1 if options.get("inverse") else 1]
            reads, writes = (_partners(self.spec, styles[end], grad.shape[-1]) for end in (0, -1))
            result = grad.astype(np.float64)
            for channels in reads:
                unit = np.zeros(grad.shape)
                unit[..., channels] = 1
                (column,) = self.exact([unit], tables, rows, **options)
                result[..., channels] = (column * grad)[..., writes].sum(-2)
            results.append(result)
        return results

    def assert_close(self, actual, exact, inputs, dtype, backward=False, inverse=False):
        styles = self.pairing.split("_to_")[:: -1 if backward != inverse else 1]
        amplitude = self.options.get("amplitude", 1.0) ** (-1 if inverse else 1)
        spec = dataclasses.replace(self.spec, pairing="_to_".join(styles))
        for got, want, x in zip(actual, exact, inputs, strict=True):
            lengths = np.linalg.norm(x[..., _partners(spec, styles[0], x.shape[-1])], axis=-2, keepdims=True)
            assert share_of_bound(got, want, spec, dtype, lengths * amplitude) <= 1


def _with_few_heads(case):
    return dataclasses.replace(case, members=tuple((min(heads, 6), width) for heads, width in case.members))


_FORMS = list(itertools.product(("apply_cos_sin", "apply_angles"), (False, True), (False, True)))
EVERY_FORM = [
    TableCase(CASES["fractions"], function, per_channel, with_rows, pairing)
    for (function, per_channel, with_rows), pairing in itertools.product(_FORMS, PAIRINGS)
]
EVERY_SHAPE = [
    TableCase(_with_few_heads(case), *_FORMS[(index + 4 * turn + turn * (index // 8)) % 8], case.spec.pairing)
    for index, case in enumerate(CASES.values())
    for turn in (0, 1)
    if case.name != "fractions"
]
WITH_AXES = [
    TableCase(CASES["own-frequencies"], "apply_angles", per_channel, with_rows, pairing)
    for per_channel, with_rows, pairing in itertools.product((False, True), (False, True), ("half", "adjacent"))
]
TABLE_CASES = list(dict.fromkeys(EVERY_FORM + EVERY_SHAPE + WITH_AXES))
