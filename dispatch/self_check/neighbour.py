"""Running a trial while another stream's kernel holds TMEM on every SM."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...cute_kernels.sm100.config import HolderConfig, HolderState
from ..backends.cute import CuteBackend
from ..compiler import cute
from ..problem.arch import Arch

Hold = Callable[[Tensor], None]  # starts the holder on the current stream, to report in a tensor


class Neighbour:
    def __init__(self, hold: Hold, threads: int) -> None:
        self._hold = hold
        self._states = torch.zeros(threads, dtype=torch.int32, device="cuda")
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @staticmethod
    def holding_tmem(backend: CuteBackend, arch: Arch) -> "Neighbour":
        from ...cute_kernels.runtime import call_blank

        config = HolderConfig(blocks=arch.sm_count)
        entry = cute.load(config, backend.target(arch))

        def hold(states: Tensor) -> None:
            stream = torch.cuda.current_stream().cuda_stream
            call_blank(entry, config.spec, stream=stream, flags=states.data_ptr())

        return Neighbour(hold, config.threads)

    def beside(self, run: Callable[[], str | None]) -> str | None:
        """The fault that `run` reports while the holder holds, or else any harm to the holder.

        The holder lets go after a fixed time, so a GEMM that needs all of TMEM only has to wait.
        """
        self._states.fill_(HolderState.STARTING)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._hold(self._states)
        while self.count(HolderState.STARTING):
            pass
        fault = run()
        torch.cuda.synchronize()
        if fault is None and self.count(HolderState.INTACT) < len(self._states):
            return "the other kernel's TMEM was overwritten"
        return fault

    def count(self, state: HolderState) -> int:
        """How many of the holder's threads are in a state. A copy reads it without using an SM."""
        return int((self._states.cpu() == state).sum())
