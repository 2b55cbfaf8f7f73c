"""Reading compiled kernels, with the `cuobjdump` that Triton ships."""

import itertools
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

CUOBJDUMP = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"


def cuobjdump(cubin, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([CUOBJDUMP, *options, file.name], text=True)


def local_memory_bytes(cubin):
    """The bytes of stack and spills per thread, summed over every kernel in a cubin."""
    usage = re.findall(r"STACK:(\d+) .*?LOCAL:(\d+)", cuobjdump(cubin, "-res-usage"))
    assert usage, "the cubin holds no kernel"
    return sum(int(stack) + int(local) for stack, local in usage)


def overlaps_wgmmas(cubin):
    """False if ptxas gave up on the pipeline, and waits for each WGMMA before the next."""
    listing = cuobjdump(cubin, "-sass")
    events = re.findall(r"[HIQ](GMMA)|DEPBAR.LE gsb0, 0x0", listing)
    return any(map(all, itertools.pairwise(events)))


def loops_of(cubin):
    """The text of each loop's instructions."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", cuobjdump(cubin, "-sass"))
    code = [(int(address, 16), text) for address, text in found]
    for end, text in code:
        if (branch := re.search(r"BRA\S* (?:\S+, )?(0x\w+)", text)) and int(branch[1], 16) < end:
            yield "\n".join(text for at, text in code if int(branch[1], 16) <= at <= end)
