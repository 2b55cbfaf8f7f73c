"""The kernels that plans need. This is the one list of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from . import health, repairs
from .arch import Arch
from .compiler.cute import CuteKernel
from .compiler.kernel import Kernel
from .compiler.triton import TritonKernel, target_of
from .families.cute import CuteFamily
from .families.registry import FAMILIES
from .plan import Plan


def kernels_of(plans: Iterable[Plan]) -> list[Kernel]:
    """The distinct kernels that some plans launch, but for those that are interpreted."""
    return list(dict.fromkeys(kernel for plan in plans for kernel in _kernels(plan)))


def _kernels(plan: Plan) -> Iterator[Kernel]:
    if plan.arch is None or plan.backend == "torch":
        return
    family = FAMILIES[plan.kernel]
    if isinstance(family, CuteFamily):
        yield CuteKernel(plan.config, family.target(plan.arch))
    else:
        yield from _in_triton([plan.config], plan.arch)
    if not health.failure("triton"):  # or else torch makes the copies
        yield from _in_triton(repairs.configs_of(plan), plan.arch)
    if plan.standby:
        yield from _kernels(plan.standby)


def _in_triton(configs: Iterable[Any], arch: Arch) -> Iterator[Kernel]:
    if arch.platform != "interpreter":
        yield from (TritonKernel(config, target_of(arch)) for config in configs)
