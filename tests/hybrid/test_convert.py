"""`convert` and `register_experts`, against the models as they were."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import hybrid
from hybrid.models.known import FAMILIES
from tests.hybrid.layers import COMPILER, assert_all_near, error
from tests.hybrid.pytorch import assert_all_exact, expect_ours, fresh_compiler, through  # noqa: F401
from tests.hybrid.tiny_models import always_fp8, loss_and_gradients, tiny, tokens_of
from tests.support import DEVICE, on_gpu_but, runs_triton

pytestmark = runs_triton
BF16, CLOSE = torch.bfloat16, 2e-5
MIXTURES = "qwen3_moe", "mixtral", "gpt_oss"


def converted(model, **keywords):
    """A copy."""
    model = copy.deepcopy(model)
    hybrid.convert(model, **keywords)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_parameters_loss_and_gradients(family):
    model = tiny(family)
    expected, before = loss_and_gradients(model), model.state_dict(keep_vars=True)
    report = hybrid.convert(model)
    assert report.left == {}
    wanted = ["linear_cross_entropy", "hybrid.moe" if family in MIXTURES else "fuses its"]
    assert all(x in str(report) for x in wanted + ["rms_norm"] * (family != "gpt2"))
    assert "its own gate" not in str(report)
    assert [*map(id, model.state_dict(keep_vars=True).values())] == [*map(id, before.values())]
    assert_all_near(loss_and_gradients(model), expected, CLOSE)


@pytest.mark.parametrize("family", on_gpu_but(list(FAMILIES), 0))
def test_our_kernels_are_as_accurate_as_torchs_in_bfloat16(family):
    model = tiny(family, BF16)
    exact, torchs = loss_and_gradients(copy.deepcopy(model).float()), loss_and_gradients(model)
    with through("direct"), expect_ours():
        ours = loss_and_gradients(converted(model))
    for result, theirs, reference in zip(ours, torchs, exact, strict=True):
        assert error(result, reference) <= max(1.5 * error(theirs, reference), 2**-8)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gpt2"])
def test_autocast(family):
    model = tiny(family)
    with torch.autocast(DEVICE, BF16):
        assert_all_near(loss_and_gradients(converted(model)), loss_and_gradients(model), 0.05)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fp8_spares_the_output_layer(family):
    model = tiny(family)
    ours = always_fp8(converted(model, fp8=True))
    assert type(ours.lm_head) is hybrid.nn.Linear
    (loss, grads), (exact_loss, exact_grads) = map(loss_and_gradients, (ours, model))
    assert error(loss, exact_loss) < 0.02 < error(grads, exact_grads) < 0.25


def test_the_gate_of_fp8_layers_is_one_kernel():
    mlp, x = always_fp8(converted(tiny("llama", BF16), fp8=True)).model.layers[0].mlp, tokens_of(16)
    with through("direct"), expect_ours(3):
        y = mlp(x.to(BF16) / 32)
    inputs = x.to(BF16) / 32
    expected = mlp.down_proj(mlp.act_fn(mlp.gate_proj(inputs)) * mlp.up_proj(inputs))
    assert_all_near([y], [expected], 0.05)


def test_logits_are_missing_only_in_training_with_labels():
    model, tokens = tiny("llama"), tokens_of()
    ours, expected = converted(model), model(tokens).logits
    assert ours(tokens, labels=tokens).logits is None
    found = (
        ours(tokens).logits,
        ours(tokens, labels=tokens, return_dict=False)[1],
        ours(tokens, labels=tokens, logits_to_keep=tokens.shape[1]).logits,
        converted(model, skip="lm_head")(tokens, labels=tokens).logits,
        ours.eval()(tokens, labels=tokens).logits,
    )
    assert_all_near(found, [expected] * len(found), CLOSE)


def test_the_keywords_of_the_loss_and_the_other_outputs():
    model, tokens = tiny("mixtral"), tokens_of()
    keywords = {"num_items_in_batch": torch.tensor(29), "shift_labels": tokens.flip(1)}
    keywords |= {"ignore_index": int(tokens[0, 0]), "output_hidden_states": True}
    mask = (torch.arange(6, device=DEVICE) < 5).expand(2, 6)
    ours, theirs = (x(tokens, mask, labels=tokens, **keywords) for x in (converted(model), model))
    assert (type(ours), {*ours.keys(), "logits"}) == (type(theirs), {*theirs.keys()})
    assert_all_near(*([x.loss, x.aux_loss, *x.hidden_states] for x in (ours, theirs)), CLOSE)


def test_a_loss_function_of_the_users_own_is_kept():
    model = converted(tiny("llama"))
    model.loss_function = lambda logits, **_: logits.sum()
    outputs = model(tokens_of(), labels=tokens_of())
    assert outputs.loss == outputs.logits.sum()


@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.act_fn", "lm_head"])
def test_a_hook_that_comes_later_still_runs(name):
    models = tiny("llama"), converted(tiny("llama"))
    for model in models:
        owner = model if name == "lm_head" else model.model.layers[0]
        owner.get_submodule(name).register_forward_hook(lambda _module, _x, y: 2 * y)
    assert_all_near(*map(loss_and_gradients, models), CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gpt2"])
def test_generation(family):
    model = tiny(family, output_router_logits=False).eval()
    texts = (x.generate(tokens_of(), max_new_tokens=4) for x in (model, converted(model)))
    assert torch.equal(*texts)


def test_copies_pickles_checkpoints_and_a_second_conversion(tmp_path):
    original = tiny("qwen3_moe", mlp_only_layers=[1], num_hidden_layers=2)
    model = converted(original, fp8=True)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    again = pickle.loads(pickle.dumps(converted(model)))
    assert [*map(type, again.modules())] == [*map(type, model.modules())]
    again.gradient_checkpointing_enable()
    assert_all_near(loss_and_gradients(again), loss_and_gradients(model), CLOSE)
    model.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path).to(DEVICE)
    assert loaded.config.architectures == ["Qwen3MoeForCausalLM"]
    assert_all_exact(loaded.state_dict().values(), original.state_dict().values())


@pytest.mark.parametrize("family", on_gpu_but(["llama", "mixtral", "gpt_oss", "gpt2"], 0))
def test_a_converted_model_compiles_to_one_graph(family):
    model = tiny(family, output_router_logits=False)
    ours = converted(model)
    expected = loss_and_gradients(model), loss_and_gradients(ours)  # transformers warns only once
    compiled = torch.compile(ours, fullgraph=family != "gpt2", backend=COMPILER)
    assert_all_near(loss_and_gradients(compiled), expected[0], CLOSE)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora(family, order):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        keywords = {"init_lora_weights": False, "fan_in_fan_out": family == "gpt2"}
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **keywords)
        return peft.get_peft_model(model, config)

    ours = (
        adapted(converted(tiny(family))) if order == "before" else converted(adapted(tiny(family)))
    )
    theirs, tokens = adapted(tiny(family)), tokens_of()
    assert ours(tokens, labels=tokens).logits is None
    assert_all_near(loss_and_gradients(ours), loss_and_gradients(theirs), CLOSE)
    assert_all_near(*([x.merge_and_unload()(tokens).logits] for x in (ours, theirs)), CLOSE)


@pytest.mark.gpu
def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def train(model):
        steps = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
        arguments = TrainingArguments(tmp_path, learning_rate=0.01, save_strategy="no", **steps)
        data = [{"input_ids": row, "labels": row} for row in tokens_of().cpu()] * 2
        trainer = Trainer(model, arguments, train_dataset=data)
        return trainer.train().training_loss, trainer.predict(data).predictions.sum()

    assert train(converted(tiny("llama"))) == pytest.approx(train(tiny("llama")), rel=1e-3)


def test_timms_vit():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(8, 4, num_classes=5, embed_dim=16, depth=1, num_heads=2)
    ours, images = copy.deepcopy(model.to(DEVICE)), torch.randn(2, 3, 8, 8, device=DEVICE)
    report = hybrid.convert(ours, fp8=True)
    assert report.changed["blocks.0.mlp"] == "fuses its gelu"
    assert "without FP8" in report.changed["head"]
    results = []
    for vit in ours, model:
        grads = torch.autograd.grad((y := vit(images)).square().sum(), [*vit.parameters()])
        results.append([y, torch.cat([grad.flatten() for grad in grads])])
    assert_all_near(*results, CLOSE)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OddMLP(nn.Sequential):
    pass


def test_any_other_model_has_its_linear_layers_converted_and_the_rest_explained():
    patched = nn.Linear(4, 4)
    patched.forward = torch.neg
    layers = [
        nn.Linear(4, 4),
        nn.Linear(4, 4),
        DoubledLinear(4, 4),
        patched,
        OddMLP(nn.Linear(4, 4)),
    ]
    model = nn.ModuleDict({"body": nn.Sequential(*layers), "tail": nn.Sequential(nn.Linear(4, 4))})
    model["wide"], x = nn.Linear(4, 4).double(), torch.randn(3, 4)
    expected = model.body(x)
    assert str(hybrid.convert(model, skip=["ta*"])).splitlines() == [
        "Changed:",
        "  body.* (2)  runs hybrid.linear",
        "  body.4.0    runs hybrid.linear",
        "Left alone:",
        "  body.2  DoubledLinear may do more than a linear layer",
        "  body.3  something else has replaced its forward",
        "  body.4  OddMLP is not a class that hybrid knows",
        "  tail    it matches skip",
        "  wide    no kernel takes torch.float64",
    ]
    assert type(model.tail[0]) is nn.Linear
    assert_all_near([model.body(x)], [expected], CLOSE)


def test_an_unknown_activation_is_left_alone():
    report = hybrid.convert(tiny("llama", hidden_act="mish"))
    assert report.left == {"model.layers.0.mlp": "no epilogue has its activation, MishActivation"}


@pytest.mark.parametrize(
    ("model", "skip", "message"),
    [
        ({}, (), "model must be a torch.nn.Module"),
        (nn.Linear(2, 2), ["head"], "no module of the model is named 'head'"),
        (nn.Linear(2, 2), [nn.Linear], "skip must hold names"),
    ],
)
def test_a_mistake_is_named(model, skip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hybrid.convert(model, skip=skip)


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt_oss", {}), ("mixtral", {"hidden_act": "mish"})], ids=str
)
def test_transformers_takes_our_experts_by_name(family, changes):
    expected = loss_and_gradients(tiny(family, **changes))
    hybrid.register_experts()
    before = sum(hybrid.stats().calls.values())
    results = loss_and_gradients(tiny(family, implementation="hybrid", **changes))
    assert sum(hybrid.stats().calls.values()) >= before + 6
    assert_all_near(results, expected, CLOSE)


def test_experts_without_a_gate_and_with_a_norm():
    from transformers.integrations.moe import batched_mm_experts_forward

    from hybrid.models.experts import experts_forward

    module = tiny("mixtral").model.layers[0].mlp.experts
    module.has_gate, module.up_proj = False, nn.Parameter(module.gate_up_proj[:, :24].clone())
    arguments = module, torch.randn(2, 16).to(DEVICE), tokens_of(2) % 4, tokens_of(2) / 67
    assert_all_near([experts_forward(*arguments)], [batched_mm_experts_forward(*arguments)], CLOSE)
    module.has_post_expert_norm = True
    with pytest.raises(NotImplementedError, match="a norm of its own"):
        experts_forward(*arguments)
