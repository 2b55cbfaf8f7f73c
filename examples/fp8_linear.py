"""The errors of `Float8Linear`, whose three GEMMs are FP8 with a scale for each block of 128.

python -m examples.fp8_linear
"""

import argparse

import torch

import hybrid


def errors(tokens: int, inputs: int, outputs: int, device: str) -> dict[str, float]:
    """Each GEMM's relative error against float64, for bfloat16 tokens and a float32 weight."""
    x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device=device, requires_grad=True)
    layer = hybrid.nn.Float8Linear(inputs, outputs, False, device, min_tokens=0)
    grad = torch.randn(tokens, outputs, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    grad_x, grad_weight = torch.autograd.grad(y, (x, layer.weight), grad)
    x, weight, grad = (tensor.detach().double() for tensor in (x, layer.weight, grad))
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
