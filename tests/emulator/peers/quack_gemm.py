"""QuACK's sm_100 GEMM, called through its own launch code."""

import ctypes
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import tvm_ffi

from hybrid.cute_kernels.runtime import SYMBOL

from ..host import EmulatedEntry
from . import checks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SIZES = 536, 392, 640
CLUSTERS = 3  # that the GPU is said to hold, so that each takes several tiles
DLPACK_CUDA, DLPACK_DEVICE_OFFSET = 2, 8
SCALE_ROWS, SCALE_COLUMNS = 128, 4  # of a block of scales

# (tile, cluster, type or block format, layout, the output's type). A cluster of two along M is a
# pair.
CASES = {
    "one CTA": ((128, 128), (1, 1), BF16, "nt", BF16),
    "one CTA, transposed": ((128, 256), (1, 2), FP16, "tnt", FP16),
    "one CTA, 64 rows": ((64, 128), (1, 1), BF16, "nn", FP32),
    "one CTA, FP8": ((128, 64), (1, 1), checks.E4M3, "nt", BF16),
    "one CTA, TF32": ((128, 128), (1, 1), FP32, "tn", FP32),
    "pair": ((256, 256), (2, 1), BF16, "nn", BF16),
    "pair, multicast": ((256, 128), (2, 2), FP16, "ttt", FP32),
    "pair, 128 rows": ((128, 128), (2, 1), BF16, "nt", BF16),
    "pair, FP8": ((256, 128), (2, 1), torch.float8_e5m2, "nt", FP32),
    "one CTA, MXFP8": ((128, 128), (1, 1), "mxfp8", "nt", FP32),
    "pair, MXFP8": ((256, 256), (2, 1), "mxfp8", "nt", FP32),
    "pair, MXFP4": ((256, 128), (2, 1), "mxfp4", "nt", FP32),
    "one CTA, NVFP4": ((128, 256), (1, 1), "nvfp4", "nt", FP32),
    "pair, NVFP4": ((256, 192), (2, 1), "nvfp4", "nt", FP32),
}


def as_if_on_gpu(value):
    """The launch code takes only CUDA tensors, but reads nothing through their pointers."""
    if isinstance(value, tuple):
        return tuple(map(as_if_on_gpu, value))
    if not isinstance(value, torch.Tensor):
        return value
    capsule, pointer_of = torch.to_dlpack(value), ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(capsule, b"dltensor") + DLPACK_DEVICE_OFFSET
    ctypes.c_int.from_address(address).value = DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


class QuackEntry(EmulatedEntry):
    @staticmethod
    def compile(compile_for_gpu, *arguments, options):
        with tempfile.TemporaryDirectory() as folder:
            options += f" --keep-ptx --gpu-arch sm_100a --dump-dir={folder}"
            compiled = compile_for_gpu(*arguments, options=options, no_jit_engine=True)
            compiled.export_to_c(object_file_path=f"{folder}/kernel.o", function_name=SYMBOL)
            return QuackEntry(Path(folder, "kernel.o").read_bytes(), compiled.__ptx__)

    def __call__(self, *arguments):
        super().__call__(*as_if_on_gpu(arguments))


def blocked(scales):
    """cuBLAS's layout: blocks of 128 rows by 4 scales, in which rows 32 apart are adjacent."""
    rows, columns = scales.shape
    padding = 0, -columns % SCALE_COLUMNS, 0, -rows % SCALE_ROWS
    data = torch.nn.functional.pad(scales.view(torch.uint8), padding)
    blocks = data.view(-1, SCALE_ROWS // 32, 32, data.shape[1] // SCALE_COLUMNS, SCALE_COLUMNS)
    return blocks.permute(0, 3, 2, 1, 4).contiguous().view(scales.dtype)[None]


def run(name):
    from cutlass import cute
    from quack import gemm

    (tile, cluster, form, layout, out_dtype), plans = CASES[name], []

    def multiply(a, b, out, a_scales, b_scales):
        scales = {}
        if a_scales is not None:
            known_as = "mxfp8_e4m3" if form == "mxfp8" else form
            scales = {"SFA": blocked(a_scales), "SFB": blocked(b_scales)}
            scales |= {"bs_format_a": known_as, "bs_format_b": known_as}
        plans.append(gemm.gemm(a[None], b[None], out[None], None, None, *tile, *cluster, **scales))

    with (
        mock.patch.object(cute, "compile", functools.partial(QuackEntry.compile, cute.compile)),
        mock.patch.object(gemm, "get_max_active_clusters", return_value=CLUSTERS),
    ):
        checks.check(multiply, SIZES, form, layout, out_dtype)
    (program,) = plans[0].compiled_fn.programs.values()
    return program


if __name__ == "__main__":
    os.environ.update(QUACK_ARCH="100", CUTE_DSL_ARCH="sm_100a", QUACK_CACHE_ENABLED="0")
    checks.main(CASES, run)
