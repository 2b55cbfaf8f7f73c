"""The sum over K of each row of A, or of its squares, in an order that no tiling changes.

Value k of a row goes to lane k % LANES. Each lane adds its values in the order of K, and the lanes
are then added in pairs.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)


@triton.jit
def add_to_lanes(lanes: tl.tensor, values: tl.tensor, ROW_SUMS: tl.constexpr) -> tl.tensor:
    """`values` is one K step of A, in float32."""
    if values.shape[1] > LANES:
        halves = tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        lanes = add_to_lanes(add_to_lanes(lanes, first, ROW_SUMS), second, ROW_SUMS)
    elif ROW_SUMS == "sumsq":
        lanes = tl.fma(values, values, lanes)
    else:
        lanes += values
    return lanes


@triton.jit
def total_of(lanes: tl.tensor) -> tl.tensor:
    """One `tl.sum` over all lanes would add them in an order that follows their layout."""
    if lanes.shape[1] > 2:
        total = total_of(tl.sum(tl.reshape(lanes, (lanes.shape[0], lanes.shape[1] // 2, 2)), 2))
    else:
        total = tl.sum(lanes, 1)
    return total
