"""TMA's tiled loads and stores.

A load spoils its destination at once, and lands when the scheduler has nothing else to do. A store
writes at the wait that covers it, and its source must not change until then.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..errors import KernelError
from ..formats import GARBAGE, LANES
from ..machine import ALL_LANES, Cluster, Delay, Warp, lanes_of
from ..memory import CHUNK, RANK_SHIFT, Swizzle, in_cta, ranks_in
from ..tensor_map import DESCRIPTOR_BYTES, TensorMap
from .table import decodes

TENSOR = r"cp.async.bulk.tensor.[1-5]d"
HINT = r"(.L2::cache_hint)?"
PAIRED = r"(.cta_group::1|(?P<paired>.cta_group::2))?"
SHARED_ALIGNMENT = 128
SPOILT = np.full(CHUNK, GARBAGE, np.uint8).view(f"V{CHUNK}")


class Transfer(NamedTuple):
    tensor: TensorMap
    corner: tuple[int, ...]
    address: int  # in shared memory

    def chunks(self, cluster: Cluster) -> np.ndarray:
        size = self.tensor.box_bytes
        cluster.shared.require_aligned(self.address, SHARED_ALIGNMENT)
        cluster.shared.require_range(self.address, self.address + size)
        return _box_chunks(self.address, size, self.tensor.swizzle)

    def staged(self, cluster: Cluster) -> np.ndarray:
        return cluster.shared.chunks.take(self.chunks(cluster))


class Store(NamedTuple):
    """One transfer, which several lanes may have asked for."""

    transfer: Transfer
    data: np.ndarray  # its source, when it was issued
    lanes: np.ndarray  # those that have yet to wait for it
    groups: np.ndarray  # its group's number in each lane


@functools.lru_cache(1024)
def _box_chunks(address: int, size: int, swizzle: Swizzle) -> np.ndarray:
    return swizzle.chunks(np.arange(address, address + size, CHUNK))


def _transfers(slots, shared_place, tensor_place):
    """Gives the distinct transfers that the running lanes ask for, each with its lanes."""
    readers = [slots.address(shared_place), slots.address(tensor_place, "b64")]
    readers += [slots.reader(coordinate, "s32") for coordinate in tensor_place.coordinates]

    def transfers(warp: Warp, mask):
        operands = list(zip(*(read(warp.registers).tolist() for read in readers), strict=True))
        asked, memory = {}, warp.cluster.global_memory
        for lane in lanes_of(mask):
            asked.setdefault(operands[lane], []).append(lane)
        for (address, descriptor, *corner), lanes in asked.items():
            data = memory.read(np.array([descriptor]) + np.arange(0, DESCRIPTOR_BYTES, 16), 16)
            memory.require_aligned(descriptor, DESCRIPTOR_BYTES)
            tensor = TensorMap.decode(data.tobytes())
            if len(corner) != len(tensor.sizes):
                raise KernelError(f"{len(corner)} coordinates for {tensor}")
            corner[0] //= tensor.packing
            memory.require_aligned(tensor.address + corner[0] * tensor.strides[0], CHUNK)
            yield Transfer(tensor, tuple(corner), address), lanes

    return transfers


@decodes(
    rf"{TENSOR}{PAIRED}.shared::(cta|cluster).global(.tile)?.mbarrier::complete_tx::bytes"
    rf"(?P<multicasts>.multicast::cluster)?{HINT}{PAIRED.replace('paired', 'paired_last')}"
)
def load(slots, shared_place, tensor_place, mbarrier_place, *options, multicasts, **groups):
    """For a pair, the bytes may report to either CTA's mbarrier."""
    transfers = _transfers(slots, shared_place, tensor_place)
    mbarrier_address = slots.address(mbarrier_place)
    receivers = slots(options[0], "b16") if multicasts else None
    parity = 1 if any(groups.values()) else 0

    def run(warp, mask):
        for transfer, lanes in transfers(warp, mask):
            for lane in lanes:
                mbarrier = mbarrier_address(warp.registers).item(lane)
                owner = mbarrier >> RANK_SHIFT
                if multicasts:
                    ranks = ranks_in(warp.registers[receivers].item(lane))
                else:
                    ranks = [transfer.address >> RANK_SHIFT]
                    if ranks[0] | parity != owner | parity:
                        raise KernelError("a load's mbarrier must be where the data goes")
                for rank in ranks:
                    copy = transfer._replace(address=in_cta(transfer.address, rank))
                    reported = in_cta(mbarrier, rank & ~parity | owner & parity)
                    _start_load(warp.cluster, copy, reported)

    return run


@decodes(r"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes")
def load_bytes(slots, target, source, size, mbarrier_place):
    readers = slots.address(target), slots.address(source, "b64"), slots.reader(size, "u32")
    readers += (slots.address(mbarrier_place),)

    def start(cluster, target, source, size, mbarrier):
        def land():
            cluster.shared.write(target + offsets, CHUNK, data)
            cluster.mbarriers[mbarrier].expect_bytes(-size)

        if size % CHUNK:
            raise KernelError(f"a bulk copy cannot move {size} bytes")
        offsets = np.arange(0, size, CHUNK)
        data = cluster.global_memory.read(source + offsets, CHUNK)
        cluster.shared.write(target + offsets, CHUNK, np.full_like(data, GARBAGE))
        cluster.loads_in_flight.append(land)

    def run(warp, mask):
        for lane in lanes_of(mask):
            start(warp.cluster, *(read(warp.registers).item(lane) for read in readers))

    return run


def _start_load(cluster: Cluster, transfer: Transfer, mbarrier: int) -> None:
    def land():
        data = transfer.tensor.read(cluster.global_memory, transfer.corner)
        cluster.shared.chunks[transfer.chunks(cluster)] = data
        cluster.mbarriers[mbarrier].expect_bytes(-data.nbytes)

    cluster.mbarriers[mbarrier]  # it could land now, so the mbarrier must exist already
    cluster.shared.chunks[transfer.chunks(cluster)] = SPOILT
    cluster.loads_in_flight.append(land)


@decodes(rf"{TENSOR}.global.shared::cta(.tile)?.bulk_group{HINT}")
def store(slots, tensor_place, shared_place, hint=None):
    transfers = _transfers(slots, shared_place, tensor_place)

    def run(warp, mask):
        for transfer, lanes in transfers(warp, mask):
            if min(transfer.corner) < 0:
                raise KernelError(f"a store cannot start at {transfer.corner}")
            asking = np.zeros(LANES, bool)
            asking[lanes] = True
            data = transfer.staged(warp.cluster)
            warp.stores.append(Store(transfer, data, asking, warp.store_groups))

    return run


@decodes(r"cp.async.bulk.commit_group")
def commit(slots):
    def run(warp, mask):
        warp.store_groups = warp.store_groups + (1 if mask is None else mask)

    return run


@decodes(r"cp.async.bulk.wait_group(.read)?")
def wait(slots, allowed):
    def run(warp, mask):
        waiting = ALL_LANES >= 0 if mask is None else mask
        unfinished = np.where(waiting, warp.store_groups - int(allowed), 0)
        if warp.stores:
            return Delay(lambda: _finish_stores(warp, unfinished))

    return run


def _finish_stores(warp: Warp, first_unfinished: np.ndarray) -> None:
    cluster = warp.cluster
    for transfer, data, lanes, groups in warp.stores:
        if (covered := lanes & (groups < first_unfinished)).any():
            if transfer.staged(cluster).tobytes() != data.tobytes():
                raise KernelError(f"the source of the store to {transfer.corner} changed in flight")
            transfer.tensor.write(cluster.global_memory, transfer.corner, data)
            lanes &= ~covered
    warp.stores = [store for store in warp.stores if store.lanes.any()]
