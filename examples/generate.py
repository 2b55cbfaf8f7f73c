"""Greedy generation, with each token's step replayed from a CUDA graph.

python -m examples.generate --model llama
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from transformers import StaticCache

import hybrid

from .models import NAMES, build, config_of, sample_tokens


class Decoder:
    """All that changes from one token to the next lives in tensors, so a graph can replay it."""

    def __init__(self, model: Any, prompt: torch.Tensor, new_tokens: int) -> None:
        batch, length = prompt.shape
        self.model = model.eval()
        self.cache = StaticCache(config=model.config, max_cache_len=length + new_tokens)
        self.places = torch.arange(length + new_tokens, device=prompt.device)
        self.text = torch.cat([prompt, prompt.new_zeros(batch, new_tokens)], dim=1)
        self.position = self.places[length : length + 1].clone()  # of the newest token
        self._predict(prompt, self.places[:length])

    def step(self) -> None:
        tokens, positions = self.text.index_select(1, self.position), self.position.clone()
        self.position += 1
        self._predict(tokens, positions)

    @torch.no_grad()
    def _predict(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        visible = self.places <= positions[:, None]
        logits = self.model(
            tokens,
            attention_mask=visible.expand(len(tokens), 1, -1, -1),
            position_ids=positions[None],
            past_key_values=self.cache,
            logits_to_keep=1,
        ).logits
        self.text.index_copy_(1, self.position, logits.argmax(-1))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Takes one step, as the warm-up that torch's libraries need, and records another."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def generate(model: Any, prompt: torch.Tensor, new_tokens: int, graph: bool = True) -> torch.Tensor:
    decoder = Decoder(model, prompt, new_tokens)
    step, remaining = decoder.step, new_tokens - 1
    if graph and remaining:
        step, remaining = captured(step), remaining - 1
    for _ in range(remaining):
        step()
    return decoder.text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="llama")
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this example needs a CUDA GPU")
    model = build(config_of(arguments.model, arguments.layers), torch.bfloat16)

    hybrid.enable()
    text = generate(model, sample_tokens(model, batch=2, length=16), new_tokens=16)

    for row in text.tolist():
        print(*row)
    print("GEMMs by back end, replays aside:", hybrid.stats().calls)


if __name__ == "__main__":
    main()
