"""What the tests that bring their own emulator share."""

import re
from unittest import mock

import pytest
import torch

from hybrid.dispatch.compiler import cute
from tests import support
from tests.support import assert_exact, assert_guards_intact, embedded, integers

needs_no_gpu = pytest.mark.skipif(
    support.HAS_GPU, reason="the emulator is for machines with no GPU"
)


def check_product(
    backend, choice, sizes, layout="nt", dtype=torch.bfloat16, out_dtype=None, **out_layout
):
    """On two SMs, so that a CTA takes several tiles. A third letter of `layout` is the output's."""
    m, n, k = sizes
    a, b = integers((m, k), dtype, layout[0]), integers((k, n), dtype, layout[1])
    out = embedded((m, n), out_dtype or dtype, layout[2:] or "n", **out_layout)
    plan = support.plan_with(backend, choice, a, b, out, sm_count=2)
    assert_exact(support.run_plan(plan, a, b, out), a.double() @ b.double())
    assert_guards_intact(out)
    return plan


def edited_ptx(pattern, replacement):
    """Inside, every kernel is loaded with this substitution made in its PTX."""
    compile_sound = cute.compiled

    def compile_broken(config, target):
        files = compile_sound(config, target)
        ptx, edits = re.subn(pattern, replacement, files["kernel.ptx"].decode())
        if not edits:
            raise LookupError(f"the kernel has no {pattern}")
        return {**files, "kernel.ptx": ptx.encode()}

    return mock.patch.object(cute, "compiled", compile_broken)
