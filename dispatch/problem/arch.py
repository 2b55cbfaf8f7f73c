"""The GPUs that plans are made for. Everything that planning knows about hardware is here."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from . import clusters

KIB = 1024
SUSTAINED_SHARE = 0.9  # of the memory bus's peak
# Cards whose tensor cores are held to a share of their architecture's rate, which no query reports.
# GeForce cards halve it for float32 sums, which the row of sm_120 already counts.
THROTTLED = {
    ("sm_90", "H20"): 0.25,
    ("sm_86", "GeForce"): 0.5,
    ("sm_89", "GeForce"): 0.5,
}


@dataclass(frozen=True)
class Arch:
    """A GPU model. The table's rows hold a typical card's figures; a real device has its own."""

    name: str
    capability: int  # 90 for sm_90; 0 where the notion does not apply
    sm_count: int
    smem_bytes: int  # the most that one block can have
    backends: tuple[str, ...]  # kernel backends, first choice first
    tensor_flops_per_sm: float  # dense 16-bit FLOP per microsecond, sustained
    fma_flops_per_sm: float  # float32 without the tensor cores, likewise
    memory_bandwidth: float  # bytes per microsecond, sustained
    clock_mhz: float  # the highest, at which the rates above hold
    platform: Literal["cuda", "hip", "interpreter"] = "cuda"
    known: bool = True  # False: only the reported limits are known, so plans are conservative
    warp_size: int = 32
    # A backend that has only been compiled for this GPU, and must pass its self-check before use.
    unproven_backend: str | None = None
    # The card that runs the code, which differs from the above under `options(arch=)`.
    device_name: str | None = None
    device_capability: int | None = None
    # What share of the SMs clusters of 1, 2, ... CTAs can fill, at one CTA to an SM.
    cluster_reach: tuple[float, ...] = clusters.TYPICAL_REACH

    def sms_in_clusters(self, size: int) -> int:
        """How many SMs clusters of so many CTAs can use at once."""
        return (int(self.sm_count * self.cluster_reach[size - 1] + 0.5) // size or 1) * size

    @property
    def has_tensor_core_code(self) -> bool:
        """Whether Triton uses the tensor cores here. On Volta and Turing it does not."""
        return self.platform != "cuda" or self.capability >= 80

    @property
    def multiplies_from_smem(self) -> bool:
        """Whether the tensor cores read shared memory themselves, as WGMMA and tcgen05 do."""
        return self.capability == 90 or self.has_tmem

    @property
    def has_fp8(self) -> bool:
        """Whether Triton multiplies e4m3fn and e5m2 as they are."""
        return self.platform == "cuda" and self.capability >= 89

    @property
    def has_tma(self) -> bool:
        return self.known and self.capability >= 90

    @property
    def has_tmem(self) -> bool:
        return self.capability in range(100, 120)


def _row(
    capability: int,
    sms: int,
    smem_kib: int,
    tflops: tuple[float, float],
    tb_s: float,
    mhz: float,
    *cute: str,
) -> Arch:
    """`tflops` are those of the tensor cores and of FMA."""
    tensor, fma = (rate * 1e6 / sms for rate in tflops)
    backends = *cute, "triton"
    rates = tensor, fma, tb_s * 1e6, mhz
    arch = Arch(f"sm_{capability}", capability, sms, smem_kib * KIB, backends, *rates)
    return replace(arch, unproven_backend="sm100") if "sm100" in cute else arch


# Rates other than sm_90's are rounded down from data sheets. They only rank one GPU's candidates.
ARCHS = {
    arch.name: arch
    for arch in (
        _row(70, 80, 96, (14, 12), 0.8, 1530),  # V100, without its tensor cores
        _row(75, 40, 64, (7, 6), 0.27, 1590),  # T4, likewise
        _row(80, 108, 163, (270, 16), 1.7, 1410),  # A100
        _row(86, 84, 99, (120, 22), 0.6, 1740),  # A40, RTX 30
        _row(87, 16, 163, (35, 3.5), 0.17, 1300),  # Jetson Orin
        _row(89, 142, 99, (250, 52), 0.75, 2520),  # L40S, RTX 40
        _row(90, 132, 227, (830, 45), 3.0, 1980, "sm90"),  # H100, H200
        _row(100, 148, 227, (1600, 55), 6.5, 1965, "sm100"),  # B200
        _row(103, 148, 227, (1600, 55), 6.5, 1965, "sm100"),  # B300
        _row(120, 170, 99, (200, 65), 1.5, 2407),  # RTX 50
        _row(121, 48, 99, (90, 19), 0.23, 2418),  # DGX Spark
    )
}

INTERPRETER = replace(ARCHS["sm_86"], name="interpreter", sm_count=4, platform="interpreter")

OLDEST_CAPABILITY = 70


def arch_named(name: str) -> Arch:
    """The table's row for a name such as "sm_90", "sm90" or "sm_90a"."""
    match = re.fullmatch(r"sm_?(\d+)[af]?", str(name).strip().lower())
    if match is None or f"sm_{match[1]}" not in ARCHS:
        raise ValueError(f"arch must be one of {', '.join(ARCHS)}, not {name!r}")
    return ARCHS[f"sm_{match[1]}"]


@functools.cache
def arch_of_device(index: int) -> Arch:
    """What a CUDA or ROCm device reports, over its row of the table if it has one."""
    device = torch.cuda.get_device_properties(index)
    capability = device.major * 10 + device.minor
    unknown = replace(ARCHS["sm_86"], name=f"sm_{capability}", capability=capability, known=False)
    if torch.version.hip:
        name = device.gcnArchName.split(":")[0]
        row = replace(unknown, name=name, capability=0, platform="hip", warp_size=device.warp_size)
    elif capability < OLDEST_CAPABILITY:
        row = replace(unknown, backends=())
    else:
        row = ARCHS.get(unknown.name, unknown)
    smem_bytes = getattr(device, "shared_memory_per_block_optin", 0)
    clock_mhz = getattr(device, "clock_rate", 0) / 1000 or row.clock_mhz
    pace = clock_mhz / row.clock_mhz
    words = re.findall(r"\w+", device.name)
    throttle = min(THROTTLED.get((row.name, word), 1.0) for word in words)
    reach = "sm90" in row.backends and clusters.reach_of(index, device.multi_processor_count)
    return replace(
        row,
        tensor_flops_per_sm=row.tensor_flops_per_sm * pace * throttle,
        fma_flops_per_sm=row.fma_flops_per_sm * pace,
        clock_mhz=clock_mhz,
        cluster_reach=reach or row.cluster_reach,
        sm_count=device.multi_processor_count,
        smem_bytes=smem_bytes or device.shared_memory_per_block,
        memory_bandwidth=_sustained_bandwidth(device) or row.memory_bandwidth,
        device_name=device.name,
        device_capability=row.capability,
    )


def _sustained_bandwidth(device: Any) -> float:
    """Cards of one architecture differ here, as the H100 and the H200 do."""
    kilohertz = getattr(device, "memory_clock_rate", 0)
    bits = getattr(device, "memory_bus_width", 0)
    return SUSTAINED_SHARE * 2 * kilohertz / 1000 * bits / 8


def emulate(wanted: Arch, device: Arch) -> Arch:
    """Plan and generate code as for `wanted`, to be run on `device`."""
    if wanted.name == device.name:
        return device
    return replace(
        wanted,
        sm_count=device.sm_count,
        device_name=device.device_name,
        device_capability=device.device_capability,
    )


def require_runnable(arch: Arch) -> None:
    """Refuse to run one GPU's code on another that lacks its instructions."""
    device = arch.device_capability
    if device is None or device == arch.capability:
        return
    # From Hopper on, kernels use instructions that only their own generation has.
    if arch.capability > device or arch.capability >= 90:
        raise ValueError(
            f"arch: code for {arch.name} cannot run on {arch.device_name}. "
            "`explain` and `precompile` accept any arch."
        )
