"""How the kernels cut an array into blocks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shared_specs._members import Window

WARP = 32
THREADS = 128  # One warpgroup runs a block.
MAX_WIDTH = 8192  # A block holds whole heads in registers.
MAX_PICKED_ROWS = 4  # Every thread loads from each row that its block picks.


@dataclass(frozen=True)
class Tuning:
    """From `benchmarks.tune` on an H200: larger blocks cost up to 4% more."""

    block_bytes: int = 4096
    vector_bytes: int = 16
    max_heads: int = 64
    max_tokens: int = 2**31  # where heads lie inside their tokens
    least_bytes: int = 0  # A smaller block takes twice the tokens.
    outer_heads: int = 4  # `max_heads` where heads lie outside their tokens
    even_heads: float = math.inf  # A block takes a power of two of heads, if that can be this many.


@dataclass(frozen=True)
class Tiling:
    """Blocks over the last two dimensions before the channels.

    Positions vary along one of the two, the tokens, and are shared along the other, the heads.
    """

    shape: tuple[int, ...]  # x without its channels, after merging dimensions
    varies: tuple[bool, ...]  # whether positions vary along each
    block: tuple[int, int]
    heads_vary: bool = False  # whether the sources differ by head all the same

    @property
    def token_dim(self) -> int:
        return 0 if self.varies[-2] else 1

    @property
    def in_sources(self) -> tuple[bool, ...]:
        """Whether the positions or tables have each dimension."""
        return (*self.varies[:-2], True, True) if self.heads_vary else self.varies

    @property
    def position_shape(self) -> tuple[int, ...]:
        return tuple(itertools.compress(self.shape, self.in_sources))

    @property
    def grid(self) -> tuple[int, ...]:
        blocks = (-(-size // block) for size, block in zip(self.shape[-2:], self.block, strict=True))
        return (*self.shape[:-2], *blocks)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


def _merge(shape: Sequence[int], position_shape: Sequence[int]) -> list[tuple[int, bool]]:
    """Merges neighbouring dimensions that positions treat alike, so layouts and vmap need no special cases."""
    dims = [(size, positions > 1) for size, positions in zip(shape, position_shape, strict=True) if size > 1]
    runs = itertools.groupby(dims, key=lambda dim: dim[1])
    merged = [(math.prod(size for size, _ in run), varies) for varies, run in runs]
    if not any(varies for _, varies in merged):
        merged.insert(0, (1, True))
    return merged if len(merged) > 1 else [*merged, (1, False)]


def _longest_run(tokens: int, head_bytes: int) -> int:
    """The last block repeats its neighbour's tokens: an eighth of all at most, unless that splits 32-byte sectors."""
    sizes = [1 << bit for bit in range(tokens.bit_length())]
    return max(size for size in sizes if -tokens % size <= tokens // 8 or (size == 2 and head_bytes % 32))


def _limits_with_heads_outside(tokens: int, rows: int, width: int, itemsize: int, tuning: Tuning) -> tuple[int, int]:
    """The most tokens and heads in a block of about `rows` rows."""
    most_tokens, most_heads = tokens, min(rows, tuning.outer_heads)
    if tuning.least_bytes:  # Heads fill the block where sequences are short.
        most_tokens = _longest_run(tokens, width * itemsize)
        most_heads = max(most_heads, min(tuning.max_heads, (1 << (rows - 1).bit_length()) // most_tokens))
    # Offsets inside a block are 32-bit.
    return most_tokens, max(1, min(most_heads, 2**31 // (tokens * width)))


def choose_tiling(
    x_shape: Sequence[int],
    position_shape: Sequence[int],
    itemsize: int,
    picks_rows: bool,
    tuning: Tuning,
    window: Window | None = None,
) -> Tiling:
    """With a `window`, the heads stay last, and a block's heads are evenly spaced in the wider array too."""
    dims, width = _merge(x_shape[:-1], position_shape), x_shape[-1]
    if window and dims[-1][1]:
        dims.append((1, False))
    tokens_first = dims[-2][1]
    (tokens, _), (heads, _) = dims[-2:] if tokens_first else dims[:-3:-1]
    run = window.size if window and window.size > 1 else heads
    spanned = heads // window.size * window.total if window else heads
    if window and window.in_channels:  # Only a reference's own dimensions can be a block's.
        run, spanned = 1 if window.size > 1 else run, -(-spanned // width)
    rows = max(1, tuning.block_bytes // (width * itemsize))
    if tokens_first:
        most_tokens, most_heads = min(tokens, tuning.max_tokens), min(rows, tuning.max_heads)
    else:
        most_tokens, most_heads = _limits_with_heads_outside(tokens, rows, width, itemsize, tuning)
    block_heads = max(size for size in range(1, most_heads + 1) if run % size == 0)
    even = math.gcd(run, 1 << (most_heads.bit_length() - 1))
    if tokens_first and not picks_rows and even >= tuning.even_heads and even * _longest_run(tokens, 0) >= rows:
        block_heads = even  # Threads divide a block by twos, and those left over repeat the others' work.
    # The power of two that comes nearest to filling the block.
    block_tokens = 1 << (min(most_tokens, max(1, 4 * rows // (3 * block_heads))).bit_length() - 1)
    if block_tokens * block_heads * width * itemsize < tuning.least_bytes and 2 * block_tokens <= most_tokens:
        block_tokens *= 2
    if picks_rows:
        block_tokens = min(block_tokens, MAX_PICKED_ROWS)
    if tokens_first and block_tokens * spanned * width > 2**31:
        block_tokens = 1
    block = (block_tokens, block_heads) if tokens_first else (block_heads, block_tokens)
    return Tiling(tuple(size for size, _ in dims), tuple(varies for _, varies in dims), block)


def whole_tokens(x_shape: Sequence[int], position_shape: Sequence[int], head_axis: int) -> Tiling:
    """Each block holds all the heads of one token."""
    before, heads = zip(x_shape[:head_axis], position_shape, strict=False), x_shape[head_axis]
    outer = [(size, positions > 1) for size, positions in before]
    if head_axis < len(x_shape) - 2:
        dims, block = [*outer, (heads, False), (x_shape[-2], True)], (heads, 1)
    else:
        dims, block = [*outer, (1, True), (heads, False)], (1, heads)
    sizes, varies = zip(*dims, strict=True)
    return Tiling(sizes, varies, block, heads_vary=position_shape[head_axis] > 1)


def runs(count: int) -> list[tuple[int, int]]:
    """`range(count)` as (start, size) runs of falling powers of two, since threads divide nothing else evenly."""
    sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
