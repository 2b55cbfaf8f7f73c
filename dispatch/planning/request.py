"""One call as the planner sees it: checked arguments, the problem, the GPU and the options."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..internals import sm_carveout
from ..problem import Problem
from ..problem.arch import INTERPRETER, Arch, arch_named, arch_of_device, emulate
from ..problem.call import PLAIN, Call, lower_call
from ..problem.flags import split_k_allowed, tf32_allowed
from ..problem.formats import TF32
from ..problem.lowering import Layout
from ..problem.options import Options, changed
from ..problem.plan import Plan
from ..problem.validation import UnusableError
from . import tuning
from .autotuning import Subject
from .only_faster import plan_if_faster
from .planner import make_plan, torch_plan


@dataclass(frozen=True)
class Request:
    problem: Problem
    outputs: tuple[Layout, ...]  # the graph's, and then any row sums
    device: torch.device
    options: Options
    has_out: bool = False
    only_faster: bool = False
    allow_copies: bool = True
    may_split: bool = True  # whether torch's flags let K be split
    is_torchs: bool = False  # the call is one of torch's operators, which can be left to make it

    @staticmethod
    def of(*tensors: Tensor, call: Call = PLAIN, out: Tensor | None = None) -> "Request":
        """Raises RuntimeError, as torch does, for tensors that have no product."""
        options, (a, b, *_) = changed(backend=call.backend), tensors
        problem, outputs = lower_call(call, tensors, out)
        allows_tf32 = b.dtype == torch.float32 and tf32_allowed()
        if allows_tf32 and (call.grouped or not _is_vector_product(problem, a, b, options)):
            problem = problem.with_format(TF32)
        may_split = call.scaled or call.grouped or bool(call.weight) or split_k_allowed(b.dtype)
        has_out, only_faster = out is not None, call.only_faster
        return Request(problem, outputs, a.device, options, has_out, only_faster, True, may_split)

    def arch(self) -> Arch | None:
        """What to plan for. None where our kernels cannot run."""
        wanted = arch_named(self.options.arch) if self.options.arch else None
        if self.device.type == "cuda":
            arch = arch_of_device(self.device.index)
            arch = emulate(wanted, arch) if wanted else arch
            free = arch.sm_count - (sm_carveout() or 0)
        elif self.device.type == "meta" and wanted:
            arch, free = wanted, wanted.sm_count
        elif self.device.type == "cpu" and self.options.backend == "triton" and interpreting():
            arch, free = INTERPRETER, INTERPRETER.sm_count
        else:
            return None
        sm_count = max(min(free, self.options.sm_count or free), 1)
        return arch if sm_count == arch.sm_count else replace(arch, sm_count=sm_count)

    def plan(self) -> Plan:
        if (arch := self.arch()) is not None:
            return self._plan_for(arch)
        reason = f"our kernels need a GPU, and the tensors are on {self.device}"
        if self.options.backend in (None, "torch"):
            return torch_plan(self.problem, None, reason)
        raise UnusableError(f'backend="{self.options.backend}" cannot run: {reason}')

    def subject(self, arch: Arch) -> Subject:
        settings = self.options, self._ours, self.only_faster, self.is_torchs
        return Subject(self.problem, arch, *settings)

    def tuned_plan(self, arch: Arch) -> Plan | None:
        """The winner that `hybrid tune` stored, or else autotuning's."""
        problem, options, allow_copies = self.problem, self.options, self.allow_copies
        tuned = tuning.tuned_plan(problem, arch, options, allow_copies)
        if tuned and tuned.backend != "torch" and self._ours is not options:
            tuned = tuning.tuned_plan(problem, arch, self._ours, allow_copies)
        return tuned or self.subject(arch).stored_plan(allow_copies)

    @property
    def _ours(self) -> Options:
        """Torch keeps its own flags, so they bind our kernels without ruling it out."""
        options = self.options
        return options if self.may_split or options.split_k else options._replace(split_k=1)

    def _plan_for(self, arch: Arch) -> Plan:
        """The user's options come first, then their tuning, then the cost model."""
        if tuned := self.tuned_plan(arch):
            return tuned
        if self.only_faster and tuning.admits_torch(self.options):
            return plan_if_faster(self.problem, arch, self._ours, self.allow_copies)
        return make_plan(self.problem, arch, self._ours, self.allow_copies)


def _is_vector_product(problem: Problem, a: Tensor, b: Tensor, options: Options) -> bool:
    """Torch keeps these in float32, as they are bound by memory and TF32 would gain nothing."""
    if 1 in (problem.n, problem.k):
        return True
    # Torch folds a batch of rows into one matrix only if `b` has no batch.
    rows = a.shape[-2] if a.ndim > 1 and b.ndim > 2 else problem.m
    return rows == 1 and not options.batch_invariant  # a lone row must match the same among many


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
