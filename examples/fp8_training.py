"""Train a small Llama on real text in bfloat16 and in FP8, and compare the losses.

python -m examples.fp8_training --plot losses.svg
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig

import hybrid

from .models import build

BATCH, LENGTH, WINDOW = 8, 128, 20


def train(fp8: bool, steps: int, device: str) -> list[float]:
    """On the bytes of Python's language reference. Every run has the same weights and batches."""
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    model = build(
        LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes), torch.float32, device
    )
    if fp8:
        hybrid.convert(model, fp8=True)
        for module in model.modules():
            if isinstance(module, hybrid.nn.Float8Linear):
                module.min_tokens = 0  # layers this small would otherwise stay in 16 bits
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=steps)
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=generator)
        tokens = text[starts + torch.arange(LENGTH)]
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def plot(runs: dict[str, list[float]], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, losses), width in zip(runs.items(), (2.5, 1), strict=True):
        axes.plot(losses, label=name, linewidth=width)
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", metavar="FILE")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    runs = {name: train(name == "FP8", arguments.steps, device) for name in ("bfloat16", "FP8")}
    print(f"{'steps':>9}  {'bfloat16':>8}  {'FP8':>8}  difference")
    for start in range(0, arguments.steps, WINDOW):
        wide, narrow = (statistics.fmean(x[start : start + WINDOW]) for x in runs.values())
        span = f"{start + 1}-{min(start + WINDOW, arguments.steps)}"
        print(f"{span:>9}  {wide:8.4f}  {narrow:8.4f}  {narrow / wide - 1:+10.2%}")
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
