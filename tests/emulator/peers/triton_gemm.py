"""What Triton generates for sm_100 from the plainest GEMMs."""

import numpy as np
import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from ..machine import Launch
from ..parser import parse
from ..program import Program
from ..scheduler import run_launch
from . import checks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TILES = 2, 2, 5  # along M, N and K
# (tile, warps, type or block format, layout)
CASES = {
    "bfloat16": ((128, 128, 64), 4, BF16, "nt"),
    "float16, transposed": ((128, 256, 32), 8, FP16, "tn"),
    "64 rows": ((64, 64, 16), 4, BF16, "nn"),
    "TF32": ((128, 64, 32), 4, FP32, "nt"),
    "FP8": ((128, 64, 128), 4, checks.E4M3, "nt"),
    "FP8, transposed": ((128, 128, 64), 4, torch.float8_e5m2, "tn"),
    "MXFP8": ((128, 128, 128), 4, "mxfp8", "nt"),
    "MXFP4": ((128, 128, 128), 4, "mxfp4", "nt"),
    "NVFP4": ((128, 256, 128), 4, "nvfp4", "nt"),
}
if Version(triton.__version__) >= Version("3.9"):  # 3.6 multiplies int8 without tcgen05
    CASES["int8"] = (128, 64, 64), 4, torch.int8, "nt"


@triton.jit
def tile_of(matrix, row_stride, stride, row, step, rows: tl.constexpr, depth: tl.constexpr):
    down, along = row * rows + tl.arange(0, rows), step * depth + tl.arange(0, depth)
    return matrix + down[:, None] * row_stride + along[None, :] * stride


@triton.jit
def gemm(
    a,
    b,
    out,
    a_scales,
    b_scales,
    STRIDES: tl.constexpr,
    STEPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,  # of a tile, in units of storage
    SCALES: tl.constexpr,
    FORMAT: tl.constexpr,
):
    row, col = tl.program_id(0), tl.program_id(1)
    sums = tl.zeros((M, N), out.dtype.element_ty)
    for step in range(STEPS):
        x = tl.load(tile_of(a, STRIDES[0], STRIDES[1], row, step, M, K))
        y = tl.load(tile_of(b, STRIDES[2], STRIDES[3], col, step, N, K)).T
        if SCALES:
            of_x = tl.load(tile_of(a_scales, STRIDES[6], STRIDES[7], row, step, M, SCALES))
            of_y = tl.load(tile_of(b_scales, STRIDES[8], STRIDES[9], col, step, N, SCALES))
            sums = tl.dot_scaled(x, of_x, FORMAT, y, of_y, FORMAT, sums)
        else:
            sums = tl.dot(x, y, sums, out_dtype=sums.dtype)
    tl.store(tile_of(out, STRIDES[4], STRIDES[5], row, col, M, N), sums)


def launch(grid, warps, tensors, constants):
    """Compile `gemm` for these arguments, and run it."""
    arguments = dict(zip(gemm.arg_names, (*tensors, *constants), strict=True))
    given = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    signature = {
        name: mangle_type(given[name]) if name in given else "constexpr" for name in arguments
    }
    aligned = {(gemm.arg_names.index(name),): [["tt.divisibility", 16]] for name in given}
    fixed = {name: x for name, x in arguments.items() if name not in given}
    source = ASTSource(gemm, signature, fixed, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 100, 32), {"num_warps": warps})
    (kernel,) = parse(compiled.asm["ptx"]).values()
    addresses = [x.data_ptr() for x in given.values()]
    addresses += [0] * (len(kernel.parameters) - len(addresses))  # of scratch space, unused
    values = (np.array([address], np.uint64).view(np.uint8) for address in addresses)
    parameters, program = dict(zip(kernel.parameters, values, strict=True)), Program(kernel)
    block = 32 * compiled.metadata.num_warps, 1, 1
    run_launch(program, Launch(grid, block, (1, 1, 1), compiled.metadata.shared, parameters))
    return program


def run(name):
    ((m, n, k), warps, form, layout), programs = CASES[name], []

    def multiply(*tensors):
        is_packed, steps = tensors[0].dtype == checks.FP4, TILES[2]
        tensors = [
            x.view(torch.uint8) if x is not None and x.dtype in (checks.FP4, checks.E8M0) else x
            for x in tensors
        ]
        strides = tuple(stride for x in tensors if x is not None for stride in x.stride())
        depth, scales = (0 if x is None else x.shape[1] // steps for x in tensors[::3])
        constants = strides, steps, m, n, depth, scales, "e2m1" if is_packed else "e4m3"
        programs.append(launch((*TILES[:2], 1), warps, tensors, constants))

    sizes = np.multiply((m, n, k), TILES).tolist()
    checks.check(multiply, sizes, form, layout, torch.int32 if form == torch.int8 else FP32)
    return programs[0]


if __name__ == "__main__":
    checks.main(CASES, run)
