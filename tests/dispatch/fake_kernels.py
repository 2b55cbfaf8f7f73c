"""Kernels whose compiler is a script. Workers import this, so it must not import torch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from hybrid.dispatch.compiler import pool
from hybrid.dispatch.compiler.in_process import sheltered
from hybrid.dispatch.compiler.kernel import Kernel


class Script(NamedTuple):
    name: str
    seconds: float = 0.0
    folder: str | None = None  # each attempt leaves a file NAME.PID.TIME here
    gated: bool = False  # an attempt ends only once the folder has NAME.go
    mishaps: tuple[str, ...] = ()  # of the first attempts: "error", "exit", or a signal's name
    has_child: bool = False  # as ptxas is Triton's


class Fake(Kernel):
    backend = "triton"

    @staticmethod
    def of(name, folder=None, **script):
        return Fake(Script(name, folder=folder and str(folder), **script), None)

    def toolchain(self):
        return ()

    def attempts(self):
        """The processes that have begun to build it, in order."""
        paths = Path(self.config.folder).glob(f"{self.config.name}.*.*")
        return [int(p.name.split(".")[1]) for p in sorted(paths, key=lambda p: p.suffix)]

    def release(self):
        Path(self.config.folder, f"{self.config.name}.go").touch()

    def build(self):
        name, seconds, folder, gated, mishaps, has_child = self.config
        if has_child:
            subprocess.Popen(["sleep", "60"])
        if folder:
            Path(folder, f"{name}.{os.getpid()}.{time.time_ns()}").touch()
            for mishap in mishaps[len(self.attempts()) - 1 :][:1]:
                _suffer(mishap)
        while gated and not Path(folder, f"{name}.go").exists():
            time.sleep(0.01)
        time.sleep(seconds)
        facts = {
            "pid": os.getpid(),
            "modules": [name for name, module in sys.modules.items() if module],
            "devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        return {"kernel.cubin": name.encode() * 999, "facts": json.dumps(facts).encode()}

    def load(self, device):
        pool.fetch(self)
        with sheltered(self.backend):
            time.sleep(0.002)


def _suffer(mishap):
    print("last words", flush=True)
    if mishap == "error":
        raise ValueError("no such tile\nwith more lines")
    if mishap == "exit":
        sys.exit(3)
    signal.raise_signal(signal.Signals[mishap])
