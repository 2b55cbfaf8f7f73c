"""The eager benchmark, with a clock that the tests set."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from bench import host_time
from bench.cliffs import CLIFFS
from tests.hybrid.pytorch import OUR_BACKEND
from tests.support import DEVICE, expect_calls, runs_triton

pytestmark = runs_triton


@pytest.mark.parametrize("cliff", [c for c in CLIFFS if "ViT" not in c.name], ids=lambda c: c.name)
def test_every_program_multiplies(cliff):
    with FlopCounterMode(display=False) as counter:
        cliff.make(lambda *shape: torch.empty(shape, dtype=cliff.dtype, device="meta"))()
    assert counter.get_total_flops() or "vector" in cliff.name  # which torch does not count


def test_a_program_is_timed_with_and_without_the_switch(monkeypatch, tmp_path, capsys):
    def eager_us(step, _steps):
        step()
        return 10.0 if hybrid.is_enabled() else 25.0

    cliff = CLIFFS[0]._replace(make=lambda randn: lambda: randn(16, 16) @ randn(16, 16))
    monkeypatch.setattr(host_time, "CLIFFS", [cliff])
    monkeypatch.setattr(host_time, "eager_us", eager_us)
    monkeypatch.setattr(host_time, "the_gpu", lambda: torch.device(DEVICE))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setenv("HYBRID_COMPILE", "wait")  # which it sets
    with hybrid.options(backend=OUR_BACKEND):
        host_time.host_time(tmp_path / "times.json", ["cliffs"])
    (row,) = json.loads((tmp_path / "times.json").read_text())["cliffs"]
    assert (row["torch us"], row["speed-up"], row["share of GEMMs ours"]) == (25, 2.5, 1)
    assert "2.50" in capsys.readouterr().out


def test_the_idle_override_leaves_a_product_to_torch():
    a = torch.eye(4, device=DEVICE)
    with host_time.idle_override(a.device), expect_calls("torch", 0):
        assert torch.equal(torch.addmm(a, a, a @ a), 2 * a)
