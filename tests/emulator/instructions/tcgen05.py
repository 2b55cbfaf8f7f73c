"""Blackwell's MMAs, its copies from shared to tensor memory, and their commits.

Each claims its cells of TMEM when it is issued, and runs only once it has been committed and
nothing else can happen. It is an error if its operands in shared memory have changed by then.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..errors import KernelError, UnmodelledError
from ..formats import LANES, byte_values
from ..machine import Cta, Warp, lanes_of
from ..matrices import FORMATS, K_BYTES, Operand
from ..memory import CHUNK, in_cta, ranks_in
from ..tensor_memory import (
    ALL_TMEM_LANES,
    MMA_READ,
    MMA_WRITE,
    TMEM_LANES,
    Block,
    lane_and_column,
)
from .table import Run, decodes
from .tmem import CTA_GROUP

# Each kind's input types, by their numbers in the instruction descriptor.
FP8 = {0: "e4m3", 1: "e5m2"}
TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": FP8,
    "mxf8f6f4": FP8,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
SCALE_VALUES = byte_values(torch.float8_e4m3fn), byte_values(torch.float8_e8m0fnu)
DESCRIPTOR_VERSION = 1  # in bits 46 to 48 of a matrix descriptor, where Hopper has 0
QUARTERS = TMEM_LANES // LANES  # each has a tensor core of its own
WORD_BYTES = 4
INT32 = np.iinfo(np.int32)


class Shape(NamedTuple):
    """What an instruction descriptor says."""

    m: int
    n: int
    formats: tuple[str, str]
    are_k_major: tuple[bool, bool]
    sign: int
    saturates: bool
    scale_type: int
    scale_bytes: tuple[int, int]  # where A's and B's scales start in their words

    @staticmethod
    @functools.cache
    def decode(descriptor: int, kind: str, ctas: int) -> "Shape":
        def field(first: int, bits: int = 1) -> int:
            return descriptor >> first & (1 << bits) - 1

        formats = TYPES[kind].get(field(7, 3)), TYPES[kind].get(field(10, 3))
        is_scaled, m, n = kind.startswith("mx"), field(24, 5) * 16, field(17, 6) * 8
        has_wide_sums = is_scaled or field(4, 2) == (2 if kind == "i8" else 1)
        if None in formats or field(2) or field(31) or not has_wide_sums:
            raise UnmodelledError(f"the instruction descriptor {descriptor:#x} for kind::{kind}")
        if m not in (64 * ctas, 128 * ctas) or n not in range(8 * ctas, 257, 8 * ctas):
            raise KernelError(f"{ctas} CTAs have no MMA of {m} by {n}")
        majors, sign = (not field(15), not field(16)), -1 if field(13) != field(14) else 1
        saturates, scale_bytes = bool(field(3)), (field(29, 2), field(4, 2))
        if saturates and kind != "i8":
            raise KernelError(f"only integer sums saturate, and not those of kind::{kind}")
        return Shape(m, n, formats, majors, sign, saturates, field(23), scale_bytes)


class Placement(NamedTuple):
    """What each quarter of a CTA's lanes holds of an MMA's result."""

    lanes: slice  # within the quarter
    rows: np.ndarray  # (quarter, lane): of this CTA's part of A
    columns: np.ndarray  # (quarter, column): of the whole of B
    lane_bits: int

    @staticmethod
    @functools.cache
    def of(m: int, n: int, ctas: int, first_lane: int) -> "Placement":
        """The manual's layouts A and D, which fill the lanes, and B and F, which have 64 rows."""
        height = 16 if m == 64 else LANES
        if first_lane not in range(0, LANES, height):
            raise KernelError(f"an MMA of {m} rows cannot start at TMEM lane {first_lane}")
        quarters = np.arange(QUARTERS)[:, None]
        rows, columns = quarters * height + np.arange(height), np.tile(np.arange(n), (QUARTERS, 1))
        if (m, ctas) == (128, 2):
            rows, columns = rows % 64, quarters // 2 * (n // 2) + np.arange(n // 2)
        lanes = quarters * LANES + first_lane + np.arange(height)
        bits = sum(1 << lane for lane in lanes.ravel().tolist())
        return Placement(slice(first_lane, first_lane + height), rows, columns, bits)

    def cells(self, cta: Cta, first: int, count: int) -> np.ndarray:
        """(quarter, lane, column)"""
        return cta.tmem.cells.reshape(QUARTERS, LANES, -1)[:, self.lanes, first : first + count]


class Operation:
    """An MMA or a copy that one lane has issued, and what must stay as it is while in flight."""

    def __init__(self, warp: Warp, lane: int, ctas: int):
        self.warp, self.lane, self.group = warp, lane, warp.cta.group(ctas)
        self.shared, self.sources, self.claims = warp.cluster.shared, [], []
        self.effects: list[Callable[[], None]] = []

    def value(self, reader: Callable[[list], np.ndarray]) -> int:
        return reader(self.warp.registers).item(self.lane)

    def read(self, operand: Operand, cta: Cta) -> np.ndarray:
        if operand.descriptor >> 46 & 7 != DESCRIPTOR_VERSION:
            raise KernelError(f"{operand.descriptor:#x} is not a tcgen05 matrix descriptor")
        data = operand.fetch(self.shared, cta.rank)
        self.sources.append((operand, cta, data.tobytes()))
        return data

    def claim(self, kind: str, block: Block, cta: Cta) -> None:
        cta.tmem.start(kind, block)
        self.claims.append((kind, block, cta))

    def finish(self) -> None:
        for operand, cta, data in self.sources:
            if operand.fetch(self.shared, cta.rank).tobytes() != data:
                raise KernelError(
                    f"an MMA's or a copy's operand in CTA {cta.rank} changed in flight"
                )
        for effect in self.effects:
            effect()
        for kind, block, cta in self.claims:
            cta.tmem.finish(kind, block)


def _issuing(start: Callable[[Operation], None], ctas: str) -> Run:
    def run(warp, mask):
        for lane in lanes_of(mask):
            start(operation := Operation(warp, lane, int(ctas)))
            warp.uncommitted[lane].append(operation)

    return run


@decodes(
    rf"tcgen05.mma.{CTA_GROUP}.kind::(?P<kind>{'|'.join(TYPES)})(.block_scale)?"
    r"(.scale_vec::(?P<per_row>[124])X|.block(?P<block>16|32))?(.collector::a::discard)?"
)
def multiply(slots, target, a, b, descriptor, *others, ctas, kind, per_row, block):
    *options, enables_input = others
    if isinstance(a, tuple) or not all(isinstance(option, tuple) for option in options):
        raise UnmodelledError("an MMA whose A is in TMEM, or which scales its accumulator")
    is_scaled = kind.startswith("mx")
    scale_places = [slots.address(place) for place in options] if is_scaled else []
    disabled = [] if is_scaled or not options else [slots.reader(x, "b32") for x in options[0]]
    address, accumulates = slots.address(target), slots.reader(enables_input, "pred")
    a, b, descriptor = (
        slots.reader(a, "b64"),
        slots.reader(b, "b64"),
        slots.reader(descriptor, "b32"),
    )

    def start(operation):
        group, value = operation.group, operation.value
        if any(map(value, disabled)):
            raise UnmodelledError("an MMA that disables lanes")
        shape = Shape.decode(value(descriptor), kind, len(group))
        first_lane, column = lane_and_column(value(address))
        placement = Placement.of(shape.m, shape.n, len(group), first_lane)
        width, is_added = placement.columns.shape[1], value(accumulates)
        of_a, of_b = (
            Operand(value(read), 0, size // len(group), *form)
            for read, size, *form in zip(
                (a, b), shape[:2], shape.are_k_major, shape.formats, strict=True
            )
        )
        whole_b = np.concatenate([of_b.decode(operation.read(of_b, cta)) for cta in group])
        depth = 8 * K_BYTES // FORMATS[of_a.format].bits
        count = int(per_row or depth // int(block or 32))

        def add(cta, own_a, scales):
            rows, columns = own_a[placement.rows], whole_b[placement.columns]
            if scales:
                rows, columns = (
                    _scaled(x, s()) for x, s in zip((rows, columns), scales, strict=True)
                )
            product = shape.sign * (rows @ columns.mT)
            sums = placement.cells(cta, column, width).view(product.dtype)
            if is_added and shape.saturates:
                sums[...] = (sums + product.astype(np.int64)).clip(INT32.min, INT32.max)
            else:
                sums[...] = sums + product if is_added else product

        for cta in group:
            operation.claim(MMA_WRITE, Block(placement.lane_bits, column, column + width), cta)
            scales = [
                _scales(operation, cta, value(place), indices, first, count, shape.scale_type)
                for place, indices, first in zip(
                    scale_places, placement[1:3], shape.scale_bytes, strict=False
                )
            ]
            own_a = of_a.decode(operation.read(of_a, cta))
            operation.effects.append(functools.partial(add, cta, own_a, scales))

    return _issuing(start, ctas)


def _scales(
    operation: Operation,
    cta: Cta,
    address: int,
    rows: np.ndarray,
    first: int,
    count: int,
    kind: int,
) -> Callable[[], np.ndarray]:
    """Gives (quarter, row, scale). Each quarter has row r in its lane r % 32 and column r // 32."""
    if first % count or address >> 16 & TMEM_LANES - 1:
        raise KernelError(f"{count} scales cannot start at byte {first} of address {address:#x}")
    _, column = lane_and_column(address)
    operation.claim(MMA_READ, Block(ALL_TMEM_LANES, column, column + rows.max() // LANES + 1), cta)
    cells = np.arange(QUARTERS)[:, None] * LANES + rows % LANES, column + rows // LANES

    def values():
        data = cta.tmem.cells[cells].view(np.uint8).reshape(*rows.shape, WORD_BYTES)
        return SCALE_VALUES[kind][data[..., first : first + count]]

    return values


def _scaled(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values * scales.repeat(values.shape[-1] // scales.shape[-1], -1)


@decodes(rf"tcgen05.cp.{CTA_GROUP}.(32x128b.warpx4|warpx4.32x128b)")
def copy_scales(slots, target, source, *, ctas):
    """A chunk from each of 32 rows goes to all four quarters."""
    address, descriptor = slots.address(target), slots.reader(source, "b64")

    def start(operation):
        group, value = operation.group, operation.value
        first_lane, column = lane_and_column(value(address))
        placement = Placement.of(TMEM_LANES, CHUNK, 1, first_lane)
        operand, width = (
            Operand(value(descriptor), 0, LANES, True, "u8", CHUNK),
            CHUNK // WORD_BYTES,
        )
        for cta in group:
            operation.claim(MMA_WRITE, Block(ALL_TMEM_LANES, column, column + width), cta)
            cells, words = placement.cells(cta, column, width), operation.read(operand, cta)
            operation.effects.append(functools.partial(np.copyto, cells, words.view(np.uint32)))

    return _issuing(start, ctas)


@decodes(
    rf"tcgen05.commit.{CTA_GROUP}.mbarrier::arrive::one(.shared::cluster)?(.multicast::cluster)?.b64"
)
def commit(slots, place, receivers=None, *, ctas):
    """It covers only what the same lane has issued."""
    address, ranks = slots.address(place), receivers and slots.reader(receivers, "b16")

    def complete(cluster, operations, mbarriers):
        for operation in operations:
            operation.finish()
        for mbarrier in mbarriers:
            cluster.mbarriers[mbarrier].arrive(1)

    def run(warp, mask):
        warp.cta.group(int(ctas))
        for lane in lanes_of(mask):
            mbarriers = [address(warp.registers).item(lane) & 0xFFFFFFFF]
            if ranks:
                chosen = ranks_in(ranks(warp.registers).item(lane))
                mbarriers = [in_cta(mbarriers[0], rank) for rank in chosen]
            operations = warp.uncommitted.pop(lane, [])
            warp.cluster.commits_in_flight.append(
                functools.partial(complete, warp.cluster, operations, mbarriers)
            )

    return run
