"""The switch that sends torch's own GEMMs to our kernels, for the whole process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..dispatch.internals import never_compiled
from ..dispatch.planning.request import interpreting
from ..dispatch.problem.options import Options
from ..dispatch.runtime import head_start
from .aten import Overrides


@dataclass(eq=False)
class _Setting:
    enabled: bool = False
    only_faster: bool = False


class _Switch:
    """Each `override` block adds a setting, and the newest one holds.

    Blocks in different threads may end in any order, which saving and restoring would get wrong.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.settings = [_Setting()]
        self.options_blocks: list[Options] = []  # those that are open, in any thread
        self.overrides: Overrides | None = None
        self.retired: Overrides | None = None  # calls in other threads may still be inside it

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
            self._apply(self.settings[-1])

    def _apply(self, setting: _Setting) -> None:
        if setting.enabled:
            if self.overrides is None:
                self.overrides = Overrides(["CUDA", "CPU"] if interpreting() else ["CUDA"])
                head_start.begin()
            self.overrides.only_faster = setting.only_faster
            if self.options_blocks:
                self.overrides.follow_options()
            # The variable's value is not read until the first GEMM.
            is_default = "HYBRID_BATCH_INVARIANT" in os.environ
            if is_default or any(block.batch_invariant for block in self.options_blocks):
                self.overrides.keep_rows_invariant()
        elif self.overrides is not None:
            self.overrides.remove()
            self.retired, self.overrides = self.overrides, None


_switch = _Switch()


@never_compiled
def enable(only_faster: bool = False) -> None:
    """Send torch's CUDA GEMMs to our kernels, in every thread, until `disable`.

    With `only_faster`, torch keeps each GEMM that we have no measured reason to win.
    """
    with _switch.changing():
        setting = _switch.settings[-1]
        setting.enabled, setting.only_faster = True, bool(only_faster)


@never_compiled
def disable() -> None:
    """Give torch its GEMMs back."""
    with _switch.changing():
        _switch.settings[-1].enabled = False


def is_enabled() -> bool:
    """Whether torch's GEMMs come to our kernels."""
    return _switch.overrides is not None


@contextmanager
@never_compiled
def override(only_faster: bool = False) -> Iterator[None]:
    """`enable` for the length of a block. What held before it holds again after it."""
    setting = _Setting(True, bool(only_faster))
    try:
        with _switch.changing():
            _switch.settings.append(setting)
        yield
    finally:
        with _switch.changing():
            _switch.settings.remove(setting)


@contextmanager
def following_options(options: Options) -> Iterator[None]:
    """Around an `options` block, so that torch's operators and their backward pass keep them."""
    try:
        with _switch.changing():
            _switch.options_blocks.append(options)
        yield
    finally:
        with _switch.lock:
            _switch.options_blocks.remove(options)
