"""The file of `hybrid check --report`, which tells us how an untested GPU fares."""

import datetime
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..dispatch.files import write_atomically
from ..dispatch.health import summary
from ..dispatch.problem.options import changed
from .common import progress
from .harness import contest, machine
from .harness.compiling import compile_ahead
from .harness.draw import Case, draw
from .harness.planning import plans_for

VERSION = 1
SHAPES, SEED = 30, 0  # every report has the same ones
# A small card must hold the float64 reference, and compute it at a 64th of its float32 rate.
MOST_BYTES, MOST_FLOPS = 10**8, 10**11
PATH_VARIABLES = "HYBRID_CACHE_DIR", "HYBRID_TUNING_FILE"  # nobody else's business


class Report:
    """Saved at each addition, so that a crash leaves what came before. With no path, a no-op."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._sections = path, dict[str, Any]()
        ours = (name for name in os.environ if name.startswith("HYBRID_"))
        self.add(
            version=VERSION,
            date=datetime.date.today().isoformat(),
            versions=machine.versions(),
            system=machine.system(),
            variables={name: os.environ[name] for name in ours if name not in PATH_VARIABLES},
        )

    def add(self, **sections: Any) -> None:
        self._sections |= sections
        if self._path:
            write_atomically(self._path, json.dumps(self._sections, indent=1).encode() + b"\n")

    def append(self, section: str, entry: Any) -> None:
        self.add(**{section: [*self._sections.get(section, ()), entry]})

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Warnings and an exception go into the file too."""

        def show(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
            self.append("warnings", str(message))
            before(message, *arguments, **keywords)

        before = warnings.showwarning
        with warnings.catch_warnings():
            warnings.showwarning = show
            try:
                yield
            except Exception as error:
                self.append("errors", summary(error))
                raise

    def add_speed(self, device: torch.device) -> None:
        cases, options = short_draw(), changed()
        compile_ahead(plans_for([case.shape for case in cases], device, [options]))
        for group, shape, _ in progress(cases, "Timing"):
            entry: dict[str, Any] = {"group": group, "shape": str(shape)}
            try:
                torchs, ours, eager_us = contest.beside_torch(shape, device, options)
            except RuntimeError as error:  # no memory, or a dtype that torch lacks on this GPU
                entry["fault"] = summary(error)
            else:
                entry |= {"speedup": ours.speedup_over(torchs), "eager_us": eager_us}
                entry |= {"torch": asdict(torchs), "hybrid": asdict(ours)}
            self.append("speed", entry)


def short_draw() -> list[Case]:
    return [
        case
        for case in draw(10 * SHAPES, SEED)
        if case.shape.input_bytes + case.shape.result_bytes <= MOST_BYTES
        and case.shape.flops <= MOST_FLOPS
    ][:SHAPES]
