"""Eager programs that are far from a large GEMM, where a drop-in is most likely to be slower."""

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Step = Callable[[], object]
Randn = Callable[..., Tensor]  # (*shape) -> normal values of the cliff's dtype, on the GPU
BF16 = torch.bfloat16


class Cliff(NamedTuple):
    name: str
    make: Callable[[Randn], Step]  # called once for torch and once for us
    dtype: torch.dtype = torch.float32
    target: float = 0.95  # the least speed-up over torch that will do
    only_faster: bool = False
    is_host_bound: bool = False


def _calling(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Callable[[Randn], Step]:
    def make(randn: Randn) -> Step:
        operands = [randn(*shape) for shape in shapes]
        return lambda: function(*operands)

    return make


def _with_one(value: float) -> Callable[[Randn], Step]:
    def make(randn: Randn) -> Step:
        a, b = randn(4096, 4096), randn(4096, 4096)
        a[5, 7] = value
        return lambda: a @ b

    return make


def _mlp(like: Tensor, *widths: int) -> nn.Module:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1].to(like)


def _training(row_counts: list[int], *widths: int) -> Callable[[Randn], Step]:
    def make(randn: Randn) -> Step:
        x, rows = randn(max(row_counts), widths[0]), itertools.cycle(row_counts)
        model = _mlp(x, *widths)
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)

        def step() -> None:
            optimiser.zero_grad()
            model(x[: next(rows)]).square().mean().backward()
            optimiser.step()

        return step

    return make


def _vit(randn: Randn) -> Step:
    import transformers

    images = randn(8, 3, 224, 224)
    config: Any = transformers.ViTConfig()  # its defaults are ViT-B/16
    model = transformers.ViTModel(config).to(images).eval()
    return torch.no_grad()(lambda: model(images))


_row_dots = _calling(lambda a, b: torch.einsum("bi,bi->b", a, b), *[(100_000, 64)] * 2)
_tiny_matrices = _calling(torch.bmm, (2**20, 3, 3), (2**20, 3, 1))
# More than a run takes, and than the plan cache holds.
_NEW_ROW_COUNTS = random.Random(0).sample(range(100, 5100), 5000)
_new_row_counts = _training(_NEW_ROW_COUNTS, 37, 67, 67, 67, 7)
_small_mlp = _training([64], 784, 256, 256, 10)

CLIFFS = [
    Cliff("row-wise dot products, 100000 x 64", _row_dots),
    Cliff("row-wise dot products, 100000 x 64", _row_dots, BF16),
    Cliff("2^20 x (3 x 3) @ (3 x 1)", _tiny_matrices),
    Cliff("2^20 x (3 x 3) @ (3 x 1)", _tiny_matrices, BF16),
    Cliff("(1e6 x 3) @ (3 x 3)", _calling(torch.matmul, (10**6, 3), (3, 3))),
    Cliff("20000 x (32 x 32) @ (32 x 1)", _calling(torch.bmm, (20_000, 32, 32), (20_000, 32, 1))),
    Cliff("(8192 x 8192) @ vector", _calling(torch.matmul, (8192, 8192), (8192,))),
    Cliff("training on new row counts", _new_row_counts, target=0.9, is_host_bound=True),
    Cliff("linear to 16 outputs", _calling(nn.functional.linear, (4096, 4096), (16, 4096))),
    Cliff("4096^3 with one value of 1e8", _with_one(1e8), target=2.0),
    Cliff("4096^3 with one Inf", _with_one(torch.inf), target=0.9),
    Cliff(
        "64^3", _calling(torch.matmul, (64, 64), (64, 64)), torch.float64, 0.8, is_host_bound=True
    ),
    Cliff("training a small MLP", _small_mlp, only_faster=True, is_host_bound=True),
    Cliff("training a small MLP", _small_mlp, BF16, only_faster=True, is_host_bound=True),
    Cliff("ViT-B on 8 images", _vit, BF16, only_faster=True),
]
