"""What torch's flags allow a GEMM: TF32 for float32, and splitting K for 16-bit types."""

import functools
import os
from collections.abc import Callable, Hashable

import torch

from ..internals import fp32_precision, in_no_tf32_guard, reduction_flags

_REDUCTIONS = {torch.float16: reduction_flags("fp16"), torch.bfloat16: reduction_flags("bf16")}


def tf32_allowed() -> bool:
    """All of torch's ways to allow TF32 show in `fp32_precision`, whose getter never raises.

    Torch forbids it again, for the current thread, inside `matrix_exp`, `matrix_power`, `pinv`
    and the derivatives of `torch.linalg`. cuBLAS does so if the environment says so.
    """
    return fp32_precision("cuda", "matmul") == "tf32" and not (in_no_tf32_guard() or _overridden())


def split_k_allowed(dtype: torch.dtype) -> bool:
    """The second half of `allow_bf16_reduced_precision_reduction`, or of its float16 twin."""
    return dtype not in _REDUCTIONS or _REDUCTIONS[dtype]()[1]


@functools.cache
def _overridden() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


# For each dtype that a kernel multiplies without scales: the flags that its plans depend on.
READERS: dict[torch.dtype, Callable[[], Hashable]] = {
    **_REDUCTIONS,
    torch.float32: tf32_allowed,
    torch.int8: tuple,
}
