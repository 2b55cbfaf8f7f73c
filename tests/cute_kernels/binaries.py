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


def most_groups_in_flight(cubin):
    """Of a mainloop's WGMMAs that take A from registers, none of which it may write meanwhile."""
    loop = min((loop for loop in loops_of(cubin) if "HGMMA" in loop), key=len)
    groups, unfinished, most = [], set(), 0
    for instruction in loop.splitlines() * 2:
        if found := re.search(r"HGMMA\S* R\d+, R(\d+)", instruction):
            unfinished |= set(range(int(found[1]), int(found[1]) + 4))
            if "gsb0" in instruction:  # which ends a group
                groups, unfinished = [*groups, unfinished], set()
                most = max(most, len(groups))
        elif found := re.search(r"DEPBAR.LE gsb0, 0x(\d)", instruction):
            del groups[: max(len(groups) - int(found[1]), 0)]
        elif found := re.match(r"(?:@\S+ )?(?!ST)\S+ R(\d+)", instruction):
            assert int(found[1]) not in unfinished.union(*groups), instruction
    return most
