"""The general form of the portable kernel, which gives a plan's bits at any size and alignment.

A result's bits depend on the instruction that multiplies, and on where K is cut and promoted. The
general kernel is told the last two at launch. It knows each operand's major, and no other layout.
"""

from dataclasses import replace

from ....triton_kernels.config import ELEMENT_BYTES, Access, EpilogueConfig, GemmConfig, Tiling
from ...problem.arch import Arch

TILING = Tiling(64, 64, 32, 4, 2)
# Under 64 rows, Triton multiplies with `mma.sync` on every GPU.
NARROW_TILING = Tiling(16, 64, 32, 4, 2)
SPLIT_TILING = Tiling(32, 64, 32, 4, 3, bf16x3=True)


def general_tiling(config: GemmConfig, arch: Arch) -> Tiling:
    """The tiling that stands in for a config's own."""
    own, is_converted = config.tiling, _follows_layout(config)
    # The shape of AMD's instructions follows the tile, and few tiles hold whole blocks.
    if arch.platform == "hip" or config.epilogue.quantizes:
        return own
    if own.bf16x3:
        return replace(SPLIT_TILING, tile_k=own.tile_k, symmetric=own.symmetric)
    # On an H100, `mma.sync` and WGMMA gave the same sums of 16-bit values. Other types are untried.
    has_one_sum = config.b.dtype in ("float16", "bfloat16") and not arch.has_tmem
    has_one_sum |= config.a.dtype == "int8" or (config.b.dtype == "float32" and not config.tf32)
    is_narrow = arch.multiplies_from_smem and not has_one_sum and not own.fills_warpgroups
    tiling = NARROW_TILING if is_narrow else TILING
    # FP8 sums restart at every step, and parts likewise.
    keeps_step = is_converted or config.part_block is not None
    return replace(tiling, tile_k=own.tile_k if keeps_step else min(own.tile_k, tiling.tile_k))


def generalised(config: GemmConfig) -> GemmConfig:
    """A config without all that a problem's sizes decide."""
    # A group of K sums what precedes its first whole vector apart. Parts are always aligned.
    keeps_layout = _follows_layout(config) or config.ragged == "k" or config.part_block is not None
    a, b = (x if keeps_layout else Access(x.dtype, x.unit_stride) for x in (config.a, config.b))
    general = replace(
        config,
        a=a,
        b=b,
        epilogue=_generalised_epilogue(config.epilogue),
        masks_last_step=True,
        wide_offsets=True,
        split=None if config.ragged else "serial",
        registers=None,
        general=True,
    )
    return replace(general, promote_every=None) if general.has_any_run else general


def _generalised_epilogue(epilogue: EpilogueConfig) -> EpilogueConfig:
    scales = {index for index, _, is_scale in epilogue.loads if is_scale}
    inputs = (x if i in scales else Access(x.dtype) for i, x in enumerate(epilogue.inputs))
    outputs = (Access(x.dtype) for x in epilogue.outputs)
    return replace(epilogue, inputs=tuple(inputs), outputs=tuple(outputs))


def _follows_layout(config: GemmConfig) -> bool:
    """Whether Triton may deal a step's K to the instructions in an order that follows the loads."""
    is_widened = ELEMENT_BYTES[config.a.dtype] < ELEMENT_BYTES[config.b.dtype]
    return config.a.dtype.startswith("float8") or (is_widened and config.tf32 is not None)
