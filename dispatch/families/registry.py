"""Every kernel family, by the name that the architecture table uses."""

from ..arch import Arch
from .base import Family
from .sm90 import HopperFamily
from .sm100 import BlackwellFamily
from .thin import ThinFamily
from .triton import TritonFamily

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (ThinFamily(), HopperFamily(), BlackwellFamily(), TritonFamily())
}


def families_of(arch: Arch) -> list[Family]:
    """Those that run on a GPU, first choice first. The thin kernels run wherever Triton does."""
    names = ("thin", *arch.families) if "triton" in arch.families else arch.families
    return [FAMILIES[name] for name in names]
