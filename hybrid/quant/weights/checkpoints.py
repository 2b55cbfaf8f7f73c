"""Reading one layer of a checkpoint that another library has quantised. No value is rounded."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...dispatch.problem.formats import E4M3, E8M0, FLOAT_TYPES
from ...dispatch.problem.weights import GROUP_SIZES, Scheme
from .packing import Unpacked, split_nibbles
from .saving import take

Tensors = Mapping[str, Tensor]
Config = Mapping[str, Any]

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight columns


def read(tensors: Tensors, config: Any, dtype: torch.dtype | None) -> Unpacked:
    if dtype not in (None, *FLOAT_TYPES):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise TypeError(f"quantization_config must be a dict, not {type(config).__name__}")
    # ModelOpt's own file has no method, and keeps its settings one level down.
    method = _word(config.get("quant_method", "modelopt" if "quantization" in config else None))
    if method not in READERS:
        raise ValueError(f"quant_method must be one of {', '.join(READERS)}, not {method!r}")
    weight = READERS[method](tensors, config)
    if dtype is None:
        return weight
    scales = weight.scales if weight.scheme.format.microscale_dtype else weight.scales.to(dtype)
    return weight._replace(dtype=dtype, scales=scales)


def _gptq(tensors: Tensors, config: Config) -> Unpacked:
    """Words run along K for the weights, and along N for the zero points."""
    layout = _word(config.get("checkpoint_format") or config.get("format") or "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's checkpoint_format must be gptq or gptq_v2, not {layout!r}")
    bits = _bits(config.get("bits"), (4, 8))
    codes = _fields(_matrix(tensors, "qweight").T, bits)
    if config.get("desc_act") or "g_idx" in tensors:  # it alone tells a K that ends within a word
        k = len(take(tensors, "g_idx", (torch.int32, torch.int64)))
        if not 0 <= codes.shape[1] - k < 32 // bits:
            raise ValueError(f"g_idx must have shape {codes.shape[1:2]}, not {(k,)}")
        codes = codes[:, :k]
    (n, k), size = codes.shape, _group_size(config.get("group_size"), codes.shape[1])
    _require_in_order(tensors, "g_idx", size or k)
    groups = -(-k // (size or k))
    zeros = take(tensors, "qzeros", torch.int32, (groups, -(-n * bits // 32)))
    if layout == "gptq":  # it subtracts one from each field, and borrows across a word's fields
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    scales = take(tensors, "scales", FLOAT_TYPES, (groups, n))
    return _integers(bits, size, codes, scales.T, _fields(zeros, bits)[:, :n].T)


def _awq(tensors: Tensors, config: Config) -> Unpacked:
    """Words run along N, in an order of their own."""
    layout = _word(config.get("version") or config.get("format") or "gemm")
    if layout != "gemm":
        raise ValueError(f"AWQ's version must be gemm, not {layout!r}")
    _bits(config.get("bits", config.get("w_bit")), (4,))

    def columns(words: Tensor) -> Tensor:
        return torch.unflatten(_fields(words, 4), -1, (-1, 8))[..., AWQ_NIBBLES].flatten(-2).T

    codes = columns(_matrix(tensors, "qweight"))
    n, k = codes.shape
    size = _group_size(config.get("group_size", config.get("q_group_size")), k)
    groups = -(-k // (size or k))
    zeros = columns(take(tensors, "qzeros", torch.int32, (groups, n // 8)))
    return _integers(4, size, codes, take(tensors, "scales", FLOAT_TYPES, (groups, n)).T, zeros)


def _compressed_tensors(tensors: Tensors, config: Config) -> Unpacked:
    layout, settings = _settings_of_weights(config)
    if layout == "nvfp4-pack-quantized":
        divisor = take(tensors, "weight_global_scale", FLOAT_TYPES).float()
        return _nvfp4(tensors, "weight_packed", divisor.reciprocal())
    if layout == "mxfp4-pack-quantized":
        codes = split_nibbles(_matrix(tensors, "weight_packed", torch.uint8))
        return _fp4("mxfp4", codes, tensors, "weight_scale")
    if layout != "pack-quantized":
        raise ValueError(
            "compressed-tensors' format must be pack-quantized, nvfp4-pack-quantized or "
            f"mxfp4-pack-quantized, not {layout!r}"
        )
    bits, strategy = _bits(settings.get("num_bits"), (4, 8)), _word(settings.get("strategy"))
    if strategy not in ("group", "channel"):
        raise ValueError(f"the weights' strategy must be group or channel, not {strategy!r}")
    n, k = take(tensors, "weight_shape", (torch.int32, torch.int64), (2,)).tolist()
    size = _group_size(settings.get("group_size") if strategy == "group" else -1, k)
    _require_in_order(tensors, "weight_g_idx", size or k)
    groups, zeros = -(-k // (size or k)), None
    words = take(tensors, "weight_packed", torch.int32, (n, -(-k * bits // 32)))
    if not settings.get("symmetric", True):  # these words run along N
        points = take(tensors, "weight_zero_point", torch.int32, (-(-n * bits // 32), groups))
        zeros = _fields(points.T, bits)[:, :n].T
    scales = take(tensors, "weight_scale", FLOAT_TYPES, (n, groups))
    return _integers(bits, size, _fields(words, bits)[:, :k], scales, zeros)


def _gpt_oss(tensors: Tensors, _config: Config) -> Unpacked:
    names = [name for name in tensors if name.endswith("blocks")]
    if len(names) > 1:
        raise ValueError(f"tensors must hold one projection, not {' and '.join(names)}")
    name = names[0] if names else "blocks"
    blocks = take(tensors, name, torch.uint8)
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != 16 or not blocks.numel():
        raise ValueError(f"{name} must have shape (E, N, K / 32, 16), not {tuple(blocks.shape)}")
    codes = split_nibbles(blocks.flatten(-2))
    return _fp4("mxfp4", codes, tensors, name.removesuffix("blocks") + "scales")


def _modelopt(tensors: Tensors, config: Config) -> Unpacked:
    algorithm = str(config.get("quantization", config).get("quant_algo"))
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"ModelOpt's quant_algo must be NVFP4 or W4A16_NVFP4, not {algorithm}")
    if "pre_quant_scale" in tensors:
        raise ValueError("pre_quant_scale scales the activations, which a weight cannot do")
    return _nvfp4(tensors, "weight", take(tensors, "weight_scale_2", FLOAT_TYPES).float())


READERS: dict[str, Callable[[Tensors, Config], Unpacked]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _gpt_oss,
    "modelopt": _modelopt,
}


def _integers(
    bits: int, group_size: int | None, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Unpacked:
    """Zero points that are all the middle code are not kept."""
    if zeros is not None and not zeros.is_meta and bool((zeros == 2 ** (bits - 1)).all()):
        zeros = None
    scheme = Scheme.of(f"{'' if zeros is None else 'u'}int{bits}", group_size)
    return Unpacked(scheme, scales.dtype, codes, scales, zeros)


def _fp4(word: str, codes: Tensor, tensors: Tensors, name: str) -> Unpacked:
    scheme = Scheme.of(word)
    shape = *codes.shape[:-1], scheme.groups(codes.shape[-1])
    scales = take(tensors, name, E4M3 if scheme.has_row_scales else (torch.uint8, E8M0), shape)
    return Unpacked(scheme, torch.bfloat16, codes, scales.view(torch.uint8))


def _nvfp4(tensors: Tensors, name: str, factors: Tensor) -> Unpacked:
    codes = split_nibbles(_matrix(tensors, name, torch.uint8))
    if factors.numel() not in (1, len(codes)):  # merged projections may have one for each row
        raise ValueError(
            f"the global scale must have 1 or {len(codes)} values, not {factors.numel()}"
        )
    weight = _fp4("nvfp4", codes, tensors, "weight_scale")
    return weight._replace(row_scales=factors.reshape(-1).expand(len(codes)))


def _settings_of_weights(config: Config) -> tuple[str, Config]:
    """The format and the settings, on which all of the config's groups must agree."""
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparsity_config: sparse weights cannot be read")
    if config.get("transform_config"):
        raise ValueError("transform_config: rotated weights need their activations rotated too")
    found = {}
    for group in (config.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            layout = _word(group.get("format") or config.get("format"))
            keys = "num_bits", "strategy", "group_size", "symmetric"
            found[json.dumps([layout, *map(weights.get, keys)], default=str)] = layout, weights
    if len(found) != 1:
        raise ValueError(
            f"config_groups must quantise weights in one way, not {len(found)}. Pass a config "
            "that has only this layer's group"
        )
    return next(iter(found.values()))


def _matrix(tensors: Tensors, name: str, dtype: torch.dtype = torch.int32) -> Tensor:
    found = take(tensors, name, dtype)
    if found.ndim != 2 or not found.numel():
        raise ValueError(f"{name} must be a matrix, not of shape {tuple(found.shape)}")
    return found


def _fields(words: Tensor, bits: int) -> Tensor:
    """Those of int32 words along the last dimension, from the low bits up."""
    in_bytes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return split_nibbles(in_bytes) if bits == 4 else in_bytes


def _bits(bits: Any, allowed: tuple[int, ...]) -> int:
    if bits not in allowed:
        raise ValueError(f"bits must be {' or '.join(map(str, allowed))}, not {bits!r}")
    return int(bits)


def _group_size(size: Any, k: int) -> int | None:
    if size in GROUP_SIZES:
        return int(size)
    if size == -1 or (isinstance(size, int) and size >= k):
        return None
    raise ValueError(f"group_size must be 32, 64, 128 or a whole row, not {size!r}")


def _require_in_order(tensors: Tensors, name: str, size: int) -> None:
    groups = tensors.get(name)
    if groups is None or groups.is_meta:
        return
    if (groups != torch.arange(len(groups), device=groups.device) // size).any():
        raise ValueError(
            f"{name} shows act-order (desc_act), in which a group's values are not neighbours. "
            "Use a checkpoint without it, or one with static groups"
        )


def _word(value: Any) -> str:
    """Libraries keep these as enums."""
    return str(getattr(value, "value", value)).lower()
