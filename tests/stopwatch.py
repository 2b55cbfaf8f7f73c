"""Lets the commands that time things run with no GPU, on interpreted kernels and set times."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import torch

from hybrid.cli.harness import compiling, timing
from hybrid.dispatch.problem import options

EAGER_HOST_US = 10


def crash(*_operands):
    """A contender's call that ends its process."""
    os._exit(1)


def _race_eagerly(times, entries, _schedule):
    for call, sets in entries:
        call(*sets[0])
    return [us + EAGER_HOST_US for us in times[: len(entries)]]


@contextlib.contextmanager
def interpreted_timing(monkeypatch, command_module, times):
    """The contenders that are timed take `times` in turn, torch first."""
    monkeypatch.setattr(command_module, "the_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(compiling, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(timing, "input_sets", functools.partial(timing.input_sets, most=2))
    monkeypatch.setattr(timing, "record", lambda call, *_: call)
    monkeypatch.setattr(timing, "race", lambda recordings, _: list(times[: len(recordings)]))
    monkeypatch.setattr(timing, "race_eagerly", functools.partial(_race_eagerly, times))
    with options.using(options.changed(backend="triton")):
        yield
