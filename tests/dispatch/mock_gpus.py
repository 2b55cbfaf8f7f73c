"""GPUs that this machine lacks: they report properties, and are planned and bound for."""

import contextlib
import time
from dataclasses import replace
from types import SimpleNamespace

import torch

from hybrid.dispatch import health
from hybrid.dispatch.compiler.scheduler import SCHEDULER
from hybrid.dispatch.problem.arch import arch_of_device
from hybrid.dispatch.runtime import binding
from hybrid.dispatch.self_check import verdicts
from tests.support import request_of


def nvidia(name, capability, sm_count, smem_kib):
    return SimpleNamespace(
        name=name,
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=sm_count,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=smem_kib * 1024,
    )


A100 = nvidia("Mock A100", 80, 108, 163)
L4 = nvidia("Mock L4", 89, 58, 99)
H100 = nvidia("Mock H100", 90, 132, 227)
B200 = nvidia("Mock B200", 100, 148, 227)
B300 = nvidia("Mock B300", 103, 148, 227)


@contextlib.contextmanager
def installed(monkeypatch, cache, *devices):
    """A process that has these devices, an empty cache, and no failures or verdicts yet."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(
        binding, "load", lambda *_: None
    )  # each backend's `bind` then loads its own
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(cache))
    restart(monkeypatch)
    arch_of_device.cache_clear()
    try:
        yield
    finally:
        arch_of_device.cache_clear()


def restart(monkeypatch):
    """Forget what a new process would not know."""
    monkeypatch.setattr(health, "_failures", {})
    monkeypatch.setattr(health, "_mentioned", {})
    monkeypatch.setattr(verdicts, "_verdicts", {})


def dismiss_workers():
    """A worker keeps the environment and the modules that it started with."""
    while SCHEDULER._is_running:
        SCHEDULER.dismiss_idle()
        time.sleep(0.005)


def request(device=0, m=4096, n=4096, k=4096, dtype=torch.bfloat16, **keywords):
    a, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (k, n)))
    return replace(request_of(a, b, **keywords), device=torch.device("cuda", device))


def first_call(*arguments, **keywords):
    """The plan that a call ends up with, after the self-check and any fallback."""
    return binding._bind_first_that_builds(request(*arguments, **keywords))[0]


def bind_nothing(monkeypatch, backend):
    """Stand in for loading a kernel, which needs the real device."""
    monkeypatch.setattr(backend, "bind", lambda plan, device: None)
