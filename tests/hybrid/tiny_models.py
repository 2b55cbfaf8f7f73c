"""transformers' models, at toy sizes and with random weights."""

import pytest
import torch

from tests.support import DEVICE

VOCABULARY = 67
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
EXTRAS = {
    "llama": {"mlp_bias": True},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **ROUTER},
    "mixtral": {"num_local_experts": 4, **ROUTER},
    "gpt_oss": {"num_local_experts": 4, **ROUTER},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def tiny(family, dtype=torch.float32, implementation="eager", **changes):
    """Norms and biases are random too, as their usual ones and zeros would hide mistakes."""
    transformers = pytest.importorskip("transformers")
    kind = "gemma3_text" if family == "gemma3" else family
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXTRAS.get(family, {}) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE, dtype).train()


def always_fp8(model):
    for module in model.modules():
        if hasattr(module, "min_tokens"):
            module.min_tokens = 0
    return model


def tokens_of(length=6):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, VOCABULARY, (2, length), generator=generator).to(DEVICE)


def loss_and_gradients(model, tokens=None, **keywords):
    """The gradients come as one vector, since some are zero but for their rounding."""
    tokens = tokens_of() if tokens is None else tokens
    labels = tokens.clone()
    labels[0, :2] = -100
    loss = model(tokens, labels=labels, use_cache=False, **keywords).loss
    trained = [x for x in model.parameters() if x.requires_grad]
    return loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])
