"""The repack that swizzles microscales for Blackwell, against torch's `to_blocked`, on any GPU.

python -m tests.triton_kernels.test_swizzle   # compiles it, and launches it in the emulator
"""

import sys

import pytest
import torch

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.formats import E8M0
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.repack import Repack, Swizzling
from hybrid.dispatch.runtime import copies
from hybrid.triton_kernels.config import SwizzleConfig
from tests import groups, microscaled
from tests.support import ARCH, DEVICE, HAS_GPU, embedded, output_of, runs_triton

LINES, BLOCKS = groups.TOTAL, 37  # two programs share a row of tiles


def codes(*shape, layout="n"):
    return embedded(shape, torch.uint8, layout).copy_(torch.randint(1, 256, shape))


def swizzled(source, matrix, swizzling, rows, arch, batch=(), offsets=None):
    """The buffer that the repack fills, as (rows of tiles, bytes)."""
    cols = -(-swizzling.blocks // 4) * 512
    packed = Layout.contiguous(E8M0, (rows, cols)).matrix
    repack = Repack("scale_a", "", batch, matrix, packed, "swizzle", swizzling=swizzling)
    buffer = copies.allocate(repack, source.device).view(torch.uint8).fill_(255)
    stream = torch.cuda.current_stream().cuda_stream if HAS_GPU else 0
    address = 0 if offsets is None else offsets.data_ptr()
    copies.bind(repack, arch, 0)(source, buffer, stream, address, False)
    return buffer.view(-1, cols)


def blocked(scales):
    return microscaled.swizzle(scales.contiguous()).view(-(-len(scales) // 128), -1)


def stacked(arch, layout="n"):
    scales = codes(2, LINES, BLOCKS, layout=layout)
    matrix = Layout.of(scales).matrix._replace(batch_strides=scales.stride()[:1])
    found = swizzled(scales, matrix, Swizzling(LINES, BLOCKS, 1, 0, False), 3, arch, (2,))
    return [(found, torch.cat([blocked(x) for x in scales]))]


def halves_of_swizzled(arch):
    scales = codes(LINES, BLOCKS)
    tiles = blocked(scales)
    tiles[tiles == 0] = 255  # the padding
    swizzling = Swizzling(LINES // 2, BLOCKS, 2, 0, True)
    found = swizzled(tiles, Layout.of(tiles).matrix, swizzling, 4, arch)
    return [(found, torch.cat([blocked(x) for x in scales.chunk(2)]))]


def in_groups(arch, offsets=groups.OFFSETS["hostile"]):
    """A group's last tile goes on with the lines that follow it."""
    scales, offs = codes(LINES, BLOCKS), torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    swizzling, rows = Swizzling(LINES, BLOCKS, 1, len(offsets), False), 3 + len(offsets)
    found = swizzled(scales, Layout.of(scales).matrix, swizzling, rows, arch, offsets=offs)
    pairs = []
    for number, lines in enumerate(groups.bounds(offsets, LINES)):
        if count := -(-(lines.stop - lines.start) // 128):
            first = lines.start // 128 + number
            pairs.append((found[first : first + count], blocked(scales[lines.start :])[:count]))
    return pairs


CASES = {
    "stacked": stacked,
    "transposed": lambda arch: stacked(arch, "t"),
    "halves": halves_of_swizzled,
    "groups": in_groups,
    "many groups": lambda arch: in_groups(arch, (*[1] * 127, 130, 7, 133, 300)),
}
SLOW = {"many groups": pytest.mark.gpu}  # in the interpreter


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW.get(name, runs_triton)) for name in CASES]
)
def test_the_layout_is_torchs(name):
    pairs = CASES[name](ARCH if HAS_GPU else INTERPRETER)
    assert pairs
    assert all(torch.equal(found, expected) for found, expected in pairs)


@pytest.mark.skipif(HAS_GPU, reason="the other tests launch on the real driver")
def test_the_compiled_kernel_gets_its_arguments():
    assert output_of(["-m", "tests.triton_kernels.test_swizzle"]).startswith("1 of 1")


def main():
    from tests.triton_kernels import test_launch

    @test_launch.launches("swizzle_scales")
    def swizzles():
        files = REGISTRY["triton"].compile(SwizzleConfig("row", False, False), ARCHS["sm_100"])
        assert any(b"st.global.v4.b32" in data for data in files.values())
        return [*halves_of_swizzled(ARCHS["sm_90"]), *in_groups(ARCHS["sm_90"], (3, 140))]

    return test_launch.main(["swizzles"])


if __name__ == "__main__":
    sys.exit(main())
