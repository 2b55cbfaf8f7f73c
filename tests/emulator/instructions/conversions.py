"""Conversions between types, and between address spaces."""

import numpy as np
import torch

from ..errors import KernelError
from ..formats import DTYPES, TF32_DROPPED_BITS, from_bfloat16, rounded_to_even, to_bfloat16
from ..memory import in_cta
from .arithmetic import lanewise
from .table import decodes

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

SHARED_WINDOW = 0xFF << 56  # in generic addresses. Nothing of this process lies there
NARROWED = {"bf16": to_bfloat16, "f16": lambda values: values.astype(np.float16).view(np.uint16)}
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes(r"cvt.(?P<to>[su]\d+).(?P<kind>[su]\d+)")
def between_integers(slots, target, source, *, to, kind):
    register = slots.dtype(slots(target))
    return lanewise(
        slots, lambda x: x.astype(DTYPES[to]).astype(register), target, [source], [kind]
    )


@decodes(r"cvt(.rn)?.f32.(?P<kind>b?f16|[su]\d+)")
def to_float32(slots, target, source, *, kind):
    function = from_bfloat16 if kind == "bf16" else lambda x: x.astype(np.float32)
    return lanewise(slots, function, target, [source], [kind])


@decodes(r"cvt.(?P<rounding>r[nzmp]i).(?P<to>[suf]32|[su]16).f32")
def to_whole_number(slots, target, source, *, rounding, to):
    def function(values):
        whole = TO_INTEGER[rounding](values.astype(float))
        if to != "f32":
            limits = np.iinfo(DTYPES[to])
            whole = np.nan_to_num(whole).clip(limits.min, limits.max)
        return whole.astype(DTYPES[to])

    return lanewise(slots, function, target, [source], ["f32"])


@decodes(r"cvt.rn.(?P<to>b?f16)(x2)?.f32")
def to_half(slots, target, *sources, to):
    def pair(high, low):
        both = np.empty((len(low), 2), np.float32)
        both[:, 0], both[:, 1] = low, high
        return NARROWED[to](both.ravel())

    function = pair if len(sources) == 2 else NARROWED[to]
    return lanewise(slots, function, target, sources, ["f32"] * len(sources))


@decodes(r"cvt.(?P<rounding>rna?).tf32.f32")
def to_tf32(slots, target, source, *, rounding):
    def function(bits):
        if rounding == "rn":
            return rounded_to_even(bits, 13)
        return np.where(np.isnan(bits.view(np.float32)), bits, bits + 0x1000) & ~TF32_DROPPED_BITS

    return lanewise(slots, function, target, [source], ["b32"])


@decodes(r"cvt.rn.satfinite.(?P<to>e4m3|e5m2)x2.f32")
def to_fp8(slots, target, *sources, to):
    def pair(high, low):
        both, largest = torch.from_numpy(np.stack([low, high], 1)), torch.finfo(FP8[to]).max
        return both.clamp(-largest, largest).to(FP8[to]).view(torch.int16).numpy().ravel()

    return lanewise(slots, pair, target, sources, ["f32", "f32"])


@decodes(r"cvta(.to)?.(?P<space>global|shared)(::cta|::cluster)?.u64")
def between_spaces(slots, target, source, *, space):
    window = np.uint64(SHARED_WINDOW if space == "shared" else 0)
    return lanewise(slots, lambda address: address ^ window, target, [source], ["u64"])


@decodes(r"cvta(.to)?.param.u64")
def from_parameter(slots, target, source):
    """A parameter's own address may have been held in 32 bits."""
    read, slot = slots.reader(source, "u64"), slots(target)

    def run(warp, mask):
        given = read(warp.registers)
        for parameter in warp.cluster.launch.parameters.values():
            if (offset := (given.item(0) - parameter.ctypes.data) % 2**32) < len(parameter):
                return warp.set(slot, np.full_like(given, parameter.ctypes.data + offset), mask)
        raise KernelError(f"no parameter lies at {given.item(0):#x}")

    return run


@decodes(r"mapa.shared::cluster.(?P<kind>u32|u64)")
def map_to_peer(slots, target, *sources, kind):
    return lanewise(slots, in_cta, target, sources, (kind, "u32"))
