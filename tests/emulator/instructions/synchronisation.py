"""The instructions of mbarriers, named barriers and the cluster barrier."""

import numpy as np

from ..errors import KernelError
from ..formats import LANES
from ..machine import NAMED_BARRIERS, Wait, Warp, lanes_of
from ..memory import RANK_SHIFT
from .table import decodes

MBARRIER = r"(.release|.acquire|.relaxed)?(.cta|.cluster)?.shared(::cta|(?P<remote>::cluster))?.b64"
TRUE, FALSE = np.ones(LANES, bool), np.zeros(LANES, bool)


def _each_lane(slots, place, operand, remote):
    """Gives the mbarrier's address and the operand, for each lane that runs."""
    address, value = slots.address(place), slots(operand)

    def each(warp: Warp, mask):
        addresses, values = address(warp.registers).tolist(), warp.registers[value].tolist()
        pairs = [(addresses[lane], values[lane]) for lane in lanes_of(mask)]
        if not remote and any(at >> RANK_SHIFT != warp.cta.rank for at, _ in set(pairs)):
            raise KernelError("an mbarrier of another CTA needs .shared::cluster")
        return pairs

    return each


@decodes(rf"mbarrier.init{MBARRIER}")
def initialise(slots, place, count, *, remote):
    each = _each_lane(slots, place, count, remote)

    def run(warp, mask):
        for address, arrivals in each(warp, mask):
            warp.cluster.mbarriers.initialise(address, arrivals)

    return run


@decodes(rf"mbarrier.inval{MBARRIER}")
def invalidate(slots, place, *, remote):
    each = _each_lane(slots, place, "0", remote)

    def run(warp, mask):
        for address, _ in each(warp, mask):
            del warp.cluster.mbarriers[address]

    return run


@decodes(rf"mbarrier.arrive(?P<expects>.expect_tx)?{MBARRIER}")
def arrive(slots, state, place, count="1", *, expects, remote):
    """`state` is left unset: only waits by parity are modelled, and they do not read it."""
    each = _each_lane(slots, place, count, remote)

    def run(warp, mask):
        for address, amount in each(warp, mask):
            mbarrier = warp.cluster.mbarriers[address]
            if expects:
                mbarrier.expect_bytes(amount)
            mbarrier.arrive(1 if expects else amount)

    return run


@decodes(rf"cp.async.mbarrier.arrive.noinc{MBARRIER}")
def arrive_after_copies(slots, place, *, remote):
    each = _each_lane(slots, place, "1", remote)

    def run(warp, mask):
        mbarriers = [warp.cluster.mbarriers[address] for address, _ in each(warp, mask)]
        # Loads land in order, so this follows the copies before it.
        warp.cluster.loads_in_flight.append(lambda: [mbarrier.arrive(1) for mbarrier in mbarriers])

    return run


@decodes(rf"mbarrier.expect_tx{MBARRIER}")
def expect_bytes(slots, place, count, *, remote):
    each = _each_lane(slots, place, count, remote)

    def run(warp, mask):
        for address, amount in each(warp, mask):
            warp.cluster.mbarriers[address].expect_bytes(amount)

    return run


@decodes(rf"mbarrier.(try|test)_wait.parity{MBARRIER}")
def try_wait(slots, target, place, parity, time_limit=None, *, remote):
    """A first failure may be a peek. A second in a row is a loop, so the warp sleeps."""
    each, result = _each_lane(slots, place, parity, remote), slots(target)

    def run(warp, mask):
        awaited = [(warp.cluster.mbarriers[at], phase & 1) for at, phase in set(each(warp, mask))]
        unmet = [pair for pair in awaited if not pair[0].has_completed(pair[1])]
        warp.set(result, FALSE if unmet else TRUE, mask)
        if warp.count_poll(unmet) > 1 and unmet:
            mbarrier, phase = unmet[0]
            return Wait(lambda: mbarrier.has_completed(phase), mbarrier)

    return run


@decodes(r"(bar|barrier)(.cta)?.(?P<action>sync|arrive)(.aligned)?")
def named_barrier(slots, name, threads="0", *, action):
    number_slot, threads_slot = slots(name), slots(threads)

    def run(warp, mask):
        number, count = warp.uniform(number_slot), warp.uniform(threads_slot)
        if number >= NAMED_BARRIERS or count % LANES:
            raise KernelError(f"there is no barrier {number} for {count} threads")
        barrier = warp.cta.barriers[number]
        phase = barrier.arrive(warp, count // LANES or None)
        if action == "sync":
            return Wait(lambda: barrier.phase > phase, barrier)

    return run


@decodes(r"barrier.cluster.arrive(.release|.relaxed)?(.aligned)?")
def cluster_arrive(slots):
    def run(warp, mask):
        if warp.cluster_phase is not None:
            raise KernelError("a second arrival at the cluster barrier, with no wait in between")
        warp.cluster_phase = warp.cluster.barrier.arrive(warp)

    return run


@decodes(r"barrier.cluster.wait(.acquire)?(.aligned)?")
def cluster_wait(slots):
    def run(warp, mask):
        barrier, phase, warp.cluster_phase = warp.cluster.barrier, warp.cluster_phase, None
        if phase is None:
            raise KernelError("a wait at the cluster barrier, with no arrival before it")
        return Wait(lambda: barrier.phase > phase, barrier)

    return run
