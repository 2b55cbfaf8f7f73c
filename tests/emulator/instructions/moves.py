"""Moves between registers, and plain loads and stores."""

import itertools

import numpy as np

from ..errors import KernelError, UnmodelledError
from ..formats import DTYPES, GARBAGE, LANES, bits_of
from ..machine import Mask, Wait, Warp, lanes_of
from ..memory import RANK_SHIFT, Memory
from .arithmetic import lanewise
from .table import decodes

SPACE = r".(?P<space>global|shared|shared::cta|shared::cluster)"
ORDER = r"(?P<is_strong>.volatile|.(relaxed|acquire|release).(cta|cluster|gpu|sys))?"
HINTS = r"(.nc|.c[agsv]|.w[bt]|.L[12]::(evict_\w+|no_allocate|\d+B))*"
VALUES = r"(.v[24])?.(?P<kind>[bsuf]\d+)"
SPINS = 100  # loads in a row of one unchanged flag, after which the warp sleeps until it changes
TIME = itertools.count(step=10**7)  # in nanoseconds. It passes only when it is read


@decodes(r"mov.(?P<kind>pred|[bsuf]\d+)")
def move(slots, target, source, *, kind):
    if isinstance(source, tuple):
        part = f"b{int(kind[1:]) // len(source)}"
        return lanewise(slots, _interleaved, target, source, [part] * len(source))
    if source == "%globaltimer":
        slot = slots(target)
        return lambda warp, mask: warp.set(slot, np.full(LANES, next(TIME), np.uint64), mask)
    whole = slots(source, kind)
    if isinstance(target, tuple):
        part = f"b{int(kind[1:]) // len(target)}"
        scatter = _scatterer(slots, target, part)
        return lambda warp, mask: scatter(warp, warp.registers[whole].copy(), mask)
    slot = slots(target)
    return lambda warp, mask: warp.set(slot, warp.registers[whole], mask)


@decodes(rf"ld.param{VALUES}")
def load_parameter(slots, targets, place, *, kind):
    scatter, size = _scatterer(slots, targets, kind), _size(targets, kind)

    def run(warp, mask):
        data = warp.cluster.launch.parameters[place.base][place.offset : place.offset + size]
        scatter(warp, np.frombuffer(data.tobytes() * LANES, np.uint8), mask)

    return run


@decodes(rf"ld{ORDER}{SPACE}{HINTS}{VALUES}")
@decodes(rf"ld{SPACE}(?P<is_strong>.gpu.acquire){VALUES}")  # as Triton spells it
def load(slots, targets, place, *, is_strong, space, kind):
    scatter, size = _scatterer(slots, targets, kind), _size(targets, kind)
    address = slots.address(place)

    def run(warp, mask):
        addresses = _of_lanes(address(warp.registers), mask)
        memory = memory_of(warp, space, addresses)
        data = loaded = memory.read(addresses, size)
        if mask is not None:
            data = np.zeros((LANES, size), np.uint8)
            data[mask] = loaded.reshape(-1, size)
        scatter(warp, data, mask)
        if is_strong and warp.count_poll((addresses.tobytes(), loaded.tobytes())) >= SPINS:
            subject = f"a change at {space} address {addresses[0]:#x}, from {loaded[:size]}"
            return Wait(lambda: (memory.read(addresses, size) != loaded).any(), subject)

    return run


@decodes(rf"st{ORDER}{SPACE}{HINTS}{VALUES}")
def store(slots, place, sources, *, is_strong, space, kind):
    readers = [slots.reader(source, kind) for source in as_vector(sources)]
    address, size = slots.address(place), _size(sources, kind)

    def run(warp, mask):
        addresses = _of_lanes(address(warp.registers), mask)
        data = np.array([read(warp.registers) for read in readers]).T
        memory_of(warp, space, addresses).write(addresses, size, _of_lanes(data, mask))

    return run


@decodes(r"atom.global.gpu.release.exch.b32")
def exchange(slots, target, place, source):
    read = load(slots, target, place, is_strong=None, space="global", kind="b32")
    write = store(slots, place, source, is_strong=None, space="global", kind="b32")

    def run(warp, mask):
        if len(lanes_of(mask)) > 1 or target in (source, place.base):
            raise UnmodelledError("an exchange by several lanes, or into one of its operands")
        read(warp, mask)
        write(warp, mask)

    return run


@decodes(rf"st.async.shared::cluster.mbarrier::complete_tx::bytes{VALUES}")
def store_async(slots, place, sources, mbarrier_place, *, kind):
    """To a peer. It lands late, as a load does."""
    readers = [slots.reader(source, kind) for source in as_vector(sources)]
    address, mbarrier_address = slots.address(place), slots.address(mbarrier_place)
    size = _size(sources, kind)

    def run(warp, mask):
        cluster, registers = warp.cluster, warp.registers
        targets, mbarriers = (_of_lanes(at(registers), mask) for at in (address, mbarrier_address))
        data = _of_lanes(np.array([read(registers) for read in readers]).T, mask)

        def land():
            cluster.shared.write(targets, size, data)
            for mbarrier in mbarriers.tolist():
                cluster.mbarriers[mbarrier].expect_bytes(-size)

        cluster.shared.write(targets, size, np.full(data.nbytes, GARBAGE, np.uint8))
        cluster.loads_in_flight.append(land)

    return run


@decodes(r"cp.async.c[ag].shared(::cta)?.global")
def copy_async(slots, target, source, size, bytes_read):
    """As a TMA load, it spoils its destination at once, and lands late."""
    to_address, from_address, count = (
        slots.address(target),
        slots.address(source, "b64"),
        int(size, 0),
    )
    read_slot = slots(bytes_read)

    def run(warp, mask):
        targets = _of_lanes(to_address(warp.registers), mask)
        data = warp.cluster.global_memory.read(_of_lanes(from_address(warp.registers), mask), count)
        is_read = np.arange(count) < _of_lanes(warp.registers[read_slot], mask)[:, None]
        data, shared = data * is_read.reshape(data.shape), memory_of(warp, "shared", targets)
        shared.write(targets, count, np.full_like(data, GARBAGE))
        warp.cluster.loads_in_flight.append(lambda: shared.write(targets, count, data))

    return run


@decodes(r"cp.async.commit_group")
def commit_copies(slots):
    def run(warp, mask):
        warp.copy_groups.append(warp.pc)
        warp.cluster.loads_in_flight.append(warp.copy_groups.popleft)  # loads land in order

    return run


@decodes(r"cp.async.wait_group")
def wait_for_copy_groups(slots, allowed):
    return lambda warp, mask: Wait(lambda: len(warp.copy_groups) <= int(allowed), "its copies")


@decodes(r"cp.async.wait_all")
def wait_for_copies(slots):
    return lambda warp, mask: Wait(lambda: not warp.cluster.loads_in_flight, "its copies")


def memory_of(warp: Warp, space: str, addresses: np.ndarray) -> Memory:
    if space == "global":
        return warp.cluster.global_memory
    if space != "shared::cluster" and np.count_nonzero(addresses >> RANK_SHIFT != warp.cta.rank):
        raise KernelError(f"shared addresses {addresses} are not all in this CTA")
    return warp.cluster.shared


def as_vector(operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _size(values, kind: str) -> int:
    return len(as_vector(values)) * DTYPES[kind].itemsize


def _of_lanes(values: np.ndarray, mask: Mask) -> np.ndarray:
    return values if mask is None else values[mask]


def _interleaved(*parts: np.ndarray) -> np.ndarray:
    return np.array(parts).T.ravel()


def _scatterer(slots, targets, kind: str):
    """Deals each lane's bytes out to registers, which may be wider than the values."""
    numbers = [slots(target, kind) for target in as_vector(targets)]
    dtype, register = DTYPES[kind] if kind[0] == "s" else bits_of(kind), slots.dtype(numbers[0])

    def scatter(warp, data, mask):
        columns = data.view(dtype).reshape(LANES, -1).T.astype(register, order="C")
        for slot, column in zip(numbers, columns, strict=True):
            warp.set(slot, column, mask)

    return scatter
