"""Other GEMM libraries, as contenders. Each is used only where it is installed and applies."""

import functools
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.dispatch.health import summary
from hybrid.dispatch.shape import Shape
from hybrid.harness.contest import Contender

REHEARSAL_LIMIT_S = 120
HOPPER = 90

# (tile M, tile N, cluster M, cluster N, ping-pong)
QUACK_CONFIGS = (
    (128, 256, 2, 1, False),
    (256, 128, 1, 2, False),
    (256, 192, 2, 1, False),
    (128, 192, 2, 1, True),
    (128, 208, 2, 1, True),
    (128, 128, 1, 1, True),
    (64, 128, 1, 1, False),
)


class Peer(NamedTuple):
    module: str
    contenders: Callable[[Shape], Iterator[Contender]]


def _quack(shape: Shape) -> Iterator[Contender]:
    if shape.dtype in ("bfloat16", "float16") and _is_plain_and_aligned(shape):
        for tile_m, tile_n, cluster_m, cluster_n, pingpong in QUACK_CONFIGS:
            label = f"{tile_m}x{tile_n} cluster{cluster_m}x{cluster_n}" + " pingpong" * pingpong
            call = functools.partial(_call_quack, (tile_m, tile_n, cluster_m, cluster_n), pingpong)
            yield Contender("QuACK", label, call)


def _call_quack(tiling: tuple[int, ...], pingpong: bool, a: Tensor, b: Tensor, _: object) -> Tensor:
    out = _result(a, b)
    import_module("quack.gemm").gemm(a, b.mT, out, None, None, *tiling, pingpong=pingpong)
    return out


def _deep_gemm(shape: Shape) -> Iterator[Contender]:
    if shape.dtype == "bfloat16" and shape.batch == 1 and _is_plain_and_aligned(shape):
        # As in DeepGEMM's own use, the sizes that do not count tokens are compiled in.
        fixed = "mn" if shape.layout[0] == "t" else "nk"
        yield Contender("DeepGEMM", "bf16_gemm", functools.partial(_call_deep_gemm, fixed))


def _call_deep_gemm(fixed: str, a: Tensor, b: Tensor, _: object) -> Tensor:
    out, deep_gemm = _result(a, b), import_module("deep_gemm")
    deep_gemm.set_pdl(True)  # QuACK's kernels and ours overlap their launches too
    # It reads each operand's layout from the strides, and takes B as (N, K).
    deep_gemm.bf16_gemm_nt(a, b.mT, out, compiled_dims=fixed)
    return out


PEERS = {"QuACK": Peer("quack", _quack), "DeepGEMM": Peer("deep_gemm", _deep_gemm)}


def absent(capability: int) -> dict[str, str]:
    """Why each peer that cannot take part cannot."""
    if capability != HOPPER:
        return dict.fromkeys(PEERS, "its configs here are for Hopper")
    return {name: "it is not installed" for name, p in PEERS.items() if not find_spec(p.module)}


class Rehearsal(NamedTuple):
    shape: Shape
    contender: Contender
    run: Future[str | None]

    @property
    def fault(self) -> str | None:
        error = self.run.exception()
        return summary(error) if error else self.run.result()


def rehearse(pool: Executor, names: Sequence[str], shapes: Sequence[Shape]) -> list[Rehearsal]:
    """Run each contender once in a worker. That compiles it, and keeps its crashes from us."""
    entries = [(s, c) for name in names for s in shapes for c in PEERS[name].contenders(s)]
    seen: Counter[object] = Counter()

    def turn(entry: tuple[Shape, Contender]) -> int:
        shape, contender = entry
        kernel = contender.kernel, shape.dtype, shape.layout, shape.batch > 1
        seen[kernel] += 1
        return seen[kernel]

    # A repeat of a kernel goes late, as its worker would only wait for the first one's compile.
    entries.sort(key=turn)
    return [Rehearsal(s, c, pool.submit(_run_once, s, c)) for s, c in entries]


def _run_once(shape: Shape, contender: Contender) -> str | None:
    signal.alarm(REHEARSAL_LIMIT_S)  # ends the worker, and so a hang
    try:
        contender.call(*shape.tensors("cuda"))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except Exception as error:
        return summary(error)
    finally:
        signal.alarm(0)
    return None


def _is_plain_and_aligned(shape: Shape) -> bool:
    """Both peers need every row to start on a 16-byte boundary."""
    a_line = shape.k if shape.layout[0] == "n" else shape.m
    b_line = shape.n if shape.layout[1] == "n" else shape.k
    is_plain = shape == Shape(shape.m, shape.n, shape.k, shape.batch, shape.dtype, shape.layout)
    return is_plain and all(line % 8 == 0 for line in (a_line, b_line, shape.n))


def _result(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])
