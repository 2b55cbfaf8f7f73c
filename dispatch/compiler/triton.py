"""Triton kernels."""

import functools
from collections import defaultdict
from typing import TYPE_CHECKING

from ...triton_kernels.target import KernelConfig, Target
from . import cache, pool
from .cache import Files
from .in_process import sheltered
from .kernel import Kernel, package_folder

if TYPE_CHECKING:
    from ...triton_kernels.runtime import Launcher
    from ..problem.arch import Arch


class TritonKernel(Kernel):
    """A config may run several kernels. Its entry has a numbered folder for each."""

    backend = "triton"

    def toolchain(self) -> tuple[object, ...]:
        return _toolchain()

    def build(self) -> Files:
        from ...triton_kernels import runtime

        if runtime.INTERPRETING:
            raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
        return {
            f"{index}/{name}": data
            for index, kernel in enumerate(runtime.specialise(self.config, self.target))
            for name, data in runtime.build(kernel, self.target).items()
        }

    def load(self, device: int) -> "list[Launcher]":
        return load(self.config, self.target, device)


def target_of(arch: "Arch") -> Target:
    if arch.platform == "cuda":
        return Target("cuda", arch.device_capability or arch.capability, arch.capability)
    return Target(arch.platform, arch.name, arch.name, arch.warp_size)


def compiled(config: KernelConfig, target: Target) -> list[Files]:
    """The files of each of a config's kernels, in order."""
    folders: dict[str, Files] = defaultdict(dict)
    for path, data in pool.fetch(TritonKernel(config, target)).items():
        index, _, name = path.partition("/")
        folders[index][name] = data
    return list(folders.values())


@functools.cache
def load(config: KernelConfig, target: Target, _device: int) -> "list[Launcher]":
    """A config's kernels, loaded once on each device."""
    files = None if target.platform == "interpreter" else compiled(config, target)
    with sheltered("triton"):
        from ...triton_kernels import runtime

        kernels = runtime.specialise(config, target)
        if files is None:
            return list(map(runtime.interpret, kernels))
        return list(map(runtime.load, kernels, files))


@functools.cache
def _toolchain() -> tuple[object, ...]:
    # Triton is distributed under several names. This file holds its version in all of them.
    source = (package_folder("triton") / "__init__.py").read_bytes()
    return cache.source_hash("triton_kernels"), source
