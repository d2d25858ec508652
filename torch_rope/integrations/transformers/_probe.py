"""Finds out what a foreign rotary function computes, by calling it.

cos and sin are independent noise with no entry repeated, so only the same function of its arguments can match.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_rope.integrations.transformers._recipe import Maths, Recipe, Shape, Signature

_MEMBERS = ("q", "k", "x", "xq", "xk", "query", "key", "tensor", "hidden_states")
_TABLES = (("cos", "sin"), ("freqs_cis",), ("freqs_ci",))
_PAIRINGS = ("half", "adjacent", "adjacent_to_half", "half_to_adjacent")
_LAYOUTS = {"bhsd": ("bsw", "sw", "1sw", "b1sw"), "bshd": ("bsw", "sw", "bs1w", "s1w"), "thd": ("sw", "s1w")}
# Tokens and rotary_dim. The second is wider than any real head, in case the function holds a fixed width.
_SIZES = ((5, 12), (1, 528))
# Of x and of the tables, beside float32 for both.
_DTYPES = [(torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)]


def identify(function: Callable[..., Any]) -> Recipe | str:
    """The recipe that reproduces `function`, or the reason why there is none."""
    signature = _signature(function)
    if isinstance(signature, str):
        return signature
    # A new thread has none of the caller's state: no inference mode, autocast or default device.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_Prober(function, signature).identify).result()


def _signature(function: Callable[..., Any]) -> Signature | str:
    try:  # With the `kernels` package installed, a function may be wrapped in a module.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return "it has no signature"
    plain = {name: each for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD}
    members = tuple(name for name in plain if name in _MEMBERS)
    tables = next((names for names in _TABLES if set(names) <= plain.keys()), ())
    if not members or not tables:
        return f"its parameters ({', '.join(parameters)}) are not queries or keys with their cos and sin"
    defaults = {name: each.default for name, each in plain.items() if each.default is not each.empty}
    if unknown := [name for name in plain if name not in (*members, *tables, *defaults)]:
        return f"it needs the argument {unknown[0]!r}, whose meaning is unknown"
    return Signature(tuple(plain), tuple(defaults.items()), members, tables)


class _Prober:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self.function, self.signature, self.ran = function, signature, False

    def identify(self) -> Recipe | str:
        shapes = list(self._shapes())
        recipe = next(filter(None, map(self._first_match, shapes)), None)
        if recipe is None:
            return (
                "it is not a rotation that the kernel computes" if self.ran else "it raised on every probe on the CPU"
            )
        shapes = [shape for shape in shapes if self._matches(recipe, shape)]
        for placement in ("leading", "trailing"):
            moved = replace(recipe, maths=replace(recipe.maths, placement=placement))
            if self._matches(moved, replace(shapes[0], partial=True)):
                recipe = moved
        for extension in ({"partial": True}, {"prefix": True}):
            extended = [replace(shape, **extension) for shape in shapes]  # type: ignore[arg-type]
            shapes = [new if self._matches(recipe, new) else old for new, old in zip(extended, shapes, strict=True)]
        for promotes in (False, True):
            recipe = replace(recipe, maths=replace(recipe.maths, promotes=promotes), shapes=tuple(shapes))
            if all(self._matches(recipe, shapes[0], *dtypes) for dtypes in _DTYPES):
                unused = tuple(name for name in self.signature.options() if self._is_unused(name, recipe))
                return replace(recipe, signature=replace(self.signature, unused=unused))
        return "the dtype of its result is neither that of its input nor the promoted one"

    def _is_unused(self, name: str, recipe: Recipe) -> bool:
        """Whether a tensor in place of this parameter's None is never looked at, and changes nothing."""
        uses = []

        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> Any:
                uses.append(func)  # The function might catch the error.
                raise TypeError(f"{name} is used")

        if dict(self.signature.defaults)[name] is not None:
            return False
        prober = _Prober(functools.partial(self.function, **{name: Watched()}), self.signature)
        return all(prober._matches(recipe, shape) for shape in recipe.shapes) and not uses

    def _shapes(self) -> Iterator[Shape]:
        count = len(self.signature.members)
        unsqueezes = (1, 2, 0, -2) if "unsqueeze_dim" in self.signature.names else (None,)
        for members in dict.fromkeys([(True,) * count, (True,) + (False,) * (count - 1)]):
            for unsqueeze, (layout, tables) in itertools.product(unsqueezes, _LAYOUTS.items()):
                yield from (Shape(layout, table, unsqueeze, members) for table in tables)

    def _first_match(self, shape: Shape) -> Recipe | None:
        for entries, pairing, negated in itertools.product(
            ("channels", "first half", "pairs"), _PAIRINGS, (False, True)
        ):
            recipe = Recipe(self.signature, Maths(entries, pairing, negated), (), len(shape.members) == 1)
            if self._matches(recipe, shape):
                # Some functions with an optional k return q alone without it, and some (q, None).
                bare = replace(recipe, bare=True)
                return bare if self._matches(bare, replace(shape, members=(True, False))) else recipe
        return None

    def _matches(
        self, recipe: Recipe, shape: Shape, dtype: torch.dtype = torch.float32, table_dtype: torch.dtype = torch.float32
    ) -> bool:
        """In results and gradients."""
        alone = replace(recipe, shapes=(shape,))
        tolerance = 1e-5 if dtype == table_dtype == torch.float32 else 0.1

        def ours(**arguments: Any) -> Any:
            return alone.run((), arguments, "torch")

        for size in _SIZES:
            try:
                theirs = self._outcome(self.function, recipe.maths, shape, size, dtype, table_dtype)
            except Exception:  # Whatever it raises, it does not take this call.
                return False
            self.ran = True
            try:
                found = self._outcome(ours, recipe.maths, shape, size, dtype, table_dtype)
                torch.testing.assert_close(found, theirs, atol=tolerance, rtol=0)
            except (AssertionError, TypeError):
                return False
        return True

    def _outcome(
        self,
        function: Callable[..., Any],
        maths: Maths,
        shape: Shape,
        size: tuple[int, int],
        dtype: torch.dtype,
        table_dtype: torch.dtype,
    ) -> Any:
        """The result, its gradients, and the arguments as the call left them."""
        random, (length, rotary_dim) = np.random.default_rng(0), size

        def noise(sizes: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.from_numpy(random.uniform(-1, 1, sizes)).to(dtype)

        tokens, width = length + 3 * shape.prefix, rotary_dim + 8 * shape.partial
        sizes = {"b": 2, "s": tokens, "t": tokens, "d": width, "1": 1}
        arguments: dict[str, Any] = {}
        for name, given, heads in zip(self.signature.members, shape.members, (7, 3), strict=False):
            arguments[name] = noise([sizes.get(letter, heads) for letter in shape.layout], dtype) if given else None
        leaves = [x.requires_grad_() for x in arguments.values() if x is not None]
        sizes |= {"s": length, "w": rotary_dim // 2 if maths.entries == "pairs" else rotary_dim}
        tables = [noise([sizes[letter] for letter in shape.table], table_dtype) for _ in range(2)]
        if len(self.signature.tables) == 1:
            tables = [torch.complex(tables[0].float(), tables[1].float())]
        arguments |= zip(self.signature.tables, tables, strict=True)
        result = function(**arguments, **({} if shape.unsqueeze is None else {"unsqueeze_dim": shape.unsqueeze}))
        outs = [out for out in (result if isinstance(result, tuple) else [result]) if out is not None]
        if not outs:
            return None
        return result, torch.autograd.grad(outs, leaves, [noise(out.shape, out.dtype) for out in outs]), arguments
