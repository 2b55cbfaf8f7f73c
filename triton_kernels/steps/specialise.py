"""From a step's config to all that the compiler is told."""

import pkgutil

from ..runtime import POINTER_TYPES, Specialisation
from ..target import Target
from .config import VECTOR, StepConfig

PACKAGE = __name__.rsplit(".", 2)[0]
REGISTERS_PER_SM = 65536
REGISTERS = 128  # so that an SM holds two CTAs of 8 warps, and one loads while the other computes
# A step handles 8-bit floats as bytes, which every target has.
TYPES = POINTER_TYPES | {"float8_e4m3fn": "*u8", "float8_e5m2": "*u8", "int8": "*u8"}
TYPES |= {"int64": "*i64", "i32": "i32", "i64": "i64", "fp32": "fp32"}


def specialise(config: StepConfig, target: Target) -> list[Specialisation]:
    kernel = pkgutil.resolve_name(f"{PACKAGE}.{config.kernel}")
    step = Specialisation(kernel, config.warps, contracts=False, constants=dict(config.constants))
    if config.warps * target.warp_size > 1024:  # AMD's wavefronts are twice as wide
        step.warps = 1024 // target.warp_size
    step.registers = min(REGISTERS, REGISTERS_PER_SM // (step.warps * target.warp_size))
    for name, (kind, is_aligned) in zip(kernel.arg_names, config.parameters, strict=False):
        if kind is None:
            step.constants[name] = None
        else:
            step.types[name], step.divisors[name] = TYPES[kind], VECTOR if is_aligned else 1
    of_target = {
        "SOFT_BFLOAT16": not target.has_bfloat16,
        "SOFT_FMA": target.platform == "interpreter",
        "SOFT_FP8": target.platform != "cuda" or int(target.instructions) < 89,
    }
    step.constants |= {name: of_target[name] for name in kernel.arg_names if name in of_target}
    return [step]
