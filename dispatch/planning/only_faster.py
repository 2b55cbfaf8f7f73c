"""Which untuned GEMMs `only_faster` takes from torch: kinds that were measured to win.

A program may be bound by the GPU or by the host, and a call has to be right for both. So its kind
must win on the GPU, and by more than its further launches cost on the host.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .. import health
from ..problem import Problem, bf16x3
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.validation import UnusableError, normalise, tma_can_store, tma_fault
from .planner import buckets_of, make_plan, torch_plan

MEASURED_ARCH, MEASURED_BACKEND = "sm_90", "cute"
FIRST_MICROSCALING = 100  # on older GPUs, torch has no kernel for MXFP8, MXFP4 or NVFP4

# Estimates, for a host on which torch's own call takes 15 us. One CuTe launch takes no more.
LAUNCH_HOST_US = 10.0  # each further launch, with its buffer
HANDING_BACK_US = 4.0  # what a call that we leave to torch costs on top of torch's own time
SHORT_US = 10.0  # no measured call this short lost as much on the GPU as handing it back costs
NARROWEST_WEIGHT = 256
FEWEST_FLOAT32_FLOPS = 2**31  # below this, cutting values into parts takes most of the time


class Kind(NamedTuple):
    speedup: float  # over torch on an H100: the geometric mean of the measured shapes
    covers: Callable[[Problem, Arch], bool]
    may_copy: bool = False  # whether the measured plans had repacks


def plan_if_faster(problem: Problem, arch: Arch, options: Options, allow_copies: bool) -> Plan:
    """A plan of a measured kind, or torch's. Most long calls are left without being planned."""
    problem = normalise(problem)
    if problem.is_microscaled and arch.capability < FIRST_MICROSCALING:
        return make_plan(problem, arch, options, allow_copies)
    reason = f"nothing measured says that we win on {arch.name}"
    buckets = buckets_of(problem, arch, options)
    typical = buckets.extremes(problem)[0] if buckets else problem
    if kind := _kind_of(typical, arch):
        try:
            measured = options._replace(backend=MEASURED_BACKEND)
            plan = make_plan(problem, arch, measured, allow_copies and kind.may_copy)
        except UnusableError:
            reason = "the kernels that were measured cannot run it as it is"
        else:
            if plan.backend == "torch" or _pays_on_the_host(plan, kind, typical, arch):
                return plan
            reason = "our further launches would cost the host more than the GPU gains"
    if brief := _brief_plan(problem, typical, arch, options):
        return brief
    rejected = {"untuned": "`hybrid tune` would time our kernels on it"}
    plan = torch_plan(problem, arch, f"only_faster is set, and {reason}", rejected)
    return replace(plan, buckets=buckets)


def _brief_plan(problem: Problem, typical: Problem, arch: Arch, options: Options) -> Plan | None:
    """One of any backend that waits only for the host, which pays more to hand a call back."""
    if not _is_measured(arch) or _least_us(typical, arch) > SHORT_US:
        return None
    plan = make_plan(problem, arch, options)
    return plan if not plan.repacks and (plan.estimate_us or math.inf) <= SHORT_US else None


def _is_measured(arch: Arch) -> bool:
    return arch.name == MEASURED_ARCH and not health.failure(MEASURED_BACKEND)


def _kind_of(problem: Problem, arch: Arch) -> Kind | None:
    if not _is_measured(arch):
        return None
    if problem.is_quantised or problem.ragged:
        return EIGHT_BIT_OR_GROUPED
    kinds = FLOAT32_KINDS if problem.b.format.kind == "single" else SIXTEEN_BIT_KINDS
    return next((kind for kind in kinds if kind.covers(problem, arch)), None)


def _pays_on_the_host(plan: Plan, kind: Kind, problem: Problem, arch: Arch) -> bool:
    if kind is EIGHT_BIT_OR_GROUPED:  # torch refuses the layouts for which these need repacks
        return True
    launches = len(plan.repacks) + bool(plan.workspace.bytes) + plan.mirrors
    launches += 2 * (plan.fallback is not None)  # the fallback itself, and the zeroing of its flag
    gain_us = _least_us(problem, arch) * (kind.speedup - 1)
    return gain_us + HANDING_BACK_US >= launches * LAUNCH_HOST_US


def _least_us(problem: Problem, arch: Arch) -> float:
    """What we take at the least: the arithmetic at the card's rate, or the traffic."""
    rate = arch.tensor_flops_per_sm
    if problem.b.format.kind == "single":
        rate /= 2 if problem.tf32 else len(bf16x3.PRODUCTS)
    arithmetic_us = _flops(problem) / (rate * arch.sm_count)
    return max(arithmetic_us, problem.traffic_bytes / arch.memory_bandwidth)


def _flops(problem: Problem) -> int:
    return 2 * problem.batch_count * problem.m * problem.n * problem.k


def _is_by_a_weight(problem: Problem, _arch: Arch) -> bool:
    """`x @ weight.T`, where both run along K."""
    is_wide = min(problem.n, problem.k) >= NARROWEST_WEIGHT
    return is_wide and problem.layout == "nt" and not problem.batch


def _has_few_rows(problem: Problem, arch: Arch) -> bool:
    return problem.m <= 64 and _is_by_a_weight(problem, arch)


def _is_batch_of_tiles(problem: Problem, _arch: Arch) -> bool:
    """As attention makes. Batches of matrices under 40 x 40 lose."""
    is_wide = min(problem.n, problem.k) >= 32 and max(problem.m, problem.n) >= 64
    return bool(problem.batch) and is_wide


def _is_unaligned(problem: Problem, _arch: Arch) -> bool:
    """Narrow ones lose, as their repacks cost more than the product."""
    if min(problem.m, problem.n, problem.k) < 512:
        return False
    return bool(tma_fault(problem.a.matrix) or tma_fault(problem.b.matrix)) or not tma_can_store(
        problem.out
    )


def _is_short(problem: Problem, arch: Arch) -> bool:
    """Tall ones and matrix-vector products lose."""
    sizes = problem.m, problem.n, problem.k
    is_in_range = min(sizes[1:]) >= 16 and max(sizes) <= 8192
    return is_in_range and not problem.batch and _least_us(problem, arch) <= SHORT_US


def _is_full_float32(problem: Problem, arch: Arch) -> bool:
    """Torch uses FMA, which outruns six products on throttled tensor cores such as the H20's."""
    if arch.tensor_flops_per_sm / len(bf16x3.PRODUCTS) <= arch.fma_flops_per_sm:
        return False
    is_wide = min(problem.m, problem.n, problem.k) >= NARROWEST_WEIGHT
    return is_wide and not problem.tf32 and _flops(problem) >= FEWEST_FLOAT32_FLOPS


def _is_tf32_by_a_weight(problem: Problem, arch: Arch) -> bool:
    return problem.tf32 and _is_by_a_weight(problem, arch)


def _is_tf32_weight_gradient(problem: Problem, _arch: Arch) -> bool:
    return problem.tf32 and problem.layout == "tn" and min(problem.m, problem.n, problem.k) >= 512


# docs/benchmarks.md has each kind's worst case. Other 16-bit products only match torch on average.
SIXTEEN_BIT_KINDS = (
    Kind(3.98, _is_unaligned, may_copy=True),
    Kind(1.16, _has_few_rows),
    Kind(1.39, _is_batch_of_tiles),
    Kind(1.25, _is_short),
)
FLOAT32_KINDS = (
    Kind(2.36, _is_full_float32, may_copy=True),
    Kind(1.18, _is_tf32_by_a_weight),
    Kind(1.30, _is_tf32_weight_gradient, may_copy=True),
)
EIGHT_BIT_OR_GROUPED = Kind(1.40, lambda _problem, _arch: True, may_copy=True)
