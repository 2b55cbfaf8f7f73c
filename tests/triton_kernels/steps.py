"""Seeing which steps a call launches, and compiling them for GPUs that are not at hand."""

from contextlib import contextmanager
from unittest import mock

import torch

import hybrid
from hybrid.dispatch.compiler import triton
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.runtime import steps
from tests.hybrid.pytorch import OUR_BACKEND


@contextmanager
def launched():
    """The configs of the steps that run inside, on our kernels."""
    configs, load = [], steps.load

    def recording(config, *where):
        (run,) = load(config, *where)
        return [lambda *arguments: configs.append(config) or run(*arguments)]

    with (
        mock.patch.object(steps, "load", recording),
        mock.patch.object(steps, "_launchers", {}),
        hybrid.options(backend=OUR_BACKEND),
    ):
        yield configs


def names_of(configs):
    return [config.kernel.partition(":")[2] for config in configs]


def compiled(config, arch="sm_90"):
    """The PTX and the cubin."""
    (files,) = triton.compiled(config, triton.target_of(ARCHS[arch]))
    (name,) = names_of([config])
    return files[f"{name}.ptx"].decode(), files[f"{name}.cubin"]


def assert_same_bits(result, expected):
    """But for those of a NaN."""
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
    signs = (x.double().nan_to_num(0).signbit() for x in (result, expected))
    assert torch.equal(*signs)
