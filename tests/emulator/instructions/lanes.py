"""Instructions that pass values between the lanes of a warp."""

import numpy as np

from ..errors import KernelError, UnmodelledError
from ..formats import LANES
from ..machine import ALL_LANES, lanes_of
from ..memory import CHUNK
from ..operands import SINK
from .arithmetic import BITWISE, SIGNED
from .moves import as_vector, memory_of
from .table import decodes

MATRIX = r"sync.aligned.m8n8.x[124](?P<transposes>.trans)?.shared(::cta)?.b16"
ROWS = 8  # of a matrix. Each is one chunk, and one lane gives its address


def _result_and_predicate(slots, targets: str) -> tuple[int, int]:
    result, _, predicate = targets.partition("|")
    return slots(result), slots(predicate or SINK, "pred")


def _require_whole_warp(warp, members: int) -> None:
    if warp.uniform(members) != 2**LANES - 1:
        raise UnmodelledError("a member mask that leaves out some lanes")


@decodes(r"shfl.sync.(?P<mode>idx|up|down|bfly).b32")
def shuffle(slots, targets, *sources, mode):
    result, is_valid = _result_and_predicate(slots, targets)
    value, selector, bounds, members = map(slots, sources)

    def run(warp, mask):
        _require_whole_warp(warp, members)
        lane, packed = warp.registers[selector] & 31, warp.uniform(bounds)
        segment = packed >> 8 & 31
        first = ALL_LANES & segment
        limit = first | packed & 31 & ~segment
        match mode:
            case "idx":
                source = first | lane & 31 - segment
            case "bfly":
                source = ALL_LANES ^ lane
            case _:
                source = ALL_LANES - lane if mode == "up" else ALL_LANES + lane
        valid = source >= limit if mode == "up" else source <= limit
        warp.set(result, warp.registers[value][np.where(valid, source, ALL_LANES)], mask)
        warp.set(is_valid, valid, mask)

    return run


@decodes(r"elect.sync")
def elect(slots, targets, member_mask):
    (leader, is_leader), members = _result_and_predicate(slots, targets), slots(member_mask)

    def run(warp, mask):
        _require_whole_warp(warp, members)
        lane = lanes_of(mask)[0]
        warp.set(leader, np.full(LANES, lane, np.uint32), mask)
        warp.set(is_leader, lane == ALL_LANES, mask)

    return run


@decodes(r"vote.sync.(?P<mode>all|any|ballot).(pred|b32)")
def vote(slots, target, source, member_mask, *, mode):
    result, read, members = slots(target), slots.reader(source, "pred"), slots(member_mask)

    def run(warp, mask):
        _require_whole_warp(warp, members)
        lanes, votes = lanes_of(mask), read(warp.registers)
        ayes = [1 << lane for lane in lanes if votes[lane]]
        outcome = len(ayes) == len(lanes) if mode == "all" else sum(ayes)
        warp.set(result, np.full(LANES, outcome, slots.dtype(result)), mask)

    return run


@decodes(r"redux.sync.(?P<name>add|min|max|and|or|xor).(?P<kind>[bsu]32)")
def reduce(slots, target, source, member_mask, *, name, kind):
    result, read, members = slots(target), slots.reader(source, kind), slots(member_mask)
    function = (BITWISE | SIGNED)[name]

    def run(warp, mask):
        _require_whole_warp(warp, members)
        total = function.reduce(read(warp.registers)[lanes_of(mask)])
        warp.set(result, np.full(LANES, total).astype(np.uint32), mask)

    return run


def _row_addresses(addresses: np.ndarray, matrices: int, mask) -> np.ndarray:
    if mask is not None:
        raise KernelError("a matrix move needs all 32 lanes")
    return addresses[: ROWS * matrices]


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.view(np.uint16).reshape(-1, ROWS, ROWS).transpose(0, 2, 1).ravel()


@decodes(rf"ldmatrix.{MATRIX}")
def load_matrices(slots, targets, place, *, transposes):
    """A register's 32 lanes, end to end, are a matrix in row-major order."""
    numbers, address = [slots(target) for target in as_vector(targets)], slots.address(place)

    def run(warp, mask):
        rows = _row_addresses(address(warp.registers), len(numbers), mask)
        data = memory_of(warp, "shared", rows).read(rows, CHUNK)
        matrices = (_transposed(data) if transposes else data).view(np.uint32).reshape(-1, LANES)
        for slot, matrix in zip(numbers, matrices, strict=True):
            warp.registers[slot] = matrix

    return run


@decodes(rf"stmatrix.{MATRIX}")
def store_matrices(slots, place, sources, *, transposes):
    numbers, address = [slots(source) for source in as_vector(sources)], slots.address(place)

    def run(warp, mask):
        rows = _row_addresses(address(warp.registers), len(numbers), mask)
        data = np.array([warp.registers[slot] for slot in numbers])
        memory_of(warp, "shared", rows).write(
            rows, CHUNK, _transposed(data) if transposes else data
        )

    return run
