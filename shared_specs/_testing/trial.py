"""Measures one operation on one framework: how far it is from the reference, and its time over a copy's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from shared_specs import reference
from shared_specs._checks import dtype_name
from shared_specs._ops.mxfp8 import DIRECTIONS
from shared_specs._testing.accuracy import half_ulp
from shared_specs._testing.operations import SLOTS, Operand, Operation
from shared_specs._testing.timing import wall_times

_PROBES = 3  # random directions in which each gradient is tested
_STEP = 1e-7  # of the reference's finite differences
TIMED_BYTES = 2**29  # So many outlast the host's share of a call, and fit in no cache.


class Framework(NamedTuple):
    """What a check needs of torch or JAX."""

    package: Any
    xp: Any  # the module that has `tile` and `negative`
    portable: str
    gpu: str | None  # its name
    versions: dict[str, str]
    compiler: str  # in words
    dearer: str  # "eager" or "compiled", whichever takes a CPU longer
    array: Callable[[Any, str], Any]  # of NumPy's values and a dtype's name
    numpy: Callable[[Any], Any]  # in float64
    # Of a function, its operands, how many of them are variables, the results' gradients, and whether to compile.
    # It returns the results and the variables' gradients.
    both_ways: Callable[..., tuple[Sequence[Any], Sequence[Any]]]
    for_timing: Callable[[Callable[..., Any], int], Callable[..., Any]]  # of a function, and its count of caches
    finish: Callable[[Any], Any]


def _values(result: Any) -> list[Any]:
    return [result.dequantize(each) for each in DIRECTIONS] if hasattr(result, "dequantize") else list(result)


def _stored(result: Any) -> list[Any]:
    return [getattr(result, each) for each in DIRECTIONS] if hasattr(result, "dequantize") else list(result)


class Trial:
    """Seeded operands, and what the reference makes of them."""

    def __init__(self, framework: Framework, operation: Operation) -> None:
        self._framework, self._operation = framework, operation
        self._random = np.random.default_rng(0)
        self._tokens = 160 if framework.gpu else 32  # Whole MXFP8 blocks, but no whole number of a product's tiles.
        self._operands = [*operation.variables, *operation.constants]
        self._given = [each.values(self._tokens, self._random) for each in self._operands]
        self._exact = _values(operation.run(reference, *self._given))
        self._grads = [Operand(each.shape, tokens_per_row=None).values(0, self._random) for each in self._exact]
        self._probes = list(self._slopes())

    def _loss(self, given: Sequence[Any]) -> float:
        """What the gradients are of."""
        run, unquantised = self._operation.run, self._operation.unquantised
        outs = run(reference, *given) if unquantised is None else [unquantised(reference, *given)] * len(DIRECTIONS)
        return sum(float((out * grad.astype(np.float64)).sum()) for out, grad in zip(outs, self._grads, strict=True))

    def _slopes(self) -> Iterator[tuple[Any, Any]]:
        """For each variable, random directions and the reference's slope along each."""
        count = len(self._operation.variables)
        given = [each.astype(np.float64) for each in self._given[:count]] + self._given[count:]
        loss = self._loss(given) if count else 0
        for at, start in enumerate(given[:count]):
            directions = self._random.choice([-1.0, 1.0], (_PROBES, *start.shape))
            moved = [self._loss([*given[:at], start + _STEP * each, *given[at + 1 :]]) for each in directions]
            yield directions.reshape(_PROBES, -1), (np.array(moved) - loss) / _STEP

    def _arrays(self) -> list[Any]:
        return [self._framework.array(x, each.dtype) for x, each in zip(self._given, self._operands, strict=True)]

    def _error(self, out: Any, exact: Any) -> float:
        """The worst error beyond one rounding, as a share of its head's largest value."""
        found = self._framework.numpy(out)
        if found.shape != exact.shape:
            return np.inf
        if dtype_name(out) == "int32":
            return np.abs(found - exact).max()
        beyond = np.abs(found - exact) - half_ulp(exact, dtype_name(out))
        return np.max(beyond / np.abs(exact).max(-1, keepdims=True), initial=0)

    def _gradient_error(self, gradient: Any, directions: Any, slopes: Any) -> float:
        """The error's norm as a share of the gradient's. Along random signs, an error shows about its norm."""
        found = self._framework.numpy(gradient).ravel()
        misses = (directions * found).sum(-1) - slopes
        return np.sqrt(np.mean(misses**2) / max((found**2).sum(), 1e-30))

    def errors(self, compiled: bool, **how: str) -> tuple[float, float | None]:
        """Those of the results, and of the gradients if there are any. A NaN in either gives NaN."""
        framework, run, count = self._framework, self._operation.run, len(self._probes)
        package = framework.package

        def call(*arrays: Any) -> list[Any]:
            return _values(run(package, *arrays, **how))

        grads = [framework.array(grad, "bfloat16") for grad in self._grads] if count else []
        outs, gradients = framework.both_ways(call, self._arrays(), count, grads, compiled)
        forward = [self._error(*pair) for pair in zip(outs, self._exact, strict=True)]
        backward = [self._gradient_error(each, *probe) for each, probe in zip(gradients, self._probes, strict=True)]
        return float(np.max(forward)), float(np.max(backward)) if backward else None

    def _repeated(self, times: int) -> list[Any]:
        """The operands, with their tokens repeated. Each repeat has slots of its own."""
        framework, arrays = self._framework, self._arrays()
        for at, operand in enumerate(self._operands):
            if operand is SLOTS:
                slots = self._given[at] + self._tokens * np.arange(times)[:, None]
                arrays[at] = framework.array(slots.ravel(), "int32")
            elif operand.tokens_per_row:
                arrays[at] = framework.xp.tile(arrays[at], (times, *[1] * len(operand.shape)))
        return arrays

    def at_scale(self, alone: AbstractContextManager[Any], **how: str) -> tuple[float, float]:
        """The forward pass on many tokens, which may take other kernels. Only one holder of `alone` times at once.

        Returns the error of its last tokens, and its time over a copy of its operands or results, whichever are larger.
        """
        framework, caches = self._framework, self._operation.caches
        by_token = [x for x, each in zip(self._given, self._operands, strict=True) if each.tokens_per_row]
        elements = max(sum(x.size for x in group) for group in (by_token, self._exact))
        arrays = self._repeated(2 ** int(np.log2(TIMED_BYTES / 2 / elements)))
        run = framework.for_timing(lambda *arrays: self._operation.run(framework.package, *arrays, **how), caches)

        def step() -> Any:
            result = run(*arrays)
            if caches:
                arrays[:caches] = result[:caches]
            return result

        def first_step() -> tuple[float, int]:
            result = step()
            ends = [exact[-self._tokens :] for exact in self._exact]
            errors = [self._error(out[-len(end) :], end) for out, end in zip(_values(result), ends, strict=True)]
            return float(np.max(errors)), sum(each.nbytes for each in _stored(result))

        error, written = first_step()
        size = max(written, sum(each.nbytes for each in arrays[caches:]))
        source = framework.xp.tile(framework.array(np.ones(1024), "bfloat16"), (TIMED_BYTES // 2048, 1))
        with alone:
            ours, copy = wall_times([step, lambda: framework.xp.negative(source)], 9, burst=20, finish=framework.finish)
        return error, ours.median / size / (copy.median / source.nbytes)
