"""The child process of one check: `python -m ... BACKEND KIND DEVICE MODEL`. See `supervisor`."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import health
from ..backends.cute import CuteBackend
from ..backends.registry import REGISTRY
from ..problem.arch import arch_of_device
from .kinds import KINDS
from .neighbour import Neighbour
from .sample import sample_for
from .suite import trials
from .supervisor import STARTED, Outcome
from .trial import BoundTrial

# As torch and the CUDA driver word it. A full GPU says nothing about the kernels.
OUT_OF_MEMORY = re.compile("out.?of.?memory|MemoryAllocation", re.IGNORECASE)


def check(backend_name: str, kind: str, index: int, model: str, folder: Path) -> Outcome:
    try:
        bound, neighbour = prepare(backend_name, kind, index, model)
    except Exception as error:
        return Outcome.could_not_run(health.summary(error))
    (folder / STARTED).touch()
    return judge(bound, neighbour)


def prepare(
    backend_name: str, kind: str, index: int, model: str
) -> tuple[list[BoundTrial], Neighbour]:
    """Everything that can go wrong through no fault of the kernels."""
    torch.cuda.set_device(index)
    torch.set_num_threads(1)  # the user's job may need the cores
    torch.manual_seed(0)
    backend, arch = REGISTRY[backend_name], arch_of_device(index)
    assert isinstance(backend, CuteBackend)
    if arch.device_name != model:
        raise RuntimeError(f"a new process finds {arch.device_name} as device {index}")
    sample = sample_for(KINDS[kind])
    planned = trials(backend, sample, KINDS[kind], arch, torch.device("cuda", index))
    bound = [BoundTrial(trial) for trial in planned]
    if not bound:
        raise RuntimeError(f"{backend_name} has no {kind} kernels")
    return bound, Neighbour.holding_tmem(backend, arch)


def judge(bound: Sequence[BoundTrial], neighbour: Neighbour) -> Outcome:
    """Run each trial alone, which also loads its code, and then beside the neighbour."""
    for trial in bound:
        setting = str(trial)
        try:
            fault = trial.run()
            if fault is None:
                setting += ", beside a kernel that holds TMEM"
                fault = neighbour.beside(trial.run)
        except Exception as error:
            fault = health.summary(error)
            if OUT_OF_MEMORY.search(fault):
                return Outcome.could_not_run(fault)
        if fault is not None:
            return Outcome.failed(f"{fault} ({setting})")
    return Outcome()


def main() -> None:
    backend, kind, index, model = sys.argv[1:]
    check(backend, kind, int(index), model, Path.cwd()).write(Path.cwd())


if __name__ == "__main__":
    main()
