"""Every kernel family, by the name that the architecture table uses."""

from .base import Family
from .sm90 import HopperFamily
from .sm100 import BlackwellFamily
from .triton import TritonFamily

FAMILIES: dict[str, Family] = {
    family.name: family for family in (HopperFamily(), BlackwellFamily(), TritonFamily())
}
