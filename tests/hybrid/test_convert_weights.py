"""`convert(weights=)` and `load_quantized`, against dense models with the same values."""

import copy
import json
import weakref

import pytest
import torch
from torch import nn

import hybrid
from hybrid import QuantizedWeight
from tests.hybrid.layers import COMPILER, assert_all_near
from tests.hybrid.pytorch import expect_ours, fresh_compiler, through  # noqa: F401
from tests.hybrid.tiny_models import loss_and_gradients, tiny, tokens_of
from tests.support import DEVICE, on_gpu_but, runs_triton

pytestmark = runs_triton
BF16, CLOSE = torch.bfloat16, 2e-5
SIZES = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}


def quantised_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


def with_twin(family, dtype=torch.float32, weights="int4"):
    """A quantised model, its report, and the original with the values that the first stands for."""
    twin = tiny(family, dtype)
    model = copy.deepcopy(twin)
    report = hybrid.convert(model, weights=weights)
    for name in quantised_names(model):
        parameter = twin.get_parameter(name).requires_grad_(False)
        parameter.copy_(model.get_parameter(name).dequantize())
    return model, report, twin


@pytest.mark.parametrize(
    ("family", "weights", "count"),
    [("llama", "int4", 7), ("mixtral", "nvfp4", 6), ("gpt_oss", "mxfp4", 6), ("gpt2", "int8", 4)],
)
def test_layers_and_experts_are_quantised_and_gradients_pass_through(family, weights, count):
    model, report, twin = with_twin(family, weights=weights)
    assert len(quantised_names(model)) == count
    assert all(words in str(report) for words in (f"in {weights}", "16-bit activations"))
    assert "output layer" in report.changed["lm_head"]
    model.load_state_dict(hybrid.unflatten_weights(hybrid.flatten_weights(model.state_dict())))
    assert_all_near(loss_and_gradients(model), loss_and_gradients(twin), CLOSE)


@pytest.mark.parametrize("family", on_gpu_but(["qwen3_moe", "llama", "gpt_oss", "gpt2"]))
def test_inference_dequantises_nothing(family, monkeypatch):
    model, _, twin = with_twin(family, BF16)
    monkeypatch.setattr("hybrid.quant.weights.operators.dequantize", None)
    with through("direct"), expect_ours(), torch.no_grad():
        logits = model(tokens_of()).logits
    assert_all_near([logits], [twin.float()(tokens_of()).logits], 0.05)


@pytest.mark.parametrize("family", on_gpu_but(["llama", "gpt_oss"]))
def test_a_quantised_model_compiles_to_one_graph(family):
    model, _, _ = with_twin(family, BF16)
    compiled = torch.compile(model, fullgraph=True, backend=COMPILER)
    expected = loss_and_gradients(model, output_router_logits=False)
    assert_all_near(loss_and_gradients(compiled, output_router_logits=False), expected, 0.05)


@pytest.mark.gpu
def test_lora_trains_over_it():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, _, twin = with_twin("llama")
    assert_all_near(*(loss_and_gradients(adapted(x)) for x in (model, twin)), CLOSE)


def test_each_weight_is_freed_before_the_next_is_quantised_and_tied_ones_stay():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5)))
    model[1].weight = model[0].weight
    old, alive = [weakref.ref(layer.weight) for layer in model[2:]], []

    def asymmetric(weight):
        alive.append(sum(x() is not None for x in old))
        return hybrid.quantize_weight(weight, "int4", group_size=32, symmetric=False)

    report = hybrid.convert(model, weights=asymmetric)
    assert alive == [3, 2, 1]
    assert quantised_names(model) == {"2.weight", "3.weight", "4.weight"}
    assert report.changed["0"] == "runs hybrid.linear, unquantised as it is tied"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": "int3"}, "weights must be one of 'int4'"),
        ({"weights": True}, "weights must be one of"),
        ({"weights": "int4", "fp8": True}, "give only one"),
        ({"weights": torch.clone}, "must return a QuantizedWeight"),
        ({"weights": lambda w: hybrid.quantize_weight(w.T, "int8")}, "weight must have shape"),
    ],
)
def test_a_mistake_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hybrid.convert(nn.Linear(4, 2), **keywords)


def as_gptq(_name, weight):
    n, k = weight.shape
    words = {"qweight": (k // 8, n), "qzeros": (k // 32, n // 8)}
    tensors = {x: torch.randint(2**31, shape, dtype=torch.int32) for x, shape in words.items()}
    return tensors | {"scales": torch.rand(k // 32, n).half() / 16}


def as_mxfp4(name, weight):
    experts, k, n = weight.shape
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    return {
        f"{name}_blocks": blocks,
        f"{name}_scales": torch.randint_like(blocks[..., 0], 122, 125),
    }


def checkpoint(family, folder, change=dict, **sizes):
    """Write random codes over two files, and return the dense model that they stand for."""
    from safetensors.torch import save_file

    model, tensors = tiny(family, **SIZES, **sizes).cpu().eval(), {}
    is_oss = family == "gpt_oss"
    settings, write = ({"quant_method": "mxfp4"}, as_mxfp4) if is_oss else (GPTQ, as_gptq)
    for name, parameter in model.named_parameters():
        owner, _, last = name.rpartition(".")
        if not name.endswith("_proj" if is_oss else "_proj.weight"):
            tensors[name] = parameter.detach()
            continue
        stored = write(last, parameter)
        dense = QuantizedWeight.from_checkpoint(stored, settings, dtype=torch.float32).dequantize()
        parameter.data = dense.mT if is_oss else dense
        tensors |= {f"{owner}.{part}": x for part, x in stored.items()}
    tensors = change(tensors)
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model.to(DEVICE)


@pytest.mark.parametrize(("family", "count"), [("qwen2", 7), ("gpt_oss", 2)])
def test_a_checkpoint_loads_onto_quantised_weights(family, count, tmp_path):
    dense = checkpoint(family, tmp_path, tie_word_embeddings=family == "qwen2")
    model = hybrid.load_quantized(tmp_path, device=DEVICE, dtype=torch.float32)
    assert len(quantised_names(model)) == count
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
    assert_all_near(*([x(tokens_of()).logits] for x in (model, dense)), CLOSE)
    assert {x.dtype for x in hybrid.load_quantized(tmp_path).parameters()} == {BF16}


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [
        ("qwen3_moe", "mlp", "gate_proj up_proj down_proj"),
        ("mixtral", "block_sparse_moe", "w1 w3 w2"),
    ],
)
def test_experts_that_are_stored_one_by_one_are_stacked(family, block, names, tmp_path):
    stored = {(i, x): as_gptq("", torch.empty(32, 32)) for i in range(4) for x in names.split()}
    stored[0, names.split()[0]]["qzeros"].fill_(-0x77777778)  # every zero point is 8

    def one_by_one(tensors):
        kept = {k.replace("mlp", block): x for k, x in tensors.items() if "experts" not in k}
        owners = {
            f"model.layers.0.{block}.experts.{i}.{name}": x for (i, name), x in stored.items()
        }
        return kept | {f"{owner}.{k}": v for owner, x in owners.items() for k, v in x.items()}

    checkpoint(family, tmp_path, one_by_one, moe_intermediate_size=32)
    experts = hybrid.load_quantized(tmp_path, dtype=torch.float16).model.layers[0].mlp.experts
    expected = [QuantizedWeight.from_checkpoint(x, GPTQ).dequantize() for x in stored.values()]
    found = torch.cat([experts.gate_up_proj.dequantize(), experts.down_proj.dequantize()], 1)
    assert torch.equal(found.flatten(0, 1), torch.cat(expected))


O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks 1 parameters, such as model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm: weight must have shape \(32,\)"),
        ({f"{O_PROJ}.scales": None}, f"{O_PROJ}: .*scales"),
        ({"model.other.qweight": torch.ones(1)}, "a quantised weight, which the model lacks"),
        ({f"{O_PROJ}.bias": torch.ones(32)}, "the model's layer has none"),
        ({"model.layers.0.mlp.experts.0.w1.qweight": torch.ones(1)}, "no gated experts"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(changes, message, tmp_path):
    checkpoint(
        "llama", tmp_path, lambda x: {k: v for k, v in (x | changes).items() if v is not None}
    )
    with pytest.raises(ValueError, match=message):
        hybrid.load_quantized(tmp_path)


def test_a_checkpoint_that_is_not_quantised_is_named(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no quantization_config"):
        hybrid.load_quantized(tmp_path)
