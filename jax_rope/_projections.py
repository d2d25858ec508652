"""Members that come straight from their projections, as in `apply((x @ wq, x @ wk), ...)`.

XLA merges products that share an operand, and would then copy q, k and v out of the merged result, because it cannot
fuse a slice into a kernel. So lowering keeps large projections apart, with barriers that change no value.
"""

import math
from collections.abc import Container, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

# On an H100 and an H200, a narrower or smaller product lost more by running alone than its copy cost.
_LEAST_COLUMNS, _LEAST_MULTIPLICATIONS = 512, 2**31
_MOVES = "stablehlo.convert", "stablehlo.reshape", "stablehlo.transpose"


def keep_apart(members: Sequence[Any]) -> None:
    """`members` are lowered values."""
    products = [_projection(member) for member in members]
    if len(products) < 2 or any(product is None for product in products):
        return
    for index, product in enumerate(products):
        # XLA would take equal chains of barriers for one, so each has its own length.
        with ir.InsertionPoint(product), product.location:
            for _ in range(index + 1):
                (product.operands[0],) = stablehlo.OptimizationBarrierOp([product.operands[0]]).results


def _projection(member: Any) -> Any:
    """The large product with plain weights that made `member`, or None."""
    value = _before(member, ["stablehlo.reshape"])
    if not isinstance(value, ir.OpResult) or value.owner.operation.name != "stablehlo.dot_general":
        return None
    product = value.owner.operation
    x, weight = product.operands
    if not (x.type.has_static_shape and weight.type.has_static_shape):
        return None
    dims = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
    shared = {*dims.rhs_batching_dimensions, *dims.rhs_contracting_dimensions}
    columns = math.prod(size for dim, size in enumerate(weight.type.shape) if dim not in shared)
    if columns < _LEAST_COLUMNS or math.prod(x.type.shape) * columns < _LEAST_MULTIPLICATIONS:
        return None
    # A barrier would hide quantised operands, and then XLA would not multiply them in 8 bits.
    stored = _before(weight, _MOVES)
    types = {str(each.type.element_type) for each in (x, weight, stored)}
    return product if isinstance(stored, ir.BlockArgument) and types <= {"bf16", "f16", "f32"} else None


def _before(value: Any, names: Container[str]) -> Any:
    while isinstance(value, ir.OpResult) and value.owner.operation.name in names:
        value = value.owner.operation.operands[0]
    return value
