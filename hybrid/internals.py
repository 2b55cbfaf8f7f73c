"""Parts of torch that have no types, or whose public form costs a second to import Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])

Library: Callable[[str, str], Any] = torch.library.Library
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` without its wrapper. Dynamo would take even a kernel's frame."""
    vars(function)["_torchdynamo_disable"] = True
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls the function, and takes its result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
