"""The benchmark's cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybrid.cli.harness.draw import Case as Case
from hybrid.cli.shapes import REQUIRED, shape_in
from hybrid.cli.spreadsheet import Sheet
from hybrid.dispatch.planning.shape import Shape

CASES_FILE = Path(__file__).with_name("cases.csv")

SUSTAINED = Case("sustained", Shape(8192, 8192, 8192), "seconds of continuous load")
PRENORM = [
    Case("prenorm", Shape(8192, 24, 28672, dtype=dtype, op="reduce_sumsq_of_bfloat16"), note)
    for dtype, note in [("tf32", "HC-prenorm, TF32 allowed"), ("float32", "HC-prenorm")]
]
ODD_FP8 = [
    Case("fp8_odd", Shape(4095, 4097, 4099, dtype="float8_e4m3fn", layout="nt", op=op), "all odd")
    for op in ("scaled_row", "scaled_block")
]
SYMMETRIC = [
    Case("symmetric", Shape(m, m, k, batch, dtype, layout, op="symmetric"), note)
    for m, k, batch, dtype, layout, note in [
        (4096, 14336, 1, "bfloat16", "nt", "Muon on Llama-3-8B down"),
        (768, 3072, 12, "bfloat16", "nt", "Muon on GPT-2's twelve layers at once"),
        (1024, 16384, 1, "float32", "tn", "covariance"),
    ]
]
LLAMA_WEIGHTS = (6144, 4096, "q, k and v"), (28672, 4096, "gate and up"), (4096, 14336, "down")
WEIGHTS = [
    Case(f"weights_{word[:5].rstrip('_')}", Shape(m, n, k, layout="nt", op=f"weights_{word}"), note)
    for word in ("int4_g128", "mxfp4")
    for n, k, note in LLAMA_WEIGHTS
    for m in (1, 16, 64, 256, 4096)
] + [
    Case(
        "weights_experts",
        Shape(m, 1536, 2048, 128, layout="nt", op="grouped_weights_int4_g128"),
        note,
    )
    for m, note in ((512, "Qwen3-30B decode"), (32768, "Qwen3-30B prefill"))
]
MICROSCALED = [
    Case("microscaled", Shape(m, 4096, 4096, dtype=dtype, layout="nt", op="scaled_swizzled"), dtype)
    for dtype in ("mxfp8", "mxfp4", "nvfp4")
    for m in (16, 4096)
]


def load(path: Path = CASES_FILE, groups: Sequence[str] = ()) -> list[Case]:
    """The cases of some groups, or of all."""
    sheet = Sheet.read(path, ("group", *REQUIRED))
    cases = [
        Case(sheet.get(row, "group"), _as_torchs(shape_in(sheet, row)), sheet.get(row, "note"))
        for row in sheet.records()
    ]
    if groups or path == CASES_FILE:
        cases += *SYMMETRIC, *ODD_FP8, *PRENORM
    if groups:  # these have another baseline, or on most GPUs none
        cases += *WEIGHTS, *MICROSCALED
    return in_groups(cases, groups)


def in_groups(cases: Sequence[Case], groups: Sequence[str]) -> list[Case]:
    """With no group named, all of them."""
    known = list(dict.fromkeys(case.group for case in (*cases, SUSTAINED)))
    for group in groups:
        if group not in known:
            raise ValueError(f"--group must be one of {', '.join(known)}, not {group!r}")
    return [case for case in cases if not groups or case.group in groups]


def _as_torchs(shape: Shape) -> Shape:
    """torch fuses only the tanh form of GELU with a bias, so every contender computes that."""
    return replace(shape, op="gelu_tanh") if shape.bias and shape.op == "gelu" else shape
