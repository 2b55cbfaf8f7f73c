"""One call as the planner sees it: checked arguments, the problem, the GPU and the options."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..internals import sm_carveout
from ..problem import NO_FUSION, Fusion, Problem, dtype_name
from ..problem.arch import INTERPRETER, Arch, arch_named, arch_of_device, emulate
from ..problem.flags import split_k_allowed, tf32_allowed
from ..problem.lowering import Layout, lower, result_shape, with_symmetry
from ..problem.options import Options, changed
from ..problem.plan import Plan
from ..problem.validation import UnusableError
from . import tuning
from .autotuning import Subject
from .only_faster import plan_if_faster
from .planner import make_plan, torch_plan

HALF_TYPES = torch.float16, torch.bfloat16


def result_dtype(dtype: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype in (None, dtype):
        return dtype
    if out_dtype == torch.float32 and dtype in HALF_TYPES:
        return out_dtype
    if out_dtype == torch.int32 and dtype == torch.int8:
        return out_dtype
    raise RuntimeError(
        "out_dtype must be the inputs' dtype, float32 for float16 and bfloat16 inputs, "
        f"or int32 for int8 inputs, not {out_dtype} for {dtype}"
    )


def require_one_device(a: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != a.device:
            raise RuntimeError(f"{name} must be on a's device, {a.device}, not {tensor.device}")


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")


@dataclass(frozen=True)
class Request:
    problem: Problem
    result: Layout
    device: torch.device
    options: Options
    has_out: bool = False
    only_faster: bool = False
    allow_copies: bool = True
    may_split: bool = True  # whether torch's flags let K be split

    @staticmethod
    def of(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None = None,
        scaled: bool = False,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        backend: str | None = None,
        only_faster: bool = False,
        residual: Tensor | None = None,
        fusion: Fusion = NO_FUSION,
    ) -> "Request":
        """Raises RuntimeError, as torch does, for tensors that have no product."""
        options = changed(backend=backend)
        shape = result_shape(a.shape, b.shape)
        if fusion.gated:
            shape = *shape[:-1], shape[-1] // 2
        require_one_device(a, b=b, addend=addend, residual=residual, out=out)
        may_mix = fusion.reduction and a.dtype in HALF_TYPES and b.dtype == torch.float32
        if a.dtype != b.dtype and not may_mix:
            names = dtype_name(a.dtype), dtype_name(b.dtype)
            raise RuntimeError("a and b must have the same dtype, not {} and {}".format(*names))
        dtype = result_dtype(b.dtype, out_dtype)
        if addend is not None and addend.dtype not in (a.dtype, dtype):
            raise RuntimeError(f"addend must have dtype {dtype}, not {addend.dtype}")
        result = result_layout(out, dtype, shape)
        problem = lower(
            Layout.of(a),
            Layout.of(b),
            result,
            None if addend is None else Layout.of(addend),
            scaled,
            tf32=b.dtype == torch.float32 and tf32_allowed(),
            residual=None if residual is None else Layout.of(residual),
            fusion=fusion,
        )
        if problem.tf32 and _is_vector_product(problem, a, b, options):
            problem = problem._replace(tf32=False)
        problem, has_out = with_symmetry(problem, a, b), out is not None
        may_split = split_k_allowed(b.dtype)
        return Request(problem, result, a.device, options, has_out, only_faster, True, may_split)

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
        return Subject(self.problem, arch, self.options, self._ours, self.only_faster)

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


def result_layout(out: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
    """That of the caller's `out`, once checked, or of a fresh tensor."""
    if out is None:
        return Layout.contiguous(dtype, shape)
    if out.dtype != dtype:
        raise RuntimeError(f"out must have dtype {dtype}, not {out.dtype}")
    if out.shape != shape:
        raise RuntimeError(f"out must have shape {shape}, not {tuple(out.shape)}")
    if out.numel() and any(n > 1 and s == 0 for n, s in zip(shape, out.stride(), strict=True)):
        raise RuntimeError(f"out must not repeat elements, and its strides are {out.stride()}")
    return Layout.of(out)
