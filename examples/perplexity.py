"""A pretrained model's perplexity, before and after its weights are quantised.

python -m examples.perplexity --weights int4
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hybrid

LENGTH = 256


@torch.no_grad()
def perplexity(model: Any, rows: torch.Tensor) -> float:
    losses = (model(row[None], labels=row[None]).loss.item() for row in rows)
    return math.exp(statistics.fmean(losses))


def megabytes(model: Any) -> float:
    return float(sum(parameter.nbytes for parameter in model.parameters()) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int4", help="a format of quantize_weight")
    parser.add_argument("--rows", type=int, default=8, help=f"of {LENGTH} tokens")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32  # most CPUs are slow in bfloat16
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)

    text = topics["execmodel"] + topics["types"]  # from Python's language reference
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens, device=device).unfold(0, LENGTH, LENGTH)[: arguments.rows]

    print(f"before: perplexity {perplexity(model, rows):.2f}, {megabytes(model):.0f} MB")
    print(hybrid.convert(model, weights=arguments.weights))
    print(f"after: perplexity {perplexity(model, rows):.2f}, {megabytes(model):.0f} MB")
    print("GEMMs by back end:", hybrid.stats().calls)


if __name__ == "__main__":
    main()
