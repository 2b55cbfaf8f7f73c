"""Train in bfloat16 with torch's GEMMs and then with ours, and compare the losses.

python -m examples.train --model gpt2
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import hybrid

from .models import NAMES, build, config_of, sample_tokens


def make_step(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """One step of mixed-precision training, from tokens to their loss."""
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss: Any = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return torch.detach(loss)

    return step


def train(model: Any, steps: int = 50, batch: int = 4, length: int = 256) -> list[float]:
    step = make_step(model)
    return [step(sample_tokens(model, batch, length, seed)).item() for seed in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="gpt2")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this example needs a CUDA GPU")
    config = config_of(arguments.model, arguments.layers)

    torchs = train(build(config, torch.float32), arguments.steps)
    hybrid.enable()
    ours = train(build(config, torch.float32), arguments.steps)

    print(f"{'step':>4}  {'torch':>8}  {'hybrid':>8}")
    for index, (expected, loss) in enumerate(zip(torchs, ours, strict=True), 1):
        print(f"{index:>4}  {expected:8.4f}  {loss:8.4f}")
    print("GEMMs by back end:", hybrid.stats().calls)


if __name__ == "__main__":
    main()
