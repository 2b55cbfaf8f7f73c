"""`load_quantized`: a transformers model from a checkpoint that another library has quantised."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..dispatch.problem.formats import HALF_TYPES
from ..ops.plain.subclasses import name_of
from ..quant.weights import checkpoints
from ..quant.weights.packing import Unpacked
from ..quant.weights.tensor import QuantizedWeight
from . import experts, known
from .convert import convert
from .weights import hold, stacked

INDEX = "model.safetensors.index.json"
# A layer that has one of these tensors is quantised. gpt-oss names its experts' by their suffixes.
MARKS = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}
BLOCKS, SCALES = "_blocks", "_scales"
# Most checkpoints store each expert as three layers, where the model has two stacks.
OF_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.\w+\.\w+)")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def load_quantized(
    name_or_path: str | PathLike[str],
    *,
    device: Any = None,
    dtype: torch.dtype | None = None,
    quantization_config: Any = None,
) -> Any:
    """A converted causal language model, whose quantised layers hold `QuantizedWeight`s.

    It reads what `QuantizedWeight.from_checkpoint` does, from safetensors, and needs none of the
    libraries that wrote them. No layer is ever held in 16 bits.
    """
    from transformers import AutoConfig, GenerationConfig

    folder = _folder_of(name_or_path)
    config = AutoConfig.from_pretrained(folder)
    stored = vars(config).pop("quantization_config", None)
    if (settings := quantization_config or stored) is None:
        raise ValueError(
            f"{name_or_path} has no quantization_config. Pass one, or load the model with "
            "transformers and call convert(model, weights=...)"
        )
    dtype = dtype or (config.dtype if config.dtype in HALF_TYPES else torch.bfloat16)
    model = _without_parameters(config, dtype)
    device, modules = device or torch.get_default_device(), dict(model.named_modules())
    for owner, tensors in _by_module(folder, device):
        module = modules.get(owner, modules.get(owner.replace(".block_sparse_moe.", ".mlp.")))
        load = _load_experts if any("." in name for name in tensors) else _load_module
        try:
            load(module, tensors, settings, dtype)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None
    model.tie_weights()
    if missing := [name for name, x in model.named_parameters() if x.is_meta]:
        raise ValueError(f"the checkpoint lacks {len(missing)} parameters, such as {missing[0]}")
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    convert(model.to(device))
    return model.eval()


def _folder_of(name_or_path: str | PathLike[str]) -> Path:
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return Path(
        snapshot_download(str(name_or_path), allow_patterns=patterns, ignore_patterns="*/*")
    )


def _without_parameters(config: Any, dtype: torch.dtype) -> Any:
    """Its buffers have their values, since a checkpoint does not hold those of RoPE."""
    from transformers import AutoModelForCausalLM

    def emptied(_module: Module, _name: str, x: Parameter) -> Parameter:
        return x if x.is_meta else Parameter(x.to("meta"), x.requires_grad)

    with register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _by_module(folder: Path, device: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each module's tensors by their names within it. They may lie in several files."""
    from safetensors import safe_open

    paths = sorted(folder.glob("*.safetensors"))
    if (folder / INDEX).exists():
        names = json.loads((folder / INDEX).read_text())["weight_map"].values()
        paths = [folder / name for name in dict.fromkeys(names)]
    if not paths:
        raise ValueError(f"{folder} holds no safetensors file")
    owners: dict[str, dict[str, Any]] = defaultdict(dict)
    files: list[Any] = [safe_open(path, "pt") for path in paths]
    for file in files:
        for key in file.keys():  # noqa: SIM118
            match = OF_EXPERT.fullmatch(key)
            owner, last = match.groups() if match else key.rpartition(".")[::2]
            owners[owner][last] = file, key
    for owner, places in owners.items():
        yield owner, {last: file.get_tensor(key).to(device) for last, (file, key) in places.items()}


def _load_experts(
    module: Any, tensors: dict[str, Tensor], settings: Any, dtype: torch.dtype
) -> None:
    if not experts.has_interface(module) or module.has_bias or not module.has_gate:
        raise ValueError("the model has no gated experts without biases here")
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, last = name.rpartition(".")
        layers[layer][last] = tensor

    def read(layer: str) -> Unpacked:
        if not MARKS & layers[layer].keys():
            raise ValueError(f"expert {layer} is missing, or is not quantised")
        return checkpoints.read(layers[layer], settings, dtype)

    names, count = PROJECTIONS["0.w1" in layers], len(module.down_proj)
    for stack, parts in ("gate_up_proj", names[:2]), ("down_proj", names[2:]):
        weight = stacked([read(f"{i}.{part}") for i in range(count) for part in parts], count)
        hold(module, stack, weight, module.is_transposed)


def _load_module(
    module: Any, tensors: dict[str, Tensor], settings: Any, dtype: torch.dtype
) -> None:
    """A tensor that the model has no use for, such as an activation's scale, is passed over."""
    stacks = [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]
    groups = {
        name: {x: tensors[x] for x in (name + BLOCKS, name + SCALES) if x in tensors}
        for name in stacks
    }
    groups |= {"weight": tensors} if MARKS & tensors.keys() else {}
    for name, group in groups.items():
        if not isinstance(getattr(module, name, None), Parameter):
            raise ValueError(f"it has a quantised {name}, which the model lacks")
        is_transposed = name_of(type(module)) == known.CONV1D or vars(module).get("is_transposed")
        weight = QuantizedWeight.from_checkpoint(group, settings, dtype=dtype)
        hold(module, name, weight, bool(is_transposed))
    # GPTQ writes a bias of zeros for a layer that has none.
    if groups and "bias" in tensors and module.bias is None and tensors["bias"].any():
        raise ValueError("the checkpoint has a bias, and the model's layer has none")
    for name, tensor in tensors.items():
        own = getattr(module, name, None)
        if name in groups or not isinstance(own, Tensor):
            continue
        if tensor.shape != own.shape:
            raise ValueError(
                f"{name} must have shape {tuple(own.shape)}, not {tuple(tensor.shape)}"
            )
        value = tensor.to(own.dtype)
        is_parameter = isinstance(own, Parameter)
        setattr(module, name, Parameter(value, own.requires_grad) if is_parameter else value)
