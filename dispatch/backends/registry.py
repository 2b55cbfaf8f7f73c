"""Every kernel backend, by the name that the architecture table uses."""

from ..problem.arch import Arch
from .base import Backend
from .blackwell.adapter import BlackwellBackend
from .hopper.adapter import HopperBackend
from .triton.pointwise import PointwiseBackend
from .triton.portable import TritonBackend
from .triton.thin import ThinBackend

REGISTRY: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        ThinBackend(),
        HopperBackend(),
        BlackwellBackend(),
        TritonBackend(),
        PointwiseBackend(),
    )
}


def backends_of(arch: Arch, pointwise: bool = False) -> list[Backend]:
    """Those that run on a GPU, first choice first. The thin kernels run wherever Triton does."""
    if pointwise:
        return [REGISTRY["pointwise"]] * ("triton" in arch.backends)
    names = ("thin", *arch.backends) if "triton" in arch.backends else arch.backends
    return [REGISTRY[name] for name in names]
