"""A decoded kernel, and the coroutine that takes one warp through it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .errors import KernelError
from .formats import LANES
from .instructions import Run, decode, is_collective
from .machine import Delay, Mask, Wait, Warp
from .operands import Slots
from .parser import Instruction, Kernel


class Step(NamedTuple):
    run: Run | None  # None for a jump
    target: int | None
    guard: int | None
    guard_is_negated: bool
    is_collective: bool


class Program:
    """Lanes that branch apart become paths. The path furthest behind runs, until they meet."""

    def __init__(self, kernel: Kernel):
        self.kernel, self.slots = kernel, Slots(kernel)
        self.steps = [self._step(instruction) for instruction in kernel.instructions]

    def _step(self, instruction: Instruction) -> Step:
        run = target = None
        match instruction.words[0]:
            case "bra":
                target = self.kernel.labels[instruction.operands[0]]
            case "ret" | "exit":
                target = len(self.kernel.instructions)
            case _:
                run = decode(instruction, self.slots)
        guard = instruction.guard and self.slots(instruction.guard, "pred")
        return Step(run, target, guard, instruction.guard_is_negated, is_collective(instruction))

    def where(self, warp: Warp) -> str:
        text = self.kernel.instructions[warp.pc].text
        return f"{warp}, at `{text if len(text) < 200 else f'{text[:90]} ... {text[-60:]}'}`"

    def run(self, warp: Warp) -> Iterator[Wait | Delay]:
        warp.registers = self.slots.registers_of(warp)
        exists = warp.threads < math.prod(warp.cluster.launch.block)
        paths = {0: exists}  # the lanes at each place, but for those that are running
        while paths:
            pc = self._next_path(paths)
            lanes = paths.pop(pc)
            yield from self._follow(warp, pc, None if lanes.all() else lanes, paths)

    def _next_path(self, paths: dict[int, np.ndarray]) -> int:
        free = [pc for pc in paths if not self.steps[pc].is_collective]
        if not free and len(paths) > 1:
            texts = [self.kernel.instructions[pc].text for pc in paths]
            raise KernelError(f"the lanes wait for each other at different instructions: {texts}")
        return min(free or paths)

    def _follow(
        self, warp: Warp, pc: int, mask: Mask, paths: dict[int, np.ndarray]
    ) -> Iterator[Wait | Delay]:
        """Run one path until it ends, splits or should give way to another."""
        steps, registers, end = self.steps, warp.registers, len(self.steps)
        count = LANES if mask is None else np.count_nonzero(mask)
        while pc < end:
            run, target, guard, guard_is_negated, collective = steps[pc]
            warp.pc, active, pc = pc, mask, pc + 1
            taking = count
            if guard is not None:
                chosen = ~registers[guard] if guard_is_negated else registers[guard]
                chosen = chosen if mask is None else chosen & mask
                taking = np.count_nonzero(chosen)
                active = mask if taking == count else chosen
            if not taking:
                pass
            elif run is not None:
                if collective and taking < count:
                    raise KernelError("only some lanes run an instruction of the whole warp")
                if (pause := run(warp, active)) is not None:
                    yield pause
            elif taking == count:
                pc = target
            else:
                self._park(paths, target, active)
                return self._park(paths, pc, ~active if mask is None else mask & ~active)
            if paths and pc < end and (pc >= min(paths) or steps[pc].is_collective):
                return self._park(paths, pc, mask)

    def _park(self, paths: dict[int, np.ndarray], pc: int, lanes: np.ndarray) -> None:
        if pc < len(self.steps):
            paths[pc] = paths[pc] | lanes if pc in paths else lanes
