"""Single loads and stores under a predicate, where an `if` would become a branch each."""

import cutlass
from cutlass import Boolean, Int16, Int32, cute

_BITS = {16: Int16, 32: Int32}


def load_if(condition: Boolean, pointer: cute.Pointer) -> cutlass.Numeric:
    """The value in global memory, or zero."""
    width = pointer.dtype.width
    bits = cute.arch.inline_ptx(
        f"mov.b{width} {{$w0}}, 0; @{{$r1}} ld.global.b{width} {{$w0}}, [{{$r0}}];",
        write_only_types=[_BITS[width]],
        read_only_args=[pointer.toint(), condition],
    )
    return bits.bitcast(pointer.dtype)


def store_if(condition: Boolean, pointer: cute.Pointer, value: cutlass.Numeric) -> None:
    width = pointer.dtype.width
    cute.arch.inline_ptx(
        f"st.global.b{width} [{{$r0}}], {{$r1}};",
        read_only_args=[pointer.toint(), value.bitcast(_BITS[width])],
        predicate=condition,
    )
