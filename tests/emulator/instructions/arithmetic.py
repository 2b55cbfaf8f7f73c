"""Instructions that compute each lane's result from that lane's operands."""

import operator

import numpy as np

from ..formats import DTYPES, from_bfloat16, to_bfloat16
from .table import Run, decodes

INTEGER = r"(?P<kind>[bsu](16|32|64))"
SMALLEST_NORMAL = np.finfo(np.float32).tiny


def lanewise(slots, function, target: str, sources, kinds) -> Run:
    """`target = function(*sources)`, with each source read as its kind."""
    slot = slots(target)
    bits = slots.dtype(slot)
    readers = [slots.reader(*source) for source in zip(sources, kinds, strict=True)]

    def run(warp, mask):
        registers = warp.registers
        warp.set(slot, function(*[read(registers) for read in readers]).view(bits), mask)

    def run_binary(warp, mask):  # most instructions are, and this is a third faster
        registers = warp.registers
        warp.set(slot, function(first(registers), second(registers)).view(bits), mask)

    first, second = readers[0], readers[-1]
    return run_binary if len(readers) == 2 else run


def _truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


# Two's complement makes these the same for signed and unsigned values.
BITWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
SIGNED = {
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.minimum(a, b).clip(0),
    "max.relu": lambda a, b: np.maximum(a, b).clip(0),
    "abs": np.abs,
    "div": _truncated_quotient,
    "rem": np.fmod,
}
# Computed in float64 and rounded, which is exact for all but a rare tie in `fma`.
FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "copysign": lambda sign, value: np.copysign(value, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a.astype(float) ** -0.5,
    "ex2": lambda a: np.exp2(a.astype(float)),
    "lg2": lambda a: np.log2(a.astype(float)),
    "tanh": lambda a: np.tanh(a.astype(float)),
}
COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: a != b if a.dtype.kind != "f" else (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}


def _one_of(table) -> str:
    return f"(?P<name>{'|'.join(table)})"


@decodes(rf"{_one_of(BITWISE)}.(?P<kind>[bsu](16|32|64)|pred)")
def bitwise(slots, target, *sources, name, kind):
    kind = kind if kind == "pred" else f"b{kind[1:]}"
    return lanewise(slots, BITWISE[name], target, sources, [kind] * len(sources))


@decodes(rf"{_one_of(SIGNED)}.{INTEGER}")
def signed(slots, target, *sources, name, kind):
    return lanewise(slots, SIGNED[name], target, sources, [kind] * len(sources))


@decodes(rf"(mul|mad).(?P<part>hi|wide).{INTEGER}")
def long_product(slots, target, *sources, part, kind):
    width = int(kind[1:])
    wide = DTYPES.get(f"{kind[0]}{2 * width}", object)

    def function(a, b, addend=0):
        product = a.astype(wide) * b.astype(wide)
        return (product if part == "wide" else (product >> width).astype(a.dtype)) + addend

    kinds = kind, kind, f"{kind[0]}{2 * width}" if part == "wide" else kind
    return lanewise(slots, function, target, sources, kinds[: len(sources)])


@decodes(rf"(?P<name>shl|shr).{INTEGER}")
def shift(slots, target, *sources, name, kind):
    """numpy, like PTX, shifts everything out when the distance is the width or more."""
    move, dtype = np.left_shift if name == "shl" else np.right_shift, DTYPES[kind]
    if dtype == np.uint32:
        return lanewise(slots, move, target, sources, (kind, "u32"))

    def function(value, distance):
        return move(value, np.minimum(distance, 64).astype(dtype))

    return lanewise(slots, function, target, sources, (kind, "u32"))


@decodes(r"shf.(?P<side>[lr]).(?P<mode>wrap|clamp).b32")
def funnel_shift(slots, target, *sources, side, mode):
    def function(low, high, distance):
        both = high.astype(np.uint64) << 32 | low
        distance = distance & 31 if mode == "wrap" else np.minimum(distance, 32)
        return (both << distance >> 32 if side == "l" else both >> distance).astype(np.uint32)

    return lanewise(slots, function, target, sources, ["b32"] * 3)


@decodes(r"bfe.(?P<kind>[su](32|64))")
def extract_field(slots, target, *sources, kind):
    width, dtype = int(kind[1:]), DTYPES[kind]

    def function(value, start, length):
        spare = (width - np.minimum(length & 0xFF, width)).astype(dtype)
        field = value >> (start & 0xFF).astype(dtype) << spare >> spare
        return np.where(spare == width, 0, field)

    return lanewise(slots, function, target, sources, (kind, "u32", "u32"))


@decodes(r"bfi.(?P<kind>b32|b64)")
def insert_field(slots, target, *sources, kind):
    def function(field, value, start, length):
        covered = (np.ones_like(value) << (length & 0xFF)) - 1 << (start & 0xFF)
        return value & ~covered | field << (start & 0xFF) & covered

    return lanewise(slots, function, target, sources, (kind, kind, "u32", "u32"))


@decodes(r"prmt.b32")
def permute_bytes(slots, target, *sources):
    def function(low, high, selectors):
        both, result = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7) & 0xFF).astype(np.uint32)
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return lanewise(slots, function, target, sources, ["b32"] * 3)


@decodes(r"(?P<name>popc|clz).(?P<kind>b32|b64)")
def count_bits(slots, target, source, *, name, kind):
    count = int.bit_count if name == "popc" else lambda x: int(kind[1:]) - x.bit_length()

    def function(values):
        return np.array([count(value) for value in values.tolist()], np.uint32)

    return lanewise(slots, function, target, [source], [kind])


@decodes(rf"{_one_of(FLOAT)}(.rn|.approx|.full)?(?P<flushes>.ftz)?.f32(?P<paired>x2)?")
def floating(slots, target, *sources, name, flushes, paired):
    compute = FLOAT[name]

    def function(*values):
        if paired:
            values = [pairs.view(np.float32) for pairs in values]
        if flushes:
            return _flushed(compute(*map(_flushed, values)).astype(np.float32))
        return compute(*values).astype(np.float32, copy=False)

    return lanewise(slots, function, target, sources, ["b64" if paired else "f32"] * len(sources))


def _flushed(values):
    return values * ~(np.abs(values) < SMALLEST_NORMAL)


@decodes(r"(?P<name>add|sub|mul|fma)(.rn)?.(?P<kind>b?f16)(?P<paired>x2)?")
def half_precision(slots, target, *sources, name, kind, paired):
    def function(*values):
        if kind == "bf16":
            result = FLOAT[name](*(from_bfloat16(v.view(np.uint16)) for v in values))
            return to_bfloat16(result.astype(np.float32))
        return FLOAT[name](*(v.view(np.float16).astype(float) for v in values)).astype(np.float16)

    return lanewise(slots, function, target, sources, ["b32" if paired else "b16"] * len(sources))


@decodes(r"(?P<name>add|sub|fma)(.rn)?.f32.(?P<kind>b?f16)")
def mixed_precision(slots, target, *sources, name, kind):
    """Only the last operand is float32."""
    widened = from_bfloat16 if kind == "bf16" else lambda values: values.astype(np.float32)

    def function(*values):
        return FLOAT[name](*map(widened, values[:-1]), values[-1]).astype(np.float32)

    return lanewise(slots, function, target, sources, [kind] * (len(sources) - 1) + ["f32"])


@decodes(rf"setp.{_one_of(COMPARISONS)}.(?P<kind>[bsuf](16|32|64))")
def compare(slots, target, *sources, name, kind):
    return lanewise(slots, COMPARISONS[name], target, sources, (kind, kind))


@decodes(r"selp.[bsuf](?P<width>16|32|64)")
def select(slots, target, chosen, other, condition, *, width):
    kinds = "pred", f"b{width}", f"b{width}"
    return lanewise(slots, np.where, target, (condition, chosen, other), kinds)
