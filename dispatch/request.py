"""One call as the planner sees it: checked arguments, the problem, the GPU and the options."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import tuning
from .arch import INTERPRETER, Arch, arch_named, arch_of_device, emulate
from .lowering import Layout, lower, result_shape, with_symmetry
from .options import Options, changed
from .plan import Plan
from .planner import make_plan, torch_plan
from .problem import NO_FUSION, Fusion, Problem, dtype_name
from .validation import UnusableError, normalise, tma_can_store

HALF_TYPES = torch.float16, torch.bfloat16


def tf32_allowed() -> bool:
    """Both of torch's ways to allow TF32 show here, and reading this one never raises."""
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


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
        problem = with_symmetry(problem, a, b)
        return Request(problem, result, a.device, options, out is not None, only_faster)

    def arch(self) -> Arch | None:
        """What to plan for. None where our kernels cannot run."""
        wanted = arch_named(self.options.arch) if self.options.arch else None
        if self.device.type == "cuda":
            arch = arch_of_device(self.device.index)
            arch = emulate(wanted, arch) if wanted else arch
            free = arch.sm_count - (torch._C._get_sm_carveout_experimental() or 0)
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

    def _plan_for(self, arch: Arch) -> Plan:
        """The user's options come first, then their tuning, then the cost model."""
        if tuned := tuning.tuned_plan(self.problem, arch, self.options, self.allow_copies):
            return tuned
        plan = make_plan(self.problem, arch, self.options, self.allow_copies)
        may_yield = (
            self.only_faster and plan.backend != "torch" and tuning.admits_torch(self.options)
        )
        if may_yield and not measured_to_win(plan):
            rejected = {plan.kernel: "it is untuned; `hybrid tune` would time it", **plan.rejected}
            reason = f"only_faster is set, and nothing measured says that we win on {arch.name}"
            return torch_plan(normalise(self.problem), arch, reason, rejected)
        return plan


def measured_to_win(plan: Plan) -> bool:
    """Whether our benchmarks are reason enough to take an untuned GEMM from torch."""
    if plan.backend != "cute" or plan.arch is None or plan.arch.name != "sm_90":
        return False
    problem = plan.problem
    if problem.is_quantised or problem.ragged:
        return True
    if problem.tf32 and [repair.operand for repair in plan.repairs] == ["b"]:
        return False  # the copy costs more than our kernel gains
    # In between these, our lead is within the difference between two runs.
    is_unaligned = bool(plan.repairs) or not tma_can_store(problem.out)
    is_large = min(problem.m, problem.n) >= 1024 and (plan.estimate_us or 0) >= 100
    return problem.m <= 64 or problem.batch_count > 1 or is_unaligned or is_large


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
