"""The kernels that plans need. This is the one list of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from .. import health
from ..backends.cute import CuteBackend
from ..backends.registry import REGISTRY
from ..compiler.cute import CuteKernel
from ..compiler.kernel import Kernel
from ..compiler.triton import TritonKernel, target_of
from ..problem.arch import Arch
from ..problem.plan import Plan
from . import copies


def kernels_of(plans: Iterable[Plan]) -> list[Kernel]:
    """The distinct kernels that some plans launch, but for those that are interpreted."""
    return list(dict.fromkeys(kernel for plan in plans for kernel in _kernels(plan)))


def _kernels(plan: Plan) -> Iterator[Kernel]:
    if plan.arch is None or plan.backend == "torch":
        return
    backend = REGISTRY[plan.kernel]
    if isinstance(backend, CuteBackend):
        yield CuteKernel(plan.config, backend.target(plan.arch))
    else:
        yield from _in_triton([plan.config], plan.arch)
    if not health.failure("triton"):  # or else torch makes the copies
        yield from _in_triton(copies.configs_of(plan), plan.arch)
    for further in filter(None, (plan.fallback, plan.quantizer)):
        yield from _kernels(further)


def _in_triton(configs: Iterable[Any], arch: Arch) -> Iterator[Kernel]:
    if arch.platform != "interpreter":
        yield from (TritonKernel(config, target_of(arch)) for config in configs)
