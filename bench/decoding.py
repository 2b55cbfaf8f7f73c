"""Llama 3 8B's decoding, in bfloat16 and with quantised weights: `python -m bench.decoding`."""

from typing import Annotated, Any

import torch
import typer
from transformers import LlamaConfig

import hybrid
from examples.generate import Decoder
from examples.models import build, sample_tokens
from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.cli.harness import timing

from .layers.models import LAYERS_OF_8B

PROMPT_LENGTH, NEW_TOKENS = 128, 32  # one for each round of the timing, and some to spare


def stored_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def decoding(
    weights: Annotated[str, typer.Option(help="A format of `quantize_weight`.")] = "int4",
    layers: Annotated[int, typer.Option(min=1)] = 32,
) -> None:
    """Time one sequence's step under a CUDA graph. The model has random weights."""
    print(torch.cuda.get_device_name(the_gpu()))
    sizes: dict[str, Any] = LAYERS_OF_8B | {"num_hidden_layers": layers}
    names = "torch", "converted", f"converted, {weights}"
    models = [build(LlamaConfig(**sizes), torch.bfloat16) for _ in names]
    hybrid.convert(models[1])
    hybrid.convert(models[2], weights=weights)

    no_operands: list[Any] = [()]
    with hybrid.options(compile="wait"):
        prompt = sample_tokens(models[0], 1, PROMPT_LENGTH)
        decoders: list[Any] = [Decoder(model, prompt, NEW_TOKENS) for model in models]
        times = timing.race(
            [timing.record(x.step, no_operands, graph_us=0) for x in decoders], timing.Schedule()
        )
    gigabytes = [stored_bytes(model.model.layers) / 1e9 for model in models]
    print_table(
        ("", ">ms a token", ">speed-up", ">GB of the layers"),
        (
            (name, f"{us / 1000:.3f}", f"{times[0] / us:.2f}", f"{size:.2f}")
            for name, us, size in zip(names, times, gigabytes, strict=True)
        ),
    )


if __name__ == "__main__":
    run_alone(decoding)
