"""Allocating tensor memory, and moving data between it and registers.

A load's registers are right at once, as the hardware tracks them. But a load or a store counts as
in flight until its `tcgen05.wait`, and it is an error for a conflicting access to start before.
"""

import functools

import numpy as np

from ..errors import KernelError
from ..formats import LANES
from ..machine import Wait, Warp
from ..tensor_memory import LOAD, STORE, Block, lane_and_column, lane_bits
from .moves import as_vector, memory_of
from .table import decodes

CTA_GROUP = r"cta_group::(?P<ctas>[12])"
SHAPE = r"sync.aligned.(?P<shape>32x32b|16x128b|16x256b|16x32bx2).x\d+.b32"
WARPGROUP_WARPS = 4


def _together(warp: Warp, ctas: str, action: str, *operands: int) -> Wait | None:
    """A warp in each CTA of a pair must ask for the same, and the first waits for the second."""
    group, request = warp.cta.group(int(ctas)), (action, *operands)
    warp.cta.tmem_requests.append(request)
    turn = len(warp.cta.tmem_requests)
    if any(cta.tmem_requests[turn - 1 : turn] not in ([], [request]) for cta in group):
        raise KernelError(f"the CTAs of a pair disagree: {[cta.tmem_requests for cta in group]}")
    return Wait(
        lambda: all(len(cta.tmem_requests) >= turn for cta in group), f"its peer to {action} TMEM"
    )


@decodes(rf"tcgen05.alloc.{CTA_GROUP}.sync.aligned.shared::cta.b32")
def allocate(slots, place, size, *, ctas):
    address, columns = slots.address(place), slots(size)

    def run(warp, mask):
        count, mailbox = warp.uniform(columns), address(warp.registers)[:1]
        base = np.array([warp.cta.tmem.allocate(count)], np.uint32)
        memory_of(warp, "shared", mailbox).write(mailbox, base.itemsize, base)
        return _together(warp, ctas, "allocate", count)

    return run


@decodes(rf"tcgen05.dealloc.{CTA_GROUP}.sync.aligned.b32")
def deallocate(slots, address, size, *, ctas):
    operands = slots(address), slots(size)

    def run(warp, mask):
        base, count = map(warp.uniform, operands)
        warp.cta.tmem.free(base, count)
        return _together(warp, ctas, "free", base, count)

    return run


@decodes(rf"tcgen05.relinquish_alloc_permit.{CTA_GROUP}.sync.aligned")
def relinquish(slots, *, ctas):
    def run(warp, mask):
        warp.cta.tmem.most = 0

    return run


@functools.cache
def _cells(shape: str, registers: int, second_half: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column of each (register, thread), by the manual's figures."""
    register, thread = np.mgrid[:registers, :LANES]
    match shape:
        case "32x32b":
            return thread, register
        case "16x32bx2":
            return thread % 16, register + thread // 16 * second_half
        case "16x128b":
            return thread // 4 + register % 2 * 8, register // 2 * 4 + thread % 4
    return thread // 4 + register // 2 % 2 * 8, register // 4 * 8 + thread % 4 * 2 + register % 2


def _access(slots, kind: str, place, shape: str, registers: int, second_half: str):
    """Starts a warp's load or store, and gives the index of its cells."""
    base, (lanes, columns) = slots(place.base), _cells(shape, registers, int(second_half))
    height, width = int(lanes.max()) + 1, int(columns.max()) + 1

    def start(warp: Warp, mask):
        if mask is not None:
            raise KernelError(f"{kind} needs all 32 lanes")
        lane, column = lane_and_column(warp.uniform(base) + place.offset)
        if lane % height or lane // LANES != warp.index % WARPGROUP_WARPS:
            raise KernelError(f"this warp cannot reach TMEM lanes {lane} to {lane + height}")
        block = Block(lane_bits(lane, height), column, column + width)
        warp.cta.tmem.start(kind, block)
        warp.tmem_accesses[kind].append(block)
        return lanes + lane, columns + column

    return start


@decodes(rf"tcgen05.ld.{SHAPE}")
def load(slots, targets, place, second_half="0", *, shape):
    numbers = [slots(target) for target in as_vector(targets)]
    start = _access(slots, LOAD, place, shape, len(numbers), second_half)

    def run(warp, mask):
        cells = start(warp, mask)
        for slot, values in zip(numbers, warp.cta.tmem.cells[cells], strict=True):
            warp.registers[slot] = values

    return run


@decodes(rf"tcgen05.st.{SHAPE}")
def store(slots, place, *operands, shape):
    *second_half, sources = operands
    numbers = [slots(source) for source in as_vector(sources)]
    start = _access(slots, STORE, place, shape, len(numbers), *second_half or ["0"])

    def run(warp, mask):
        cells = start(warp, mask)
        warp.cta.tmem.cells[cells] = [warp.registers[slot] for slot in numbers]

    return run


@decodes(r"tcgen05.wait::(?P<name>ld|st).sync.aligned")
def wait(slots, *, name):
    kind = LOAD if name == "ld" else STORE

    def run(warp, mask):
        for block in warp.tmem_accesses.pop(kind, ()):
            warp.cta.tmem.finish(kind, block)

    return run
