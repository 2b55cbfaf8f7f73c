"""Other libraries and compilers, as contenders. Each enters where it is installed and applies."""

import functools
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.cli.harness import unfused
from hybrid.cli.harness.contest import Contender
from hybrid.cli.harness.samples import Operands
from hybrid.cli.harness.timing import Call, Result
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem import VECTOR_BYTES

from . import weight_peers

HOPPER = 90
INDUCTOR = "torch.compile"

QUACK_FIELDS = "tile_m", "tile_n", "cluster_m", "cluster_n", "pingpong"
QUACK_CONFIGS = (
    (128, 256, 2, 1, False),
    (256, 128, 1, 2, False),
    (256, 192, 2, 1, False),
    (128, 192, 2, 1, True),
    (128, 208, 2, 1, True),
    (128, 128, 1, 1, True),
    (64, 128, 1, 1, False),
)
QUACK_ACTIVATIONS = {
    Op(activation="relu"): "relu",
    Op(activation="gelu_tanh"): "gelu_tanh_approx",
    Op(activation="silu"): "silu",
    Op(activation="relu", gated=True): "reglu",
    Op(activation="gelu_tanh", gated=True): "geglu",
    Op(activation="silu", gated=True): "swiglu",
}
QUACK_GATED_TILE_N = 32  # must divide a gated tile's N


class Peer(NamedTuple):
    module: str
    contenders: Callable[[Shape], Iterator[Contender]]
    needs_hopper: bool = True


def _quack(shape: Shape) -> Iterator[Contender]:
    if shape.work.weight:
        yield from weight_peers.quack(shape)
        return
    work = shape.work._replace(bias=False)
    # Its `C` is added before an activation, so it is a residual only where there is none.
    activation = QUACK_ACTIVATIONS.get(work)
    has_kernel = activation or not (work._replace(residual=False).is_fused or shape.bias)
    is_dense = shape.dtype in ("bfloat16", "float16") and not shape.is_grouped
    # Its symmetric kernel is not called here, and its general one would do it an injustice.
    if shape.work.symmetric or not (has_kernel and is_dense and _is_aligned(shape)):
        return
    for config in QUACK_CONFIGS:
        tile_m, tile_n, cluster_m, cluster_n, pingpong = config
        label = f"{tile_m}x{tile_n} cluster{cluster_m}x{cluster_n}" + " pingpong" * pingpong
        if not activation:
            yield Contender("QuACK", label, functools.partial(_call_quack, config))
        elif not (work.gated and tile_n % QUACK_GATED_TILE_N):
            call = functools.partial(_call_quack_activation, config, activation)
            yield Contender("QuACK", label, call, _interleave if work.gated else None)


def _call_quack(
    config: tuple[int, ...], a: Tensor, b: Tensor, _: object, residual: Tensor | None = None
) -> Tensor:
    out, (*tiling, pingpong) = _result(a, b), config
    import_module("quack.gemm").gemm(a, b.mT, out, residual, None, *tiling, pingpong=pingpong)
    return out


def _call_quack_activation(
    config: tuple[int, ...], activation: str, a: Tensor, b: Tensor, bias: Tensor | None
) -> Tensor:
    gemm_act, tiling = import_module("quack.gemm_interface").gemm_act, _quack_config(config)
    out: Tensor = gemm_act(a, b, None, bias, activation, store_preact=False, config=tiling)[1]
    return out


@functools.cache  # QuACK knows a config that it has seen by its identity
def _quack_config(config: tuple[int, ...]) -> Any:
    fields = dict(zip(QUACK_FIELDS, config, strict=True))
    return import_module("quack.gemm_config").GemmConfig(**fields, is_dynamic_persistent=False)


def _interleave(a: Tensor, b: Tensor, bias: Tensor | None) -> Operands:
    """Each gate column beside its up column, which is the order that QuACK computes in."""
    order = torch.arange(b.shape[-1], device=b.device).view(2, -1).mT.flatten()
    return a, torch.empty_like(b).copy_(b[..., order]), None if bias is None else bias[order]


def _deep_gemm(shape: Shape) -> Iterator[Contender]:
    is_plain = not (shape.op or shape.bias)
    if is_plain and shape.dtype == "bfloat16" and shape.batch == 1 and _is_aligned(shape):
        # As in DeepGEMM's own use, the sizes that do not count tokens are compiled in.
        fixed = "mn" if shape.layout[0] == "t" else "nk"
        yield Contender("DeepGEMM", "bf16_gemm", functools.partial(_call_deep_gemm, fixed))
    is_its_fp8 = (shape.dtype, shape.op, shape.layout) == ("float8_e4m3fn", "scaled_block", "nt")
    # With 4 dividing M, the scales already lie as its kernel reads them, so it copies none.
    if is_its_fp8 and _is_aligned(shape) and not (shape.bias or shape.is_grouped or shape.m % 4):
        yield Contender("DeepGEMM", "fp8_gemm", _call_deep_gemm_fp8)


def _call_deep_gemm(fixed: str, a: Tensor, b: Tensor, _: object) -> Tensor:
    out = _result(a, b)
    # It reads each operand's layout from the strides, and takes B as (N, K).
    _deep_gemm_module().bf16_gemm_nt(a, b.mT, out, compiled_dims=fixed)
    return out


def _call_deep_gemm_fp8(*operands: Tensor) -> Tensor:
    a, b, _, _, scale_a, scale_b, _ = operands
    out = _result(a, b, torch.bfloat16)
    _deep_gemm_module().fp8_gemm_nt((a, scale_a), (b.mT, scale_b.mT), out, compiled_dims="nk")
    return out


def _deep_gemm_module() -> Any:
    deep_gemm = import_module("deep_gemm")
    deep_gemm.set_pdl(True)  # QuACK's kernels and ours overlap their launches too
    return deep_gemm


def _inductor(shape: Shape) -> Iterator[Contender]:
    work = shape.work
    if work.is_fused and not (work.a_dtype or work.saves_derivative or work.weight):
        # Where it picks cuBLAS, the product is rounded before the rest, as in eager code.
        call = functools.partial(_call_inductor, shape)
        yield Contender(INDUCTOR, "max-autotune", call, roundings=2)


def _call_inductor(shape: Shape, *operands: Tensor | None) -> Result:
    return _compiled(shape)(*operands)


@functools.lru_cache(maxsize=1)
def _compiled(shape: Shape) -> Call:
    # Every shape's expression is the same code, of which torch compiles only a few variants.
    torch.compiler.reset()
    mode = "max-autotune-no-cudagraphs"  # the harness captures the graph
    return torch.compile(unfused.expression(shape), mode=mode, fullgraph=True, dynamic=False)


PEERS = {
    "QuACK": Peer("quack", _quack),
    "DeepGEMM": Peer("deep_gemm", _deep_gemm),
    INDUCTOR: Peer("triton", _inductor, needs_hopper=False),
    "Humming": Peer("humming", weight_peers.humming, needs_hopper=False),
    "int4pack": Peer("torch", weight_peers.int4pack, needs_hopper=False),
}


def named(names: Sequence[str]) -> list[str]:
    """The peers that some names in any case mean. No names mean all."""
    wanted = {name.lower(): name for name in names}
    for word in wanted.keys() - map(str.lower, PEERS):
        raise ValueError(f"--peer must be one of {', '.join(PEERS)}, not {wanted[word]!r}")
    return [name for name in PEERS if not wanted or name.lower() in wanted]


def absent(capability: int) -> dict[str, str]:
    """Why each peer that cannot take part cannot."""
    reasons = {}
    for name, peer in PEERS.items():
        if peer.needs_hopper and capability != HOPPER:
            reasons[name] = "its configs here are for Hopper"
        elif not find_spec(peer.module):
            reasons[name] = "it is not installed"
    return reasons


def _is_aligned(shape: Shape) -> bool:
    """Whether the result has its usual dtype, and every row starts on a 16-byte boundary."""
    a_line = shape.k if shape.layout[0] == "n" else shape.m
    b_line = shape.n if shape.layout[1] == "n" else shape.k
    is_usual = not (shape.out_dtype or shape.align_a or shape.align_b)
    lines = (line * shape.operand_type.itemsize for line in (a_line, b_line))
    out_line = shape.result_cols * shape.result_type.itemsize
    return is_usual and all(line % VECTOR_BYTES == 0 for line in (*lines, out_line))


def _result(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1], dtype=dtype)
