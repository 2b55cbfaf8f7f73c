"""The kinds of kernel that each earn a verdict. A new kernel feature adds a row to `KINDS`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends.accuracy import tcgen05_run
from ..backends.blackwell.candidates import has_int8
from ..backends.cute import stores_by_tma
from ..problem import ROW_SUMS, Problem, Ragged
from ..problem.arch import Arch
from ..problem.epilogue.graph import Expr, Graph, Preset, Result
from ..problem.epilogue.presets import BARE, graph_of
from ..problem.formats import E4M3, E5M2, FORMATS, SCALE_BLOCK
from ..problem.plan import Choice, Split

# For a feature that a split handles with code of its own.
EVERY_SPLIT: tuple[Split | None, ...] = None, "parallel", "serial"
AFFINE = graph_of(Preset(addend=True, has_scalars=True))


class Scaling(NamedTuple):
    """How many rows of `a`, columns of `b` and values along K share a scale. None is all."""

    rows: int | None = None
    cols: int | None = None
    block: int | None = None
    dtype: torch.dtype = torch.float32

    @property
    def of_a(self) -> tuple[int | None, int | None]:
        return self.rows, self.block

    @property
    def of_b(self) -> tuple[int | None, int | None]:
        return self.block, self.cols


WHOLE_LINES = Scaling(1, 1), Scaling(), Scaling(rows=1)
BLOCKS = Scaling(1, SCALE_BLOCK, SCALE_BLOCK), Scaling(1, 1, SCALE_BLOCK)


class Kind(NamedTuple):
    """Which plans need the verdict, and how its trials differ from a plain GEMM.

    Successive trials take the members of each tuple in turn.
    """

    covers: Callable[[Problem, Choice], bool]
    dtypes: tuple[torch.dtype, ...] = torch.bfloat16, torch.float16
    b_dtypes: tuple[torch.dtype, ...] = ()  # where they are not a's
    out_dtype: torch.dtype | None = None
    scalings: tuple[Scaling, ...] = ()  # of 8-bit operands. Each serves two trials
    ragged: tuple[Ragged | None, ...] = (None,)
    is_bf16x3: bool = False  # otherwise float32 operands stand for TF32
    long_k: bool = False
    odd_out_pitch: bool = False
    graphs: tuple[Graph, ...] = (BARE,)  # relu is the one activation that is exact
    row_sums: tuple[str | None, ...] = (None,)
    splits: tuple[Split | None, ...] = (None,)
    exists_on: Callable[[Arch], bool] = lambda _: True

    @property
    def is_microscaled(self) -> bool:
        return any(scaling.dtype != torch.float32 for scaling in self.scalings)


def _split_kind(split: Split) -> Kind:
    return Kind(lambda _, choice: choice.split == split, splits=(split,))


def _relus(preset: Preset) -> tuple[Graph, ...]:
    return tuple(
        graph_of(preset._replace(activation="relu", saves_derivative=x)) for x in (True, False)
    )


def _with_reductions() -> Graph:
    results = (
        Result(()),
        Result((), torch.float32),
        Result((), None, "sum", "n"),
        Result((), None, "amax", "m"),
    )
    return Graph.of(([Expr("acc")], result) for result in results)


def _stores_from_registers(problem: Problem) -> bool:
    dtypes = {output.dtype for output in problem.epilogue.outputs}
    return problem.graph.reduces or len(dtypes) > 1 or torch.bool in dtypes


def _block_kind(covers: Callable[[Problem], object], **traits: Any) -> Kind:
    """A float32 result is rounded only once, however large the scales make it."""
    return Kind(
        lambda problem, _: bool(problem.is_fp8 and problem.block_scales and covers(problem)),
        dtypes=(E4M3,),
        b_dtypes=(E4M3, E5M2, E4M3),
        out_dtype=torch.float32,
        scalings=BLOCKS,
        long_k=True,
        **traits,
    )


def _microscaled_kind(name: str, covers: Callable[[Problem], object], **traits: Any) -> Kind:
    """Its trials are of the named format."""
    own = FORMATS[name]
    return Kind(
        lambda problem, _: problem.is_microscaled and bool(covers(problem)),
        dtypes=(own.dtype,),
        out_dtype=torch.bfloat16,
        scalings=(Scaling(1, 1, own.scale_block, own.scale_dtype),),
        long_k=True,
        graphs=(BARE, AFFINE),
    )._replace(**traits)


GATES = _relus(Preset(addend=True, gated=True, has_scalars=True))

# Every plan needs the first, so if the kernel is wholly broken, one check and one warning say so.
KINDS = {
    "plain": Kind(lambda _problem, _choice: True),
    "TF32": Kind(lambda problem, _: problem.tf32, dtypes=(torch.float32,)),
    "float32 output": Kind(
        lambda problem, _: problem.out.dtype == torch.float32 != problem.a.matrix.dtype,
        out_dtype=torch.float32,
    ),
    "direct store": Kind(lambda problem, _: not stores_by_tma(problem), odd_out_pitch=True),
    "addend": Kind(
        lambda problem, _: bool(problem.graph.scalars or problem.graph.inputs), graphs=(AFFINE,)
    ),
    "serial split-K": _split_kind("serial"),
    "parallel split-K": _split_kind("parallel"),
    "fused epilogue": Kind(
        lambda problem, _: problem.graph.preset is None or problem.graph.preset.is_fused,
        graphs=(*_relus(Preset(residual=True)), graph_of(Preset(residual=True))),
        splits=EVERY_SPLIT,
    ),
    "gated": Kind(
        lambda problem, _: problem.graph.gated,
        dtypes=(torch.bfloat16,),  # a gate times its up would overflow float16
        graphs=GATES,
        splits=EVERY_SPLIT,
    ),
    "stores from registers": Kind(
        lambda problem, _: _stores_from_registers(problem),
        graphs=(_with_reductions(),),
        splits=(None, "serial"),
    ),
    "row sums": Kind(
        lambda problem, _: problem.row_sums is not None,
        row_sums=ROW_SUMS,
        splits=EVERY_SPLIT,
    ),
    "promoted": Kind(
        lambda problem, _: tcgen05_run(problem) is not None,
        out_dtype=torch.float32,
        long_k=True,
        splits=EVERY_SPLIT,
    ),
    "float32 parts": Kind(
        lambda problem, _: problem.is_bf16x3,
        dtypes=(torch.float32,),
        is_bf16x3=True,
        splits=EVERY_SPLIT,
    ),
    "FP8": Kind(
        lambda problem, _: problem.is_fp8,
        dtypes=(E4M3, E5M2),
        b_dtypes=(E4M3, E5M2, E5M2, E4M3),
        out_dtype=torch.bfloat16,
        scalings=WHOLE_LINES,
        long_k=True,  # a step takes twice as much of it
        graphs=(AFFINE,),
        splits=EVERY_SPLIT,
    ),
    "int8": Kind(
        lambda problem, _: problem.dtype == "int8",
        dtypes=(torch.int8,),
        out_dtype=torch.int32,
        long_k=True,
        splits=EVERY_SPLIT,
        exists_on=has_int8,
    ),
    "scaled int8": Kind(
        lambda problem, _: problem.dtype == "int8" and problem.a.scales is not None,
        dtypes=(torch.int8,),
        out_dtype=torch.bfloat16,
        scalings=WHOLE_LINES,
        long_k=True,
        graphs=(AFFINE,),
        splits=EVERY_SPLIT,
        exists_on=has_int8,
    ),
    "groups": Kind(
        lambda problem, _: problem.ragged in ("m", "n"),
        ragged=("m", "n", "m"),
        graphs=(BARE, AFFINE),
    ),
    "groups along K": Kind(
        lambda problem, _: problem.ragged == "k",
        dtypes=(torch.bfloat16, torch.bfloat16, E4M3),
        out_dtype=torch.bfloat16,
        scalings=(Scaling(),),
        ragged=("k",),
        long_k=True,
    ),
    "block scales": _block_kind(lambda _: True, graphs=(BARE, AFFINE), splits=EVERY_SPLIT),
    "block scales in groups": _block_kind(lambda problem: problem.ragged, ragged=("m", "n", "m")),
    "gated block scales": _block_kind(
        lambda problem: problem.graph.gated, graphs=GATES, splits=(None, "serial")
    ),
    "MXFP8": _microscaled_kind(
        "mxfp8",
        lambda problem: problem.a.format.packing == 1,
        dtypes=(E4M3, E5M2, E4M3),
        b_dtypes=(E4M3, E4M3, E5M2, E5M2),
        splits=EVERY_SPLIT,
    ),
    "MXFP4": _microscaled_kind("mxfp4", lambda x: x.dtype == "mxfp4", splits=EVERY_SPLIT),
    "NVFP4": _microscaled_kind("nvfp4", lambda x: x.dtype == "nvfp4", splits=EVERY_SPLIT),
    "microscales in groups": _microscaled_kind(
        "mxfp8", lambda problem: problem.ragged, ragged=("m", "n", "m")
    ),
    "gated microscales": _microscaled_kind(
        "mxfp8",
        lambda problem: problem.graph.gated,
        out_dtype=torch.float32,
        long_k=False,  # which would promote the sums
        graphs=GATES,
    ),
}


def kinds_of(problem: Problem, choice: Choice) -> list[str]:
    """`problem` is as the kernel sees it, after its repacks."""
    return [name for name, kind in KINDS.items() if kind.covers(problem, choice)]
