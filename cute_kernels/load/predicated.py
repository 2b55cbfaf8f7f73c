"""Single loads and stores under a predicate, where an `if` would become a branch each."""

import cutlass
from cutlass import Boolean, Int16, Int32, Int64, cute

_BITS = {16: Int16, 32: Int32}


def load_if(condition: Boolean, pointer: cute.Pointer, size: int) -> list[Int32]:
    """1, 2, 4 or 8 aligned bytes of global memory, or zeros, in whole registers."""
    words = [f"{{$w{i}}}" for i in range(-(-size // 4))]
    zeros = " ".join(f"mov.b32 {word}, 0;" for word in words)
    load = f"v{len(words)}.b32 {{{', '.join(words)}}}" if size > 4 else f"u{8 * size} {words[0]}"
    loaded = cute.arch.inline_ptx(
        f"{zeros} @{{$r1}} ld.global.{load}, [{{$r0}}];",
        write_only_types=[Int32] * len(words),
        read_only_args=[pointer.toint(), condition],
    )
    return list(loaded) if size > 4 else [loaded]


def store_if(condition: Boolean, pointer: cute.Pointer, value: cutlass.Numeric) -> None:
    width = pointer.dtype.width
    bits = Int16(value) if pointer.dtype.width == 8 else value.bitcast(_BITS[width])
    cute.arch.inline_ptx(
        f"st.global.b{width} [{{$r0}}], {{$r1}};",
        read_only_args=[pointer.toint(), bits],
        predicate=condition,
    )


def copy_vector(target: Int32, source: Int64, size: Int32) -> None:
    """Start a `cp.async` of 16 bytes to shared memory, of which all after `size` are zeros."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[target, source, size],
    )


def copy_word_if(
    condition: Boolean, target: cute.Pointer, source: cute.Pointer, predicate: Boolean | None = None
) -> None:
    """Start a `cp.async` of 4 bytes to shared memory. They are zeros unless `condition` holds."""
    size = Int32(cutlass.select_(condition, Int32(4), Int32(0)))
    cute.arch.inline_ptx(
        "cp.async.ca.shared.global [{$r0}], [{$r1}], 4, {$r2};",
        read_only_args=[Int32(target.toint()), source.toint(), size],
        predicate=predicate,
    )
