"""The second kernel of a parallel split: sums the slices in order, and owns the epilogue."""

from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from ..call import Call
from ..fragments import Origin, constant_steps
from ..schedule.split_k import VECTOR
from .direct import store_each
from .evaluator import Epilogue

THREADS = 128
LOADS_IN_FLIGHT = 16


def launch_reduction(call: Call, stream: CUstream) -> None:
    sizes, n_major = call.geometry.sizes, call.spec.out_n_major
    lines, line_length = (sizes.m, sizes.n) if n_major else (sizes.n, sizes.m)
    vectors = lines * cute.ceil_div(line_length, VECTOR) * sizes.inner * sizes.outer
    outputs = tuple(map(call.output, call.spec.epilogue.stores))
    reduce_slices(n_major, call.partials, Epilogue.create(call), outputs).launch(
        grid=(cute.ceil_div(vectors, THREADS), 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def reduce_slices(
    n_major: cutlass.Constexpr[bool],
    partials: cute.Tensor,
    epilogue: Epilogue,
    outputs: tuple[cute.Tensor, ...],
) -> None:
    """Each thread finishes one 16-byte vector of the partial sums, whose pitch is padded."""
    m, n, inners, outers = outputs[0].shape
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
        sums = cute.make_rmem_tensor(vector, partials.element_type)
        sums.fill(0)
        for first in cutlass.range(0, slices, LOADS_IN_FLIGHT, unroll=1):
            # All are asked for before any is added. An unrolled loop's remainder would not be.
            loaded = cute.make_rmem_tensor((*vector, LOADS_IN_FLIGHT), sums.element_type)
            loaded.fill(0)
            for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                if first + i < slices:
                    loaded[None, None, i].store(
                        mine[None, None, outer + (first + i) * outers].load()
                    )
            for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                sums.store(sums.load() + loaded[None, None, i].load())

        row, col = row * vector[0], col * vector[1]
        offsets = cute.make_identity_tensor(vector)
        origin = row, col, inner, outer
        terms = [term.gather(origin, offsets) for term in epilogue.terms]
        _store(epilogue.apply([sums], terms), outputs, origin, offsets)


def _store(
    results: Sequence[cute.Tensor],
    outputs: Sequence[cute.Tensor],
    origin: Origin,
    offsets: cute.Tensor,
) -> None:
    for finished, out in zip(results, outputs, strict=True):
        store_each(out, origin, out.shape, constant_steps(offsets), finished)


def _split(index: Int32, extent: Int32) -> tuple[Int32, Int32]:
    return index // extent, index % extent
