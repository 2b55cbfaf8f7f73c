"""What a step's kernel is compiled from. Free of Triton."""

from dataclasses import dataclass
from typing import Any, ClassVar

VECTOR = 16  # the bytes that an aligned address, and the elements that an aligned pitch, divide by

# Powers hold exp(x) for a logit within POWER_RANGE of 0. A higher one is stored as -x, and a lower
# one as x * FOLD, which is no less than -FOLDED. So the sign and size of a value tell what it is.
POWER_RANGE, FOLD, FOLDED = 44.0, 2.0**-123, 32.0


@dataclass(frozen=True)
class StepConfig:
    module: ClassVar[str] = "steps.specialise"
    kernel: str  # its module in this package and its name, such as "steps.rows:sum_rows"
    warps: int
    # For each run-time parameter: a tensor's dtype, "i32", "i64", "fp32" or None, and whether it
    # is a multiple of VECTOR.
    parameters: tuple[tuple[str | None, bool], ...]
    constants: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        return self.kernel.partition(":")[2]
