"""The emulator gets right results from Blackwell GEMMs that others wrote.

QuACK has one case of each form here, and all of them under `--emulate sm_100`.
"""

from importlib.util import find_spec

import pytest

from tests.cute_kernels.emulated import needs_no_gpu
from tests.support import output_of

pytestmark = needs_no_gpu


def assert_passes(script, *cases, using, **variables):
    printed = output_of(["-m", f"tests.emulator.peers.{script}"], *cases, **variables)
    assert [words for words in using if words not in printed] == []


def test_triton(tmp_path):
    kinds = "f16", "tf32", "f8f6f4", "mxf8f6f4.", "mxf4.", "mxf4nvf4."
    assert_passes(
        "triton_gemm",
        using=[f"tcgen05.mma.cta_group::1.kind::{k}" for k in kinds],
        TRITON_CACHE_DIR=tmp_path,
    )


@pytest.mark.skipif(not find_spec("quack"), reason="needs quack-kernels")
def test_quack(pytestconfig):
    cases = "one CTA, transposed", "pair", "pair, NVFP4"
    assert_passes(
        "quack_gemm",
        *() if pytestconfig.getoption("emulate") == "sm_100" else cases,
        using=[
            "tcgen05.mma.cta_group::1.kind::f16",
            "tcgen05.mma.cta_group::2.kind::f16",
            "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale",
            "tcgen05.cp.cta_group::2",
        ],
    )
