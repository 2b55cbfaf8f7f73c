"""One of two ranks, run as `python -m tests.hybrid.ranks RANK STORE`. Prints each check's outcome.

Two ranks on one GPU use gloo, which gathers few kinds of CUDA tensor, so shards are compared
where they lie.
"""

import functools
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hybrid
from tests.hybrid.pytorch import TORCH, WAYS, expect_ours, small, through
from tests.hybrid.tiny_models import always_fp8, tiny, tokens_of
from tests.support import DEVICE, assert_exact

RANKS = 2


class Linear(torch.nn.Linear):
    def __init__(self, functions, inputs, outputs):
        super().__init__(inputs, outputs, device=DEVICE)
        self.linear = functions.linear
        self.weight.data, self.bias.data = small(outputs, inputs).float(), small(outputs).float()

    def forward(self, x):
        return self.linear(x, self.weight, self.bias)


def network(functions):
    torch.manual_seed(0)
    return torch.nn.Sequential(Linear(functions, 16, 32), Linear(functions, 32, 16))


def assert_local_exact(result, reference, mesh):
    if isinstance(result, DTensor):
        if result.placements[0].is_partial():
            result = result.redistribute(mesh, [Replicate()])
        reference = distribute_tensor(reference, mesh, result.placements, src_data_rank=None)
        result, reference = result.to_local(), reference.to_local()
    assert_exact(result + 0, reference + 0)  # the sum waits for a collective


def check_training(parallelise, splits_batch, way, mesh):
    torch.manual_seed(1)
    x, cotangent = small(RANKS, 8, 16).float(), small(RANKS, 8, 16).float()
    own = mesh.get_rank() if splits_batch else slice(None)
    reference = network(TORCH).double()
    expected = reference(x.double())
    expected.backward(cotangent.double() / (RANKS if splits_batch else 1))
    with through(way) as functions, expect_ours(5):
        model = parallelise(network(functions), mesh)
        result = model(x[own])
        result.backward(cotangent[own])
    assert_local_exact(result, expected[own].detach(), mesh)
    for parameter, whole in zip(model.parameters(), reference.parameters(), strict=True):
        assert_local_exact(parameter.grad, whole.grad, mesh)


def ddp(model, _mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp2(model, mesh):
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    return parallelize_module(model, mesh, styles, src_data_rank=None)


def check_compiled_shards(way, mesh):
    torch.manual_seed(2)
    a, b = small(8, 64).float(), small(64, 8).float()
    shards = [
        distribute_tensor(x, mesh, [Shard(1 - i)], src_data_rank=None) for i, x in [(0, a), (1, b)]
    ]
    with through(way) as functions, expect_ours(1):
        result = torch.compile(lambda *x: functions.mm(*x), fullgraph=True, backend="eager")(
            *shards
        )
    assert_local_exact(result, a.double() @ b.double(), mesh)


def check_converted_model(shards, mesh):
    """FP8 layers, experts and the loss. Each rank has one of two batches."""
    batches = tokens_of(), tokens_of().flip(1)
    reference, model = (tiny("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0]) for _ in "ab")
    for each in reference, model:
        hybrid.convert(each, fp8=True)
        always_fp8(each).model.layers[0].mlp.down_proj.requires_grad_(False)
    for tokens in batches:
        (reference(tokens, labels=tokens).loss / RANKS).backward()
    for module in [*model.model.layers, model] * shards:
        fully_shard(module, mesh=mesh)
    tokens = batches[mesh.get_rank()]
    outputs = (wrapped := model if shards else ddp(model, mesh))(tokens, labels=tokens)
    assert outputs.logits is None
    outputs.loss.backward()
    for parameter, whole in zip(wrapped.parameters(), reference.parameters(), strict=True):
        if parameter.requires_grad:
            grad, expected = parameter.grad, whole.grad
            if shards:
                expected = distribute_tensor(expected, mesh, grad.placements, src_data_rank=None)
                grad, expected = grad.to_local(), expected.to_local()
            torch.testing.assert_close(grad, expected)


# The compiled one is first, so that the operator meets its first DTensor while being traced.
CHECKS = {
    "compiled": check_compiled_shards,
    "ddp": functools.partial(check_training, ddp, True),
    "fsdp2": functools.partial(check_training, fsdp2, True),
    "tensor_parallel": functools.partial(check_training, tensor_parallel, False),
}


def main(rank, store):
    has_own_gpu = torch.cuda.device_count() >= RANKS
    if has_own_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if has_own_gpu else "gloo",
        store=dist.FileStore(store, RANKS),
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=120),
    )
    # `init_device_mesh` would bring in NCCL, which refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for name, check in CHECKS.items():
        for way in WAYS:
            try:
                check(way, mesh)
                print(f"{name} {way}: passed", flush=True)
            except Exception:
                traceback.print_exc()
    for name, shards in ("ddp", False), ("fsdp2", True):
        check_converted_model(shards, mesh)
        print(f"{name} converted: passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
