"""A user's epilogue beside its bare GEMM and `torch.compile`: `python -m bench.epilogues`."""

import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn import functional

import hybrid
from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.cli.harness import timing

INPUT_SETS = 2  # so that a call finds little of its operands in L2


def block(acc: Tensor, bias: Tensor, gate: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    y = functional.gelu(acc + bias) * gate + residual
    return y, y.square().sum(-1)


def bare(x: Tensor, weight: Tensor, *_args: Tensor) -> tuple[Tensor]:
    return (hybrid.linear(x, weight),)


def fused(x: Tensor, weight: Tensor, *args: Tensor) -> Any:
    return hybrid.fused_matmul(x, weight.T, block, *args)


def unfused(x: Tensor, weight: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
    y, squares = block((x @ weight.T).float(), *args)
    return y.to(x.dtype), squares


def quantized(acc: Tensor) -> Any:
    return hybrid.quantize(functional.gelu(acc), "1x128")


def fused_to_fp8(x: Tensor, weight: Tensor, *_args: Tensor) -> Any:
    return hybrid.fused_matmul(x, weight.T, quantized)


def unfused_to_fp8(x: Tensor, weight: Tensor, *_args: Tensor) -> Any:
    return quantized((x @ weight.T).float())


def operands(m: int, n: int, k: int, device: torch.device) -> list[Tensor]:
    """The function's tensors, and then the gradients of its two results."""
    shapes = (m, k), (n, k), (n,), (n,), (m, n), (m, n)
    x, weight, *rest = (torch.randn(x, device=device, dtype=torch.bfloat16) for x in shapes)
    tensors = [tensor.requires_grad_() for tensor in (x, weight * k**-0.5, *rest[:-1])]
    return [*tensors, rest[-1], torch.randn(m, device=device)]


def step(function: Callable[..., Any], trains: bool, *tensors: Tensor) -> Any:
    inputs, gradients = tensors[:-2], tensors[-2:]
    with torch.set_grad_enabled(trains):
        results = function(*inputs)
    if not trains:
        return results
    return torch.autograd.grad(results, inputs, gradients[: len(results)], allow_unused=True)


def rows(sizes: tuple[int, int, int], device: torch.device) -> Iterator[list[str]]:
    sets: list[Any] = [operands(*sizes, device) for _ in range(INPUT_SETS)]
    for name, ours, torchs, trains in (
        ("forward", fused, unfused, False),
        ("forward and backward", fused, unfused, True),
        ("a GELU to FP8", fused_to_fp8, unfused_to_fp8, False),
    ):
        compiled = torch.compile(torchs, mode="max-autotune-no-cudagraphs", dynamic=False)
        calls = (functools.partial(step, each, trains) for each in (ours, bare, compiled))
        times = timing.race([timing.record(call, sets) for call in calls], timing.Schedule())
        figures = *times, times[0] / times[1], times[2] / times[0]
        yield [name, *(f"{x:.2f}" for x in figures)]


def epilogues(
    sizes: Annotated[tuple[int, int, int], typer.Argument(metavar="M N K")] = (8192, 4096, 4096),
) -> None:
    """Time a bias, a GELU, a gate, a residual and a sum of squares in one `fused_matmul`.

    The last row is a GELU whose results are FP8 with block scales.
    """
    device = the_gpu()
    columns = "pass", ">fused us", ">bare us", ">compiled us", ">cost over bare", ">speed-up"
    print(torch.cuda.get_device_name(device))
    with hybrid.options(compile="wait"):
        print_table(columns, list(rows(sizes, device)))


if __name__ == "__main__":
    run_alone(epilogues)
