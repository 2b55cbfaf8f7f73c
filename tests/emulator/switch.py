"""Sending `backend="cute"` calls on CPU tensors to the emulator."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pytest

from hybrid.dispatch.backends.cute import CuteBackend
from hybrid.dispatch.compiler import cute
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.arch import ARCHS, Arch
from hybrid.dispatch.runtime.gemm import forget_plans

MAX_MULTIPLICATIONS = 2e9

emulated: Arch | None = None  # inside `emulating`


@contextmanager
def emulating(name: str) -> Iterator[None]:
    """A test that binds a product of more than `MAX_MULTIPLICATIONS` inside is skipped."""
    arch = replace(ARCHS[name], platform="interpreter")  # for the Triton kernels of its plans
    arch_of_request, bind = Request.arch, CuteBackend.bind

    def arch_of(request):
        if (request.device.type, request.options.backend) != ("cpu", "cute"):
            return arch_of_request(request)
        return replace(arch, sm_count=min(request.options.sm_count or arch.sm_count, arch.sm_count))

    def bind_if_small(backend, plan, device):
        problem = plan.problem
        if problem.m * problem.n * problem.k * problem.batch_count > MAX_MULTIPLICATIONS:
            pytest.skip("too large to emulate")
        return bind(backend, plan, device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{__name__}.emulated", arch)
        patch.setattr(Request, "arch", arch_of)
        patch.setattr(CuteBackend, "bind", bind_if_small)
        patch.setattr(cute, "load", _load)
        try:
            yield
        finally:
            forget_plans()


def _load(config, target):
    files = cute.compiled(config, target)
    return _entry(files["kernel.o"], files["kernel.ptx"])


@functools.lru_cache(16)
def _entry(object_code: bytes, ptx: bytes):
    from .host import EmulatedEntry

    return EmulatedEntry(object_code, ptx.decode())
