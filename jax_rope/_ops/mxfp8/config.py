"""The quantisation's block sizes."""

from shared_specs._ops.mxfp8 import BLOCK

_ROWS = 128


def block(tokens: int, heads: int) -> dict[str, int]:
    """The tokens and the heads of a block, by their letters in a layout. Both are powers of two."""
    run = min(BLOCK, 1 << tokens.bit_length() - 1)
    return {"s": run, "h": min(1 << heads.bit_length() - 1, _ROWS // run)}
