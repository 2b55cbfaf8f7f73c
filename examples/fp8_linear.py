"""A linear layer whose three GEMMs are all FP8, with a scale for each block of 128 along K.

python -m examples.fp8_linear
"""

import argparse
from typing import Any

import torch
from torch import Tensor

import hybrid


class Fp8Linear(torch.autograd.Function):
    """x @ weight.T for matrices of any size. Padding and transposing are left to the library."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x8, x_scale = hybrid.quantize(x, "1x128")
        # Square blocks serve the weight and its transpose alike.
        weight8, weight_scale = hybrid.quantize(weight, "128x128")
        # The weight's gradient sums over the tokens, so there x's blocks run down its columns.
        ctx.save_for_backward(weight8, weight_scale, *hybrid.quantize(x, "128x1"))
        ctx.dtypes = x.dtype, weight.dtype
        return hybrid.scaled_mm(x8, weight8.T, x_scale, weight_scale.T, out_dtype=x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weight8, weight_scale, x8, x_scale = ctx.saved_tensors
        x_dtype, weight_dtype = ctx.dtypes
        grad8, grad_scale = hybrid.quantize(grad, "1x128")
        grad_x = hybrid.scaled_mm(grad8, weight8, grad_scale, weight_scale, out_dtype=x_dtype)
        grad8, grad_scale = hybrid.quantize(grad.T, "1x128")
        grad_weight = hybrid.scaled_mm(grad8, x8, grad_scale, x_scale, out_dtype=weight_dtype)
        return grad_x, grad_weight


def errors(tokens: int, inputs: int, outputs: int, device: str) -> dict[str, float]:
    """Each GEMM's relative error against float64, for bfloat16 tokens and a float32 weight."""
    x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.randn(outputs, inputs, device=device, requires_grad=True)
    grad = torch.randn(tokens, outputs, dtype=torch.bfloat16, device=device)
    y: Tensor = Fp8Linear.apply(x, weight)
    grad_x, grad_weight = torch.autograd.grad(y, (x, weight), grad)
    x, weight, grad = (tensor.detach().double() for tensor in (x, weight, grad))
    pairs = {
        "forward": (y.detach(), x @ weight.T),
        "input gradient": (grad_x, grad @ weight),
        "weight gradient": (grad_weight, grad.T @ x),
    }
    norm = torch.linalg.norm
    return {name: float(norm(ours - exact) / norm(exact)) for name, (ours, exact) in pairs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1001)
    parser.add_argument("--inputs", type=int, default=515)
    parser.add_argument("--outputs", type=int, default=1203)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, error in errors(**vars(parser.parse_args()), device=device).items():
        print(f"{name:>15}: relative error {error:.3f}")
    print("GEMMs by back end:", hybrid.stats().calls)


if __name__ == "__main__":
    main()
