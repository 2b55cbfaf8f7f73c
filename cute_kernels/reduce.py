"""The second kernel of a parallel split: sums the slices in order, and owns the epilogue."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from .call import Call, address_of
from .epilogue import Epilogue
from .predicated import store_if
from .split_k import VECTOR

THREADS = 128


def launch_reduction(call: Call, stream: CUstream) -> None:
    sizes, n_major = call.geometry.sizes, call.spec.out_n_major
    lines, line_length = (sizes.m, sizes.n) if n_major else (sizes.n, sizes.m)
    vectors = lines * cute.ceil_div(line_length, VECTOR) * sizes.inner * sizes.outer
    reduce_slices(n_major, call.partials, Epilogue.create(call), call.out).launch(
        grid=(cute.ceil_div(vectors, THREADS), 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def reduce_slices(
    n_major: cutlass.Constexpr[bool], partials: cute.Tensor, epilogue: Epilogue, out: cute.Tensor
) -> None:
    """Each thread finishes one 16-byte vector of the partial sums, whose pitch is padded."""
    m, n, inners, outers = out.shape
    vector = (1, VECTOR) if cutlass.const_expr(n_major) else (VECTOR, 1)
    index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if cutlass.const_expr(n_major):
        index, col = _split(index, cute.ceil_div(n, VECTOR))
        index, row = _split(index, m)
    else:
        index, row = _split(index, cute.ceil_div(m, VECTOR))
        index, col = _split(index, n)
    outer, inner = _split(index, inners)
    slices = partials.shape[3] // outers

    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    if outer < outers:
        mine = cute.local_tile(partials[None, None, inner, None], vector, (row, col, None))
        sums = cute.make_rmem_tensor(vector, Float32)
        sums.fill(0.0)
        for k_slice in cutlass.range(slices, unroll=8):
            sums.store(sums.load() + mine[None, None, outer + k_slice * outers].load())

        row, col = row * vector[0], col * vector[1]
        offsets = cute.make_identity_tensor(vector)
        finished = epilogue.apply(sums, (row, col, inner, outer), offsets)
        for i in cutlass.range_constexpr(VECTOR):
            down, across = offsets[i]
            address = address_of(out, (row + down, col + across, inner, outer))
            store_if((row + down < m) & (col + across < n), address, finished[i])


def _split(index: Int32, extent: Int32) -> tuple[Int32, Int32]:
    return index // extent, index % extent
