"""What the planner decides: a `Choice` among a backend's kernels, and the `Plan` built on it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import Problem
from .arch import Arch
from .repack import Repack
from .tokens import Buckets
from .workspace import Workspace

Split = Literal["serial", "parallel", "cluster"]


class Choice(NamedTuple):
    """One way for a backend to run a problem."""

    tiling: Any  # the backend's own frozen record
    swapped: bool = False  # computes b.T @ a.T, so that M lies along the tile's flexible side
    split: Split | None = None
    slices: int = 1
    triangle: bool = False  # computes only the tiles that touch the lower triangle
    imitates: "Choice | None" = None  # the choice whose bits this general kernel reproduces

    def __str__(self) -> str:
        traits = (
            str(self.tiling),
            self.swapped and "swapped",
            self.slices > 1 and f"{self.split} split-K x{self.slices}",
            self.triangle and "triangle",
        )
        return ", ".join(trait for trait in traits if trait)


@dataclass(frozen=True)
class Plan:
    """How one GEMM runs, and why. Print it. Only `backend` is a stable interface."""

    backend: str
    kernel: str
    reason: str
    problem: Problem  # as the kernel sees it, after the repacks
    arch: Arch | None = None
    choice: Choice | None = None
    config: Any = None
    repacks: tuple[Repack, ...] = ()
    workspace: Workspace = Workspace()  # noqa: RUF009 (immutable)
    estimate_us: float | None = None
    rejected: dict[str, str] = field(default_factory=dict)  # why each alternative lost
    fallback: "Plan | None" = None  # runs after this one, if the values do not fit its parts
    mirrors: bool = False  # a last kernel copies the result's lower triangle onto the upper
    quantizer: "Plan | None" = None  # makes the call's FP8 results of this one's float32 buffer
    buckets: Buckets | None = None  # if given, all the counts of a bucket have this same plan

    @property
    def repairs(self) -> tuple[Repack, ...]:
        """The name under which the repacks were released."""
        return self.repacks

    @property
    def label(self) -> str:
        """The kernel and its choice in one line."""
        if self.choice is None:
            return self.kernel
        repacks = "".join(f", {repack.word} {repack.operand}" for repack in self.repacks)
        return f"{self.kernel} {self.choice}{repacks}"

    def to_dict(self) -> dict[str, Any]:
        given = {r.operand: r.source for r in self.repacks if r.operand in ("a", "b")}
        buffers = ["out: float32 buffer, which a second kernel quantises"] * bool(self.quantizer)
        return {
            "problem": str(self.problem.whole or self.problem.with_matrices(given)),
            "arch": self.arch and self.arch.name,
            "backend": self.backend,
            "reason": self.reason,
            "kernel": self.label,
            "config": self.config and str(self.config),
            "repairs": [str(repack) for repack in self.repacks] + buffers,
            "workspace_bytes": self.workspace.bytes,
            "estimate_us": self.estimate_us and round(self.estimate_us, 1),
            "rejected": dict(self.rejected),
        }

    def __str__(self) -> str:
        fields = self.to_dict()
        fields["rejected"] = [f"{name}: {why}" for name, why in self.rejected.items()]
        lines = []
        for name, value in fields.items():
            for i, item in enumerate(value if isinstance(value, list) else [value] * bool(value)):
                lines.append(f"{'' if i else name:<16}{item}")
        return "\n".join(lines)
