"""Packs split by literally cutting lists, with none of the product's index arithmetic."""

import itertools


def _cut(items, size, rank, split):
    if split == "striped":
        return items[rank::size]
    local = len(items) // size
    lengths = [(local + 1) // 2] * size + [local // 2] * size
    edges = list(itertools.accumulate(lengths, initial=0))
    chunks = [items[start:stop] for start, stop in itertools.pairwise(edges)]
    return chunks[rank] + chunks[2 * size - 1 - rank]


def held(items, cu, size, rank, split):
    """The entries of `items` that a rank holds."""
    if split == "contiguous":
        local = len(items) // size
        return items[rank * local : (rank + 1) * local]
    pieces = (items[start:stop] for start, stop in itertools.pairwise([*cu, len(items)]))
    return [item for piece in pieces for item in _cut(piece, size, rank, split)]


def whole_positions(cu, total, offsets):
    lengths = [stop - start for start, stop in itertools.pairwise(cu)]
    counted = [offset + index for offset, length in zip(offsets, lengths, strict=True) for index in range(length)]
    return counted + [0] * (total - cu[-1])
