"""`from_checkpoint`, against each format's own package. A test is skipped without its package."""

import pytest
import torch
from transformers import AwqConfig, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hybrid import QuantizedWeight

N, K = 64, 256
BF16, FP16 = torch.bfloat16, torch.float16
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def assert_reads(tensors, config, expected, ulps=0):
    weight = QuantizedWeight.from_checkpoint(tensors, config)
    tolerance = ulps * torch.finfo(expected.dtype).eps
    torch.testing.assert_close(weight.dequantize(), expected, rtol=tolerance, atol=0)
    return weight


def on_a_grid(bits, group_size, symmetric):
    """A layer that these scales and zero points quantise exactly."""
    groups, top = K // group_size, 2**bits
    scales = (2.0 ** torch.randint(-8, -3, (N, groups))).half()
    zeros = torch.full((N, groups), top // 2) if symmetric else torch.randint(0, top, (N, groups))
    steps = torch.randint(0, top, (N, groups, group_size)) - zeros[..., None]
    layer = torch.nn.Linear(K, N, bias=False, dtype=FP16)
    layer.weight.data = (steps * scales[..., None]).view(N, K)
    return layer, scales, zeros


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"),
    [(4, 128, True), (4, 32, False), (4, -1, False), (8, 64, False)],
)
def test_gptq(bits, group_size, symmetric, layout):
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    size = K if group_size == -1 else group_size
    layer, scales, zeros = on_a_grid(bits, size, symmetric)
    settings = {"bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": False}
    theirs = TorchLinear(**settings, in_features=K, out_features=N, bias=False)
    theirs.pack_original(layer, scales, zeros, torch.arange(K, dtype=torch.int32) // size)
    if layout == "gptq":
        convert_gptq_v2_to_v1_format_module(theirs, QuantizeConfig(**settings))
    config = {"quant_method": "gptq", "checkpoint_format": layout, **settings}
    assert assert_reads(theirs.state_dict(), config, layer.weight.data).symmetric == symmetric


@pytest.mark.parametrize("group_size", [32, 128])
def test_awq(group_size):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    layer, scales, zeros = on_a_grid(4, group_size, False)
    theirs = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, False, scales.T, zeros.T)
    assert_reads(theirs.state_dict(), AwqConfig(4, group_size), layer.weight.data)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 128},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        "NVFP4A16",
        "MXFP4A16",
    ],
    ids=str,
)
def test_compressed_tensors(settings):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if isinstance(settings, str):
        scheme = quantization.preset_name_to_scheme(settings, ["Linear"])
        layout = f"{settings[:5].lower()}-pack-quantized"
    else:
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=settings)
        layout = "pack-quantized"
    dense = torch.randn(N - 3, K, dtype=BF16)
    groups, state = dense.view(len(dense), -1, scheme.weights.group_size or K), {"weight": dense}
    if settings == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(dense.amin(), dense.amax())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    expected = compressor.decompress(stored, scheme)["weight"].to(BF16)
    # It rounds NVFP4's two scales to bfloat16 before it multiplies.
    assert_reads(stored, config.model_dump(), expected, ulps=2 * (settings == "NVFP4A16"))


def test_gpt_oss():
    blocks = torch.randint(0, 256, (3, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, N, K // 32), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=BF16).cpu().mT
    assert_reads({"down_proj_blocks": blocks, "down_proj_scales": scales}, Mxfp4Config(), expected)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quantization": {"quant_algo": "NVFP4"}},
    ],
)
def test_modelopt(config):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    theirs, scale, outer = qtensor.NVFP4QTensor.quantize(torch.randn(N, K, dtype=BF16), 16)
    expected = theirs.dequantize(BF16, scale=scale, double_scale=outer, block_sizes={-1: 16})
    tensors = {"weight": theirs._quantized_data, "weight_scale": scale, "weight_scale_2": outer}
    assert_reads(tensors, config, expected, ulps=1)  # it multiplies the two scales first


def gptq_tensors():
    return {
        "qweight": torch.zeros(K // 8, N, dtype=torch.int32),
        "qzeros": torch.full((2, N // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.ones(2, N, dtype=FP16),
        "g_idx": torch.arange(K, dtype=torch.int32) // 128,
    }


def test_the_dtype_is_the_scales_unless_another_is_asked_for():
    assert_reads(gptq_tensors(), GPTQ, torch.full((N, K), -8, dtype=FP16))
    assert QuantizedWeight.from_checkpoint(gptq_tensors(), GPTQ, dtype=BF16).dtype == BF16


def compressed(*groups, **settings):
    named = {str(i): {"weights": group} for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"g_idx": torch.arange(K, dtype=torch.int32) % 2}, {}, "act-order"),
        ({"g_idx": torch.zeros(K // 2, dtype=torch.int32)}, {}, "g_idx must have shape"),
        ({"g_idx": None}, {"desc_act": True}, "g_idx is missing"),
        ({"qzeros": None}, {}, "qzeros is missing"),
        ({"scales": torch.ones(N, 2, dtype=FP16)}, {}, r"scales must have shape \(2, 64\)"),
        ({"qweight": torch.zeros(K // 8, N)}, {}, "qweight must be int32"),
        ({}, {"bits": 3}, "bits must be 4 or 8"),
        ({}, {"group_size": 16}, "group_size must be"),
        ({}, {"checkpoint_format": "marlin"}, "marlin"),
        ({}, {"quant_method": "bitsandbytes"}, "quant_method must be one of"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({}, {"quant_method": "mxfp4"}, "blocks is missing"),
        ({}, {"quant_method": "modelopt", "quant_algo": "FP8"}, "not FP8"),
        ({}, compressed({"num_bits": 4}, {"num_bits": 8}), "in one way, not 2"),
        ({}, compressed({"num_bits": 8}, format="float-quantized"), "float-quantized"),
        ({}, compressed({"num_bits": 4}, transform_config={"a": 1}), "rotated"),
    ],
)
def test_what_cannot_be_read_is_named(tensors, config, message):
    with pytest.raises(ValueError, match=message):
        QuantizedWeight.from_checkpoint(gptq_tensors() | tensors, GPTQ | config)
