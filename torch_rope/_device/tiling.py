"""How the kernels cut tensors into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shared_specs._rotation import Rotation

MAX_ROTARY_DIM = 32768  # A block holds all the pairs of its heads in registers.
MAX_NORM_WIDTH = 8192  # The norm holds whole heads.
MAX_PAIRS_IN_32_BITS = 2**30  # of one head. Such a count may run a sequence past the end.
MAX_VECTORS = 2**31  # Threads count their first vectors in 32 bits.
MAX_VECTOR_HEADS = 16  # More would not fit a thread's registers.
PRODUCT_CHUNKS = (32, 64, 128)  # The values of `rotary_dim` that cut the product's tiles into whole MXFP8 blocks.


@dataclass(frozen=True)
class Tuning:
    """From `benchmarks.tune` on an H200: smaller blocks wait for the block scheduler, and more warps gain nothing."""

    block_bytes: int = 2048
    max_heads: int = 32
    warps: int = 1
    max_kept: int = 1024  # the most channels outside the pairs that a block holds at once
    steps: int = 1  # how many blocks of tokens a program takes in turn
    stages: int = 1  # how many of those it loads at once
    least_bytes: int = 0  # that a program moves on average, if larger blocks can make it so
    joins: bool = False  # whether a store may take both halves of a head, which mostly slows the norm
    by_head: bool = False  # whether the rotation finishes some heads' tokens before it goes to the next heads
    vector_heads: int = 4  # the heads that a block of vectors aims for, though it has one of each member
    vector_warps: int = 2


@dataclass(frozen=True)
class Product:
    """A tile of a matrix product."""

    rows: int = 128
    columns: int = 256
    depth: int = 64
    warps: int = 8
    stages: int = 3
    band: int = 16  # tiles


@dataclass(frozen=True)
class Skinny:
    """A block of the streams, in a product with mHC's few logits."""

    tokens: int
    width: int
    warps: int
    stages: int
    per_processor: int  # programs


# On an H200, small blocks ran no faster than 1.5 programs a nanosecond, in which a copy moves about 2,100 bytes.
ROTATION = Tuning(least_bytes=1400, joins=True)
ROTATION_BY_HEAD = replace(ROTATION, max_heads=2, by_head=True)
NORM = Tuning(max_kept=MAX_NORM_WIDTH)
NORM_BACKWARD = Tuning(max_kept=MAX_NORM_WIDTH, steps=16, stages=3)
SPLIT = Tuning()
PRODUCT = Product()
STREAMS = Tuning(warps=4)
STREAM_DOTS = Tuning(warps=4, stages=3)
SINKHORN_ENTRIES = 128
MHC_PROJECT = Skinny(128, 64, 4, 4, 2)
MHC_PROJECT_BACKWARD = Skinny(32, 128, 4, 2, 4)
MHC_BLOCK_BACKWARD = Skinny(32, 64, 4, 2, 2)


@dataclass(frozen=True)
class Tile:
    """One member's share of the work."""

    heads: int
    start: int  # the first rotated channel
    kept_start: int
    kept: int  # how many channels to copy
    block_heads: int
    block_kept: int
    first_block: int
    end_block: int


@dataclass(frozen=True)
class Form:
    """All that the kernel knows at compile time. It holds no token count, so new lengths compile nothing."""

    tiles: tuple[Tile, ...]
    pairs: int
    axes: int
    reads_adjacent: bool
    writes_adjacent: bool
    tables: int
    per_channel: bool  # whether a table has an entry for each channel, or one for each pair
    table_adjacent: bool
    adjoint: bool
    inplace: bool
    joined: bool  # whether one store takes both halves of a head
    blocks: int
    block_tokens: int
    block_pairs: int
    warps: int
    steps: int
    stages: int
    by_head: bool
    # If a head is cut into several vectors, `block_tokens` counts those, and a thread has heads of every member.
    vectors: int = 1
    in_pairs: bool = False  # whether a vector's thread writes both channels of its pairs

    def runs(self, tokens: int) -> int:
        """How many runs of `block_tokens * steps` it takes to cover `tokens`."""
        return -(-tokens // (self.block_tokens * self.steps))

    def programs(self, tokens: int, inner_size: int) -> int:
        """The rotation's grid."""
        if self.vectors > 1:
            return self.runs(tokens * self.blocks * self.vectors)
        span = self.runs(inner_size) if self.by_head else 1
        return -(-self.runs(tokens) // span) * span * self.blocks


def power_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def choose_form(
    members: Sequence[tuple[int, int]],
    itemsize: int,
    rotation: Rotation,
    axes: int,
    per_channel: bool,
    inplace: bool,
    tuning: Tuning,
) -> Form:
    """`members` holds the heads and width of each. Block sizes are powers of two."""
    block_pairs = power_above(rotation.pairs)
    moved = 2 * rotation.pairs if inplace else max(width for _, width in members)
    rows = max(1, tuning.block_bytes // (power_above(moved) * itemsize))
    tiles, blocks = [], 0
    for heads, width in members:
        block_heads = min(rows, tuning.max_heads, power_above(heads))
        # Masked heads move no bytes, but they take registers from those that do.
        while block_heads > 1 and -heads % block_heads > heads / 4:
            block_heads //= 2
        kept = 0 if inplace else width - 2 * rotation.pairs
        tiles.append(
            Tile(
                heads,
                rotation.start(width),
                rotation.kept_start(),
                kept,
                block_heads,
                block_kept=min(power_above(kept), tuning.max_kept),
                first_block=blocks,
                end_block=blocks - (-heads // block_heads),
            )
        )
        blocks = tiles[-1].end_block
    block_tokens = rows // max(tile.block_heads for tile in tiles)
    per_token = itemsize * sum(tile.heads * (2 * rotation.pairs + tile.kept) for tile in tiles)
    # Halves that do not lie on 8 bytes take many loads, so their blocks gain less from growing.
    least_bytes = tuning.least_bytes * 3 // 4 if rotation.pairs * itemsize % 8 else tuning.least_bytes
    if block_tokens * per_token < blocks * least_bytes:
        # More heads share their cos and sin, where more tokens would each need their own.
        larger = replace(tuning, block_bytes=2 * tuning.block_bytes, max_heads=2 * tuning.max_heads, least_bytes=0)
        return choose_form(members, itemsize, rotation, axes, per_channel, inplace, larger)
    return Form(
        tuple(tiles),
        rotation.pairs,
        axes,
        rotation.reads_adjacent,
        rotation.writes_adjacent,
        rotation.tables,
        per_channel,
        per_channel and rotation.table_adjacent,
        per_channel and rotation.adjoint,
        inplace,
        # Halves that are stored apart both write to any 32-byte sector that they share, and the L2 cache falls behind.
        joined=tuning.joins and rotation.pairs * itemsize % 32 != 0 and block_pairs <= 128,
        blocks=blocks,
        block_tokens=block_tokens,
        block_pairs=block_pairs,
        warps=min(16, max(tuning.warps, block_pairs // 256, *(tile.block_kept // 1024 for tile in tiles))),
        steps=tuning.steps,
        stages=tuning.stages if rows > 1 else 1,  # Wide heads would not fit in shared memory.
        by_head=tuning.by_head,
    )


def wants_vectors(form: Form) -> bool:
    """Whole heads idle threads unless their width is a power of two. Only full blocks of one token can afford that."""
    most = max(tile.block_heads for tile in form.tiles)
    full = form.block_tokens == 1 and not any(tile.heads % max(tile.block_heads, most // 2) for tile in form.tiles)
    return form.pairs < form.block_pairs and (form.by_head or not full)


def in_vectors(form: Form, tokens: int, itemsize: int, tuning: Tuning) -> Form:
    """Cuts heads into vectors of 16 bytes, if `vectors` can do the job."""
    vectors, rest = divmod(2 * form.pairs * itemsize, 16)
    plain = not (form.inplace or form.tables or any(tile.kept for tile in form.tiles))
    if rest or not plain or not form.blocks:
        return form
    shares = max(1, sum(tile.heads for tile in form.tiles) // tuning.vector_heads)
    tiles = tuple(replace(tile, block_heads=-(-tile.heads // shares)) for tile in form.tiles)
    blocks = max(-(-tile.heads // tile.block_heads) for tile in tiles if tile.heads)
    tiles = tuple(replace(tile, first_block=0, end_block=blocks) for tile in tiles)
    heads = sum(tile.block_heads for tile in tiles)
    if heads > MAX_VECTOR_HEADS or tokens * blocks * vectors > MAX_VECTORS:
        return form
    # A lone head has no other to share its angles with, so its two halves do.
    if heads == 1 and not form.writes_adjacent:
        vectors = form.pairs // math.gcd(form.pairs, 16 // itemsize)
    size = 32 * tuning.vector_warps * (1 if heads > 2 else 2)
    form = replace(form, tiles=tiles, blocks=blocks, block_tokens=size, warps=tuning.vector_warps)
    return replace(form, vectors=vectors, in_pairs=heads == 1 or form.writes_adjacent)
