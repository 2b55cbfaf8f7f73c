"""This machine's libraries and driver, and why torch cannot use a GPU that is there."""

import contextlib
import ctypes
import platform
import re
from importlib import metadata

import torch

from ...dispatch.health import summary
from ...dispatch.self_check.verdicts import driver_version

DISTRIBUTIONS = "hybrid-gemm", "triton", "triton-rocm", "nvidia-cutlass-dsl", "apache-tvm-ffi"
# The oldest driver for each major release of CUDA, from NVIDIA's "CUDA Compatibility".
OLDEST_DRIVERS = {12: "525", 13: "580"}
DSL_CUDA, DSL_DRIVER = (12, 9), "575.51.03"
STUB_LIBRARY, NO_DEVICE = 34, 100  # of cuInit's results, those that mean there is no GPU


def versions(*further: str) -> dict[str, str]:
    """Of what is installed, among our dependencies and some further distributions."""
    found = {"torch": str(torch.__version__)}
    for name in *DISTRIBUTIONS, *further:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def system() -> dict[str, str | None]:
    return {
        "Python": platform.python_version(),
        "platform": platform.platform(),
        "driver": _driver() if any(_drivers_cuda()) else None,
        "torch's CUDA": torch.version.cuda,
        "torch's ROCm": torch.version.hip,
    }


def gpu_fault() -> str | None:
    """None if torch can use this machine's GPU, or if there is none."""
    if torch.cuda.is_available():
        return _kernel_fault()
    status = _start_driver()
    if status in (None, STUB_LIBRARY, NO_DEVICE):
        return None
    ours = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"this machine has {_driver()}, but {ours} is built without CUDA"
    major = int(torch.version.cuda.partition(".")[0])
    if _drivers_cuda()[0] < major:
        oldest = OLDEST_DRIVERS.get(major)
        needed = f"driver {oldest} or later" if oldest else f"a driver for CUDA {major}"
        return (
            f"{_driver()} is too old: {ours} is built for CUDA {torch.version.cuda}, which needs "
            f"{needed}. Update the driver, or install a torch that is built for this one's CUDA"
        )
    if status:
        return f"{_driver()} does not start: cuInit gives error {status}"
    return f"{_driver()} finds a GPU, but {ours} does not"


def dsl_fault() -> str | None:
    """Why the CuTe DSL's kernels may not load, though torch's do."""
    if (0, 0) < _drivers_cuda() < DSL_CUDA:
        return f"the CuTe DSL needs driver {DSL_DRIVER} or later, and this is {_driver()}"
    return None


def _kernel_fault() -> str | None:
    try:
        torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        targets = ", ".join(torch.cuda.get_arch_list())
        return f"torch {torch.__version__}, built for {targets}, fails on it: {summary(error)}"
    return None


def _start_driver() -> int | None:
    """CUDA's status, or None with no driver."""
    try:
        return int(ctypes.CDLL("libcuda.so.1").cuInit(0))
    except OSError:
        return None


def _drivers_cuda() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    major, rest = divmod(driver_version()[1], 1000)
    return major, rest // 10


def _driver() -> str:
    release = re.search(r"\b\d{3}\.[\d.]+", driver_version()[0])
    name = f"NVIDIA driver {release[0]}" if release else "an NVIDIA driver"
    return "{} (for CUDA {}.{})".format(name, *_drivers_cuda())
