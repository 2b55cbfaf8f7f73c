"""Single loads and stores under a predicate, where an `if` would become a branch each."""

import cutlass
from cutlass import Boolean, Int16, Int32, cute

_BITS = {16: Int16, 32: Int32}


def load_if(condition: Boolean, pointer: cute.Pointer, count: int = 1) -> list[cutlass.Numeric]:
    """One value in global memory or an aligned pair, or zeros."""
    width, targets = pointer.dtype.width, [f"{{$w{i}}}" for i in range(count)]
    zeros = " ".join(f"mov.b{width} {target}, 0;" for target in targets)
    load = f"v2.b{width} {{{', '.join(targets)}}}" if count == 2 else f"b{width} {targets[0]}"
    bits = cute.arch.inline_ptx(
        f"{zeros} @{{$r1}} ld.global.{load}, [{{$r0}}];",
        write_only_types=[_BITS[width]] * count,
        read_only_args=[pointer.toint(), condition],
    )
    return [value.bitcast(pointer.dtype) for value in (bits if count == 2 else [bits])]


def store_if(condition: Boolean, pointer: cute.Pointer, value: cutlass.Numeric) -> None:
    width = pointer.dtype.width
    cute.arch.inline_ptx(
        f"st.global.b{width} [{{$r0}}], {{$r1}};",
        read_only_args=[pointer.toint(), value.bitcast(_BITS[width])],
        predicate=condition,
    )
