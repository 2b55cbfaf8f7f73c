"""Every kernel family, by the name that the architecture table uses."""

from ..arch import Arch
from .base import Family
from .sm90 import HopperFamily
from .sm100 import BlackwellFamily
from .triton import TritonFamily

FAMILIES: dict[str, Family] = {
    family.name: family for family in (HopperFamily(), BlackwellFamily(), TritonFamily())
}


def families_of(arch: Arch) -> list[Family]:
    """Those that run on a GPU, first choice first."""
    return [FAMILIES[name] for name in arch.families]
