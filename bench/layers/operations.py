"""`quantize`, the loss and the experts, with their peers."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import hybrid
from hybrid.quant.layouts import quantize_both

from .contest import Case, Contenders, Step, differentiated

INPUT_SETS = 3  # which together are larger than L2
FEW_TOKENS = 64  # up to which the experts are bound by reading their weights
LIGER_CUTE = (
    "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90:"
    "LigerFusedLinearCrossEntropySM90Function.apply"
)
LOSS_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "QuACK": ("quack.linear_cross_entropy:chunked_linear_cross_entropy", {"tuned": False}),
    "Liger, CuTe": (LIGER_CUTE, {}),
    "Liger, Triton": ("liger_kernel.transformers.functional:liger_fused_linear_cross_entropy", {}),
    "Cut Cross-Entropy": ("cut_cross_entropy:linear_cross_entropy", {}),
}

SONIC_MODULES = "", ".forward", ".backward"
SONIC_PRODUCTS = "gemm", "gemm_gated", "gemm_dgated"


def leaf(device: torch.device, *shape: int, std: float = 1.0) -> Tensor:
    return (std * torch.randn(shape, device=device, dtype=torch.bfloat16)).requires_grad_()


def quantizing(device: torch.device, rows: int, columns: int) -> Contenders:
    """A step goes through all the inputs."""
    inputs = [leaf(device, rows, columns).detach() for _ in range(INPUT_SETS)]

    def over_inputs(function: Callable[[Tensor], Any]) -> Callable[[], Step]:
        return lambda: lambda: [function(x)[0] for x in inputs]

    contenders = {"a copy": over_inputs(lambda x: [x.clone()])}
    for scaling in "row", "1x128", "128x1", "128x128", "tensor":
        function = functools.partial(hybrid.quantize, scaling=scaling)
        contenders[f"hybrid, {scaling}"] = over_inputs(function)
    return contenders | {"hybrid, both layouts": over_inputs(lambda x: quantize_both(x, False)[1])}


def torch_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def loss(
    device: torch.device, tokens: int, width: int, classes: int, holds: bool = True
) -> Contenders:
    """Without `holds`, there is no room for those that hold all the logits."""
    x, weight = leaf(device, tokens, width), leaf(device, classes, width, std=width**-0.5)
    target = torch.randint(classes, (tokens,), device=device)

    def step(function: Callable[..., Tensor], **keywords: Any) -> Step:
        return differentiated(lambda: function(x, weight, target, **keywords), (x, weight))

    def peer(path: str, keywords: dict[str, Any]) -> Callable[[], Step]:
        return lambda: step(pkgutil.resolve_name(path), **keywords)

    torchs: Contenders = {
        "torch": lambda: step(torch_loss),
        "torch.compile": lambda: step(torch.compile(torch_loss, dynamic=False)),
    }
    peers = {name: peer(*way) for name, way in LOSS_PEERS.items() if holds or name == "QuACK"}
    return (torchs if holds else {}) | {"hybrid": lambda: step(hybrid.linear_cross_entropy)} | peers


def torch_moe(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    experts, slots = index.flatten().sort()
    numbers = torch.arange(len(down), device=x.device)
    offs = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = x[slots // index.shape[1]]
    gate, up = functional.grouped_mm(rows, gate_up.mT, offs=offs).chunk(2, -1)
    rows = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=offs)
    return (rows[slots.argsort()].view(*index.shape, -1) * weights[..., None]).sum(1)


def sonic_moe(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    function = pkgutil.resolve_name("sonicmoe.functional:moe_general_routing_inputs")
    swiglu = pkgutil.resolve_name("sonicmoe.enums:ActivationType.SWIGLU")
    tokens = torch.arange(index.numel(), dtype=torch.int32, device=x.device) // index.shape[1]
    routing = weights.flatten(), tokens, index.flatten().int()
    layers = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    settings = len(down), torch.cuda.current_stream().cuda_stream, swiglu
    out: Tensor = function(x, *routing, *layers, *settings, not torch.is_grad_enabled(), True)[0]
    return out


def sonic_tuning(step: Step, tuned: bool) -> Step:
    """It tunes QuACK's products for 90 s a shape, and has no argument to say otherwise."""
    quack = vars(pkgutil.resolve_name("quack.gemm_interface"))
    products = {x: functools.partial(quack[x], tuned=tuned) for x in SONIC_PRODUCTS}
    modules = [vars(pkgutil.resolve_name(f"sonicmoe.functional{x}")) for x in SONIC_MODULES]

    def with_products() -> Sequence[Tensor]:
        for names in modules:
            names.update(products)
        return step()

    return with_products


def experts(device: torch.device, sizes: Sequence[int], trains: bool) -> Contenders:
    tokens, width, inner, top_k, count = sizes
    x, grad = leaf(device, tokens, width), leaf(device, tokens, width).detach()
    gate_up = leaf(device, count, 2 * inner, width, std=width**-0.5)
    down = leaf(device, count, width, inner, std=inner**-0.5)
    scores, index = torch.randn(tokens, count, device=device).topk(top_k)
    weights = scores.softmax(-1).to(x.dtype).requires_grad_()

    def step(function: Callable[..., Tensor]) -> Step:
        forward = functools.partial(function, x, gate_up, down, index, weights)
        if trains:
            return differentiated(forward, (x, gate_up, down, weights), grad)
        return torch.no_grad()(lambda: [forward()])

    contenders: Contenders = {
        "torch": lambda: step(torch_moe),
        "hybrid": lambda: step(hybrid.moe),
        "SonicMoE, untuned": lambda: sonic_tuning(step(sonic_moe), False),
        "SonicMoE, tuned": lambda: sonic_tuning(step(sonic_moe), True),
    }

    def with_int4() -> Step:
        """Its error includes the rounding of the weights."""
        packed = [
            hybrid.quantize_weight(w.detach(), "int4", group_size=128) for w in (gate_up, down)
        ]
        return step(
            lambda x, _gate_up, _down, *routing: hybrid.moe(x, packed[0], packed[1], *routing)
        )

    return (
        contenders | {"hybrid, int4": with_int4}
        if tokens <= FEW_TOKENS and not trains
        else contenders
    )


def _experts(sizes: tuple[int, ...], trains: bool, target: str) -> Case:
    name = "{} x {} x {}, {} of {}".format(*sizes) + ", with backward" * trains
    return Case(name, experts, (sizes, trains), target)


QUANTIZE = [
    Case(
        f"{INPUT_SETS} times 8192 x 4096",
        quantizing,
        (8192, 4096),
        "rows and blocks: 1.00",
        in_graph=True,
        compares=False,
    )
]
LOSS = [
    *(
        Case("{} x {} x {}".format(*sizes), loss, sizes, "no peer is faster")
        for sizes in ((8192, 4096, 128256), (8192, 1024, 151936), (16384, 768, 50257))
    ),
    Case("65536 x 4096 x 128256", loss, (65536, 4096, 128256, False), "3.5 GB of scratch"),
]
EXPERTS = [
    *(_experts((8192, 2048, 768, 8, 128), x, "1.7, and SonicMoE") for x in (False, True)),
    _experts((64, 2048, 768, 8, 128), False, "1.2; int4: 2.5"),
    *(_experts((4096, 4096, 14336, 2, 8), x, "1.1") for x in (False, True)),
]
