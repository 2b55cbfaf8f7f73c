"""`linear_cross_entropy`, against torch's own loss in float64."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.layers import chunks, powers, softmax
from tests.cute_kernels.binaries import local_memory_bytes
from tests.hybrid.layers import COMPILER, assert_all_near, leaf
from tests.hybrid.pytorch import (
    assert_all_exact,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    small,
    through,
)
from tests.support import DEVICE, runs_triton
from tests.triton_kernels.steps import compiled, launched, names_of

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32
TOKENS, WIDTH, CLASSES = 7, 16, 131
both_ways = pytest.mark.parametrize("way", ["kernels", "torch"])


def running(way):
    return through("direct") if way == "kernels" else through("direct", "torch")


@pytest.fixture
def three_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_tokens", lambda *_: 3)


def reference(x, w, target, linear_bias=None, softcap=None, temperature=1.0, z_loss=0.0, **rest):
    logits = functional.linear(x, w, linear_bias)
    logits = (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature
    weight = rest["weight"] = rest["weight"].double() if "weight" in rest else None
    loss = functional.cross_entropy(logits, target, **rest)
    if not z_loss:
        return loss
    counts = target != -100
    extra = z_loss * logits.logsumexp(-1).square() * counts
    divisor = counts.sum() if weight is None else weight[target[counts]].sum()
    reduced = {"none": extra, "sum": extra.sum(), "mean": extra.sum() / divisor}
    return loss + reduced[rest.get("reduction", "mean")]


def inputs_of(dtype=F32, tokens=TOKENS, classes=CLASSES):
    target = torch.randint(classes, (tokens,), device=DEVICE)
    target[1::5], target[2:3] = -100, classes - 1
    return [leaf(tokens, WIDTH, dtype=dtype), leaf(classes, WIDTH, dtype=dtype, std=0.3)], target


def results_of(function, leaves, target, **keywords):
    x, w, *bias = leaves
    loss = function(x, w, target, linear_bias=bias[0] if bias else None, **keywords)
    cotangent = (torch.arange(loss.numel(), device=DEVICE) - 1.3).view(loss.shape).to(loss.dtype)
    return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], cotangent)


def check(leaves, target, tolerance, function=hybrid.linear_cross_entropy, **keywords):
    results = results_of(function, leaves, target, **keywords)
    assert_all_near(results, results_of(reference, doubled(leaves), target, **keywords), tolerance)
    return results


EVERYTHING = {"label_smoothing": 0.2, "softcap": 2.0, "temperature": 0.7, "z_loss": 0.05}


@both_ways
@pytest.mark.parametrize(
    ("reduction", "keywords", "has_weights"),
    [("mean", EVERYTHING, True), ("none", EVERYTHING, False), ("sum", {}, True)],
)
def test_each_argument(way, reduction, keywords, has_weights):
    leaves, target = inputs_of()
    weights = {"weight": torch.rand(CLASSES, device=DEVICE)} if has_weights else {}
    with running(way):
        leaves.append(leaf(CLASSES, dtype=F32))
        check(leaves, target, 5e-6, reduction=reduction, **keywords, **weights)


@pytest.mark.usefixtures("three_chunks")
@pytest.mark.parametrize(("dtype", "products"), [(BF16, 3), (torch.float16, 4)], ids=str)
def test_chunks_add_up_and_make_no_needless_product(dtype, products):
    leaves, target = inputs_of(dtype)
    with launched() as steps, expect_ours(3 * products):
        loss, *grads = check(leaves, target, dtype)
    assert sum(name.startswith("cross_entropy") for name in names_of(steps)) == 3 * (products - 2)
    assert [x.dtype for x in (loss, *grads)] == [F32, dtype, dtype]


@both_ways
def test_huge_and_masked_logits_in_rows_of_several_blocks(way, monkeypatch):
    monkeypatch.setattr(softmax, "SHORT_BLOCK", 512)
    _, target = inputs_of(tokens=3, classes=1100)
    x, w, bias = 2.0**20 * small(3, WIDTH, dtype=F32), small(1100, WIDTH, dtype=F32), small(1100)
    bias, target[0] = bias.float(), 700
    bias[:600] = -torch.inf
    with running(way):
        check([tensor.requires_grad_() for tensor in (x, w, bias)], target, F32)


def test_powers_hold_logits_of_any_size(monkeypatch):
    """Each row's logits are a small number plus its offset, and some classes add to that."""
    monkeypatch.setattr(powers, "BLOCK", 512)
    offsets = torch.tensor([0, 30, 43, -43, -100, 100, 0, 0, 0, 0, 0], device=DEVICE)
    extras = torch.tensor([0, 0, 0, 0, 0, 0, 60, -60, 2.0**100, -(2.0**100), 25], device=DEVICE)
    x, w = torch.zeros(11, 8, device=DEVICE), torch.zeros(600, 8, device=DEVICE)
    x[:, 0], x[:, 1], x[:, 2] = 1, offsets, extras
    w[:, 0], w[:, 1], w[550, 2], w[:, 3:] = torch.arange(600) % 5 - 2, 1, 1, torch.randn(600, 5)
    x, w = x.to(BF16).requires_grad_(), w.to(BF16)
    target = torch.tensor([5, 599, 0, 7, 8, 9, 3, 550, 4, 2, 550], device=DEVICE)
    with launched() as steps:
        results = results_of(hybrid.linear_cross_entropy, [x, w], target, reduction="none")
    assert names_of(steps) == ["cross_entropy_of_powers"] * 2
    exact = results_of(reference, doubled([x, w]), target, reduction="none")
    torch.testing.assert_close(results[0].double(), exact[0], rtol=2**-8, atol=2**-8)
    assert_all_near(results[1][:, 3:], exact[1][:, 3:], BF16)


@both_ways
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("tokens", [0, 2])
def test_no_target_counts(way, reduction, tokens):
    leaves, target = inputs_of(tokens=tokens)
    arguments = target.fill_(5), {"reduction": reduction, "ignore_index": 5}
    with running(way):
        results = results_of(hybrid.linear_cross_entropy, leaves, arguments[0], **arguments[1])
    assert_all_exact(results, results_of(reference, doubled(leaves), target, **arguments[1]))


@both_ways
def test_a_target_out_of_range_gives_nan_in_its_own_row(way):
    leaves, _ = inputs_of(tokens=4)
    target = torch.tensor([CLASSES, 3, -1, 2**40], device=DEVICE)
    keywords = {"reduction": "none", "weight": torch.ones(CLASSES, device=DEVICE)}
    with running(way):
        losses, of_x, _ = results_of(hybrid.linear_cross_entropy, leaves, target, **keywords)
    assert losses.isnan().tolist() == of_x.isnan().any(1).tolist() == [True, False, True, True]


def test_a_frozen_weight_and_no_grad_skip_their_products():
    (x, w), target = inputs_of(tokens=3)
    with through("direct"), expect_ours(2):
        check([x, w.detach()], target, F32)
    with through("direct"), expect_ours(1), torch.no_grad():
        hybrid.linear_cross_entropy(x, w, target)


@pytest.mark.usefixtures("three_chunks")
def test_a_tied_weight_batches_float64_and_a_second_backward_pass():
    w, tokens = leaf(CLASSES, WIDTH, dtype=torch.float64), torch.randint(CLASSES, (2, 5)).to(DEVICE)
    loss = 3 * hybrid.linear_cross_entropy(w[tokens[:, :-1]], w, tokens[:, 1:].int())
    exact = 3 * reference(w[tokens[:, :-1]].flatten(0, 1), w, tokens[:, 1:].flatten())
    grads = [torch.autograd.grad(loss, w, retain_graph=True)[0] for _ in range(2)]
    assert_all_near([loss, *grads], [exact, *torch.autograd.grad(exact, w) * 2], 1e-14)


def test_the_logits_take_a_bounded_and_evenly_used_buffer():
    row = 128256 * 2
    sizes = [chunks.chunk_tokens(tokens, row, 0) for tokens in (1, 4096, 4200, 65536, 10**6)]
    assert sizes == [128, 4096, 2176, 4096, 4096]
    assert max(sizes) * row <= chunks.LOGIT_BYTES
    assert [chunks.chunk_tokens(x, row, 100 * row) for x in (4200, 4400)] == [4224, 2304]
    assert chunks.chunk_tokens(8192, 2 * row, 0) == chunks.ALLOWED_TOKENS


@pytest.mark.gpu
def test_memory_stops_growing_with_the_tokens():
    def extra_bytes(tokens):
        x, w = leaf(tokens, 512), leaf(128256, 512, std=0.05)
        target = torch.randint(128256, (tokens,), device=DEVICE)
        torch.cuda.reset_peak_memory_stats()
        hybrid.linear_cross_entropy(x, w, target).backward()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert extra_bytes(65536) < extra_bytes(16384) + 2**20 < 1.5e9


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 128256])
def test_real_vocabularies(classes):
    leaves, target = inputs_of(BF16, 4500, classes)
    with expect_ours():
        check(leaves, target, BF16)


def test_autocast_and_checkpointing():
    leaves, target = inputs_of()
    function = functools.partial(checkpoint, hybrid.linear_cross_entropy, use_reentrant=False)
    results = check(leaves, target, 2**-6, torch.autocast(DEVICE, BF16)(function))
    assert all(x.dtype == F32 for x in results)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph_serves_every_size(reduction):
    def loss(x, w, target, **_):
        return hybrid.linear_cross_entropy(x, w, target, reduction=reduction, softcap=2.0)

    function = torch.compile(loss, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in 7, 9:
        with torch._dynamo.config.patch(error_on_recompile=tokens > 7):
            check(*inputs_of(tokens=tokens), 5e-6, function, reduction=reduction, softcap=2.0)


def test_the_kernel_of_a_long_row_with_every_argument_does_not_spill():
    (x, _), target = inputs_of(BF16, 1, 8200)
    logits, weight = x.new_zeros(1, 8256)[:, :8200], torch.ones(8200, device=DEVICE)
    with launched() as steps:
        loss = softmax.Loss(-100, **EVERYTHING)
        softmax.cross_entropy_(logits, target, weight, weight[:1], weight[:1].clone(), loss)
    ptx, cubin = compiled(*steps)
    assert local_memory_bytes(cubin) == 0
    assert "st.global.v4" in ptx


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reduction": "average"}, "reduction must be one of"),
        ({"label_smoothing": 2}, "label_smoothing must be between"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"temperature": -1}, "temperature must be positive"),
        ({"z_loss": torch.nan}, "z_loss must be finite"),
        ({"ignore_index": None}, "ignore_index must be an int"),
        ({"target": [0, 1]}, "target must be a Tensor"),
        ({"target": torch.zeros(2)}, "target must hold class numbers"),
        ({"target": torch.zeros(3).long()}, r"target must have shape \(2,\)"),
        ({"target": torch.zeros(2, device="meta").long()}, "target must be on input's device"),
        ({"input": torch.ones(2, 5)}, r"input must have shape \(2, 4\)"),
        ({"linear_weight": torch.ones(3)}, "linear_weight must be a matrix"),
        ({"linear_weight": torch.ones(3, 4).half()}, "linear_weight must have input's dtype"),
        ({"linear_weight": torch.ones(3, 4).to_sparse()}, "takes dense tensors"),
        ({"linear_bias": torch.ones(4)}, "linear_bias must have shape"),
        ({"weight": torch.ones(3, requires_grad=True)}, "weight must not require a gradient"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {
        "input": torch.ones(2, 4),
        "linear_weight": torch.ones(3, 4),
        "target": torch.arange(2),
    }
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        hybrid.linear_cross_entropy(**given | changes)
