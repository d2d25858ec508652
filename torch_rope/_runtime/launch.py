"""A plan of launches: worked out once from the tensors' geometry, and then run with little work on the host."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_rope._runtime import backends, compat, frequencies

_Tensors = Sequence[torch.Tensor]

_MAX_PROGRAMS = 2**31 - 1
OPTIONS = {"enable_fp_fusion": True}  # for every kernel. The accuracy bounds count on fused multiply-adds.


@dataclasses.dataclass(frozen=True)
class Described:
    """A kernel argument that needs more than an address, and so is made from the real tensor at every launch."""

    tensor: torch.Tensor
    describe: Callable[[torch.Tensor], Any]


class Plan:
    """Its tensors are stand-ins without memory. A step may take any view of one."""

    def __init__(self, inputs: _Tensors) -> None:
        self.device, self.tensors = inputs[0].device, list[torch.Tensor]()
        self._gpu = self.device.index if self.device.type == "cuda" else None
        self._makers: list[Callable[[], torch.Tensor]] = []  # of the tensors after the inputs
        self._results = 0
        self._steps: list[Callable[[_Tensors, Sequence[int], int], Any]] = []
        for each in inputs:
            self._stand_in(each.shape, each.stride(), each.dtype)
        self._misaligned = {slot for slot, each in enumerate(inputs) if each.data_ptr() % 16}

    def _stand_in(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
        return self.tensors[-1]

    def _allocated(self, like: torch.Tensor) -> torch.Tensor:
        geometry = tuple(like.shape), like.stride(), like.dtype
        self._makers.append(compat.allocator(*geometry, self.device))
        return self._stand_in(*geometry)

    def result(self, like: torch.Tensor) -> torch.Tensor:
        """Results come before any other tensor that the plan makes."""
        self._results += 1
        return self._allocated(like)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self._allocated(torch.empty(shape, dtype=dtype, device="meta"))

    def frequencies(self, key: str, pairs: int) -> torch.Tensor:
        self._makers.append(frequencies.reader(key, self.device))
        return self._stand_in((3, pairs), (pairs, 1), torch.int64)

    def is_aligned(self, x: torch.Tensor) -> bool:
        return self._slot(x) not in self._misaligned and _offset(x) % 16 == 0

    def contiguous(self, x: torch.Tensor) -> torch.Tensor:
        return x if x.is_contiguous() else self.copy(x)

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        """It is contiguous, and aligned to 16 bytes."""
        self.call(torch.Tensor.copy_, copy := self.scratch(*x.shape, dtype=x.dtype), x)
        return copy

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A step in plain torch."""
        bind = self._binder(arguments)

        @torch.no_grad()
        def step(tensors: _Tensors, *_: Any) -> None:
            function(*bind(tensors))

        self._steps.append(step)

    def launch(self, kernel: Any, programs: int, **named: Any) -> None:
        """`named` holds all the kernel's arguments, and options for Triton's compiler.

        `num_stages`, which may be both, is the most that the kernel can use. It gets as many as fit the device.
        """
        if programs > _MAX_PROGRAMS:
            raise ValueError("the call needs more than 2**31 thread blocks; make it in parts")
        if programs:
            arguments = tuple([_constant(named[name]) for name in kernel.arg_names])
            options = {
                name: value for name, value in named.items() if name == "num_stages" or name not in kernel.arg_names
            } | OPTIONS
            assembler = functools.partial(_assembler, arguments, self._slot)
            plain = not any(isinstance(each, Described) for each in arguments)
            self._steps.append(Launch(kernel, programs, options, self._binder(arguments), assembler if plain else None))

    @contextlib.contextmanager
    def compiled_now(self) -> Iterator[None]:
        """Compiles the launches that are added inside it. If that fails, the plan is left as it was."""
        lengths = [(each, len(each)) for each in (self.tensors, self._makers, self._steps)]
        first_step = len(self._steps)
        try:
            yield
            for step in self._steps[first_step:]:
                if isinstance(step, Launch):
                    step.kernel.warmup(grid=(1,), **step.fitted(self.tensors))
        except Exception:
            for each, length in lengths:
                del each[length:]
            raise

    def _slot(self, x: torch.Tensor) -> int:
        for slot, each in enumerate(self.tensors):
            if each.untyped_storage() is x.untyped_storage():
                return slot
        raise AssertionError("a step was given a tensor that is not the plan's")

    def _binder(self, value: Any) -> Callable[[_Tensors], Any]:
        """What makes `value` with real tensors in place of the stand-ins."""
        if isinstance(value, torch.Tensor):
            slot = self._slot(value)
            return lambda tensors: _view_like(value, tensors[slot].detach())
        if isinstance(value, Described):
            bind = self._binder(value.tensor)
            return lambda tensors: value.describe(bind(tensors))
        if isinstance(value, tuple):
            build, binders = getattr(value, "_make", tuple), list(map(self._binder, value))
            return lambda tensors: build([bind(tensors) for bind in binders])
        return lambda _: value

    def run(self, inputs: _Tensors) -> list[torch.Tensor]:
        """Returns the results. Of each input it needs only the dtype and where it starts."""
        stream = 0
        if self._gpu is not None:
            if self._gpu != compat.current_device():
                with torch.cuda.device(self._gpu):
                    return self.run(inputs)
            stream = compat.current_stream(self._gpu)
        made = [make() for make in self._makers]
        tensors = [*inputs, *made]
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        for step in self._steps:
            step(tensors, addresses, stream)
        return made[: self._results]


@dataclasses.dataclass
class Launch:
    """Triton's own dispatch outlasts a small kernel, so only the first launch goes through it."""

    kernel: Any
    programs: int
    options: dict[str, Any]
    bind: Callable[[_Tensors], tuple[Any, ...]]
    assembler: Callable[[int], Callable[[Sequence[int]], tuple[Any, ...]]] | None
    _compiled: tuple[Callable[[int, tuple[Any, ...]], None], Any] | None = None

    def __call__(self, tensors: _Tensors, addresses: Sequence[int], stream: int) -> None:
        if self._compiled is not None:
            start, assemble = self._compiled
            start(stream, assemble(addresses) if assemble else self.bind(tensors))
        # The interpreter compiles nothing.
        elif (compiled := self.kernel[self.programs, 1, 1](**self.fitted(tensors))) is not None:
            self._compiled = compat.starter(compiled, self.programs), self.assembler and self.assembler(len(tensors))

    def fitted(self, tensors: _Tensors) -> dict[str, Any]:
        """The arguments and options. Only the compiler knows how much shared memory a stage takes."""
        named = dict(zip(self.kernel.arg_names, self.bind(tensors), strict=True)) | self.options
        while named.get("num_stages", 1) > 1:
            compiled = self.kernel.warmup(grid=(1,), **named)
            if compiled is None or compiled.metadata.shared <= backends.shared_memory(tensors[0].device):
                break
            named["num_stages"] -= 1
        return named


def _offset(stand_in: torch.Tensor) -> int:
    """The bytes from the start of one of a plan's tensors to that of this view of it."""
    return int(stand_in.storage_offset()) * stand_in.itemsize


def _view_like(stand_in: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    start = x.storage_offset() + _offset(stand_in) // x.itemsize
    return x.as_strided(stand_in.shape, stand_in.stride(), start).view(stand_in.dtype)


def _assembler(
    arguments: tuple[Any, ...], slot_of: Callable[[torch.Tensor], int], slots: int
) -> Callable[[Sequence[int]], tuple[Any, ...]]:
    """What makes `arguments` from the tensors' addresses. Each tuple is picked from one list, and then joins it."""
    rest: list[Any] = []
    pickers: list[tuple[int, Callable[[list[Any]], Any]]] = []

    def place(value: Any) -> int:
        if isinstance(value, torch.Tensor):
            slot, offset = slot_of(value), _offset(value)
            if not offset:
                return slot
            pickers.append((slots + len(rest), lambda it: it[slot] + offset))
        elif isinstance(value, tuple) and value:
            first, *others = map(place, value)
            pickers.append(
                (slots + len(rest), operator.itemgetter(first, *others) if others else lambda it: (it[first],))
            )
        rest.append(value)
        return slots + len(rest) - 1

    def assemble(addresses: Sequence[int]) -> tuple[Any, ...]:
        values: list[Any] = [*addresses, *rest]
        for at, pick in pickers:
            values[at] = pick(values)
        return values[-1]

    place(arguments)
    return assemble


class _Constant(dict[str, Any]):
    """A frozen dataclass's fields. If a program sets a compile hook, Triton writes each constant as JSON."""

    def __init__(self, fields: Any) -> None:
        super().__init__(dataclasses.asdict(fields))
        vars(self).update(vars(fields))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def _constant(argument: Any) -> Any:
    return _Constant(argument) if dataclasses.is_dataclass(argument) and type(argument) is not Described else argument
