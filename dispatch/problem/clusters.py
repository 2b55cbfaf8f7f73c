"""How many SMs thread block clusters can fill.

A cluster must fit one GPC, and cards of one model differ in how their SMs fall into GPCs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...cute_kernels.spec import MAX_CLUSTER_CTAS

SIZES = range(1, MAX_CLUSTER_CTAS + 1)

# These GPCs reproduce the CTA counts at which an H200 needs a second wave. Pairs fit anywhere.
_SMS, _GPC_SMS = 132, (18, 18, 16, 16, 16, 16, 16, 8)
TYPICAL_REACH = tuple(
    1.0 if size <= 2 else sum(sms - sms % size for sms in _GPC_SMS) / _SMS for size in SIZES
)

# The driver answers only for a given kernel. This one is never launched.
_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"
_PROBE_SMEM_BYTES = 128 * 1024  # over half of an SM's, so that each CTA has its own


def reach_of(device: int, sm_count: int) -> tuple[float, ...] | None:
    """The share of a Hopper GPU's SMs for each size of cluster. None if the driver cannot say."""
    try:
        from cuda.bindings import driver

        with _probe(driver, device) as kernel:
            counts = [_active_clusters(driver, kernel, size) for size in SIZES]
    except (ImportError, RuntimeError):
        return None
    return tuple(count * size / sm_count for count, size in zip(counts, SIZES, strict=True))


@contextlib.contextmanager
def _probe(driver: Any, index: int) -> Iterator[Any]:
    """The kernel, in the context that torch uses, which this thread may not have entered yet."""
    with contextlib.ExitStack() as undo:
        device = _checked(driver.cuDeviceGet(index))
        context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        undo.callback(driver.cuDevicePrimaryCtxRelease, device)
        _checked(driver.cuCtxPushCurrent(context))
        undo.callback(driver.cuCtxPopCurrent)
        # The module stays, since unloading one waits for the GPU, which a graph capture forbids.
        module = _checked(driver.cuModuleLoadData(_PROBE))
        kernel = _checked(driver.cuModuleGetFunction(module, b"probe"))
        smem_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(kernel, smem_limit, _PROBE_SMEM_BYTES))
        yield kernel


def _active_clusters(driver: Any, kernel: Any, size: int) -> int:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes, launch.attrs, launch.numAttrs = _PROBE_SMEM_BYTES, [cluster], 1
    return int(_checked(driver.cuOccupancyMaxActiveClusters(kernel, launch)))


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"the CUDA driver returned {status!r}")
    return values[0] if values else None
