"""Whole models train and generate under `enable`. Without a GPU they are cut down to a toy."""

import pytest
import torch

from tests.hybrid.pytorch import expect_ours, through
from tests.support import DEVICE, HAS_GPU, runs_triton

pytestmark = runs_triton
each_model = pytest.mark.parametrize("name", ["gpt2", "llama"])
TOY = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": 67}
TOYS = {"gpt2": TOY, "llama": TOY | {"intermediate_size": 24, "head_dim": 8}}


def model_of(name, dtype):
    pytest.importorskip("transformers")
    from examples.models import build, config_of

    config = config_of(name, layers=2 if HAS_GPU else 1)
    if not HAS_GPU:
        config.update(TOYS[name] | {"num_key_value_heads": 2})
    return build(config, dtype, DEVICE)


@each_model
def test_training_tracks_torchs_loss(name):
    torchs_model, our_model = model_of(name, torch.float32), model_of(name, torch.float32)
    from examples.train import train

    size = {"steps": 50} if HAS_GPU else {"steps": 2, "batch": 1, "length": 8}
    expected = train(torchs_model, **size)
    with through("enabled"), expect_ours():
        losses = train(our_model, **size)
    assert losses == pytest.approx(expected, rel=0.02, abs=0.02)
    assert losses[-1] < 0.9 * losses[0] or not HAS_GPU


@each_model
def test_generation(name):
    model = model_of(name, torch.bfloat16)
    from examples.generate import generate
    from examples.models import sample_tokens

    prompt, new_tokens = sample_tokens(model, batch=2, length=8), 24 if HAS_GPU else 3
    with through("enabled"), expect_ours():
        text = generate(model, prompt, new_tokens, graph=HAS_GPU)

    # Random weights give near ties, so each token need only be among the best for a float32 model.
    with torch.no_grad():
        logits = model.float()(text[:, :-1]).logits[:, -new_tokens:]
    chosen = logits.gather(-1, text[:, -new_tokens:, None])[..., 0]
    assert (logits.amax(-1) - chosen <= 0.15 * logits.std(-1)).all()


def test_an_fp8_linear_layer_makes_three_gemms():
    from examples.fp8_linear import errors

    with through("direct"), expect_ours(3):
        measured = errors(tokens=131, inputs=141, outputs=21, device=DEVICE)
    # Rounding to e4m3's four significant bits costs each operand about 2.6%.
    assert len(measured) == 3
    assert all(0.02 < error < 0.05 for error in measured.values())
