"""Triton kernels, through the disk cache."""

import functools
from importlib import import_module
from typing import TYPE_CHECKING

from ...triton_kernels.target import KernelConfig, Target
from ..arch import Arch
from . import cache
from .cache import Files

if TYPE_CHECKING:
    from ...triton_kernels.runtime import Launcher


def target_of(arch: Arch) -> Target:
    if arch.platform == "cuda":
        return Target("cuda", arch.device_capability or arch.capability, arch.capability)
    return Target(arch.platform, arch.name, arch.name, arch.warp_size)


@functools.cache
def load(config: KernelConfig, target: Target, _device: int) -> "list[Launcher]":
    """A config's kernels, loaded once on each device."""
    from ...triton_kernels import runtime

    kernels = runtime.specialise(config, target)
    if target.platform == "interpreter":
        return [runtime.interpret(kernel) for kernel in kernels]
    return list(map(runtime.load, kernels, compiled(config, target)))


def compiled(config: KernelConfig, target: Target) -> list[Files]:
    from ...triton_kernels import runtime

    if runtime.INTERPRETING:
        raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
    toolchain = cache.source_hash("triton_kernels"), import_module("triton").__version__
    return [
        cache.fetch(
            (toolchain, target, config, index), functools.partial(runtime.build, kernel, target)
        )
        for index, kernel in enumerate(runtime.specialise(config, target))
    ]
