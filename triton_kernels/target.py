"""What every Triton kernel is compiled from and for. Free of Triton."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol


class KernelConfig(Protocol):
    """A frozen record of all that is compiled in."""

    module: ClassVar[str]  # holds its `specialise(config, target)`


@dataclass(frozen=True)
class Target:
    """The GPU that runs the code, and the one whose instructions it uses."""

    platform: Literal["cuda", "hip", "interpreter"]
    device: int | str = 0  # 90 for sm_90, or a name such as "gfx942"
    instructions: int | str = 0
    warp_size: int = 32

    @property
    def has_bfloat16(self) -> bool:
        return self.platform == "hip" or self._at_least(80)

    @property
    def has_paired_fma(self) -> bool:
        """Whether one PTX instruction takes two bfloat16 or two float16 values."""
        return self._at_least(80)

    @property
    def has_fp8(self) -> bool:
        return self._at_least(89)

    @property
    def has_int8(self) -> bool:
        return self.platform != "cuda" or self._at_least(80)

    @property
    def has_wgmma(self) -> bool:
        return self.platform == "cuda" and self.instructions == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self._at_least(90)

    def _at_least(self, capability: int) -> bool:
        return self.platform == "cuda" and int(self.instructions) >= capability
