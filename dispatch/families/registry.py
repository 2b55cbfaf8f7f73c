"""Every kernel family, by the name that the architecture table uses."""

from .base import Family
from .sm90 import HopperFamily
from .triton import TritonFamily

FAMILIES: dict[str, Family] = {family.name: family for family in (HopperFamily(), TritonFamily())}
