"""The `options` context manager."""

from collections.abc import Iterator
from contextlib import contextmanager

from .dispatch.internals import never_compiled
from .dispatch.problem.options import changed, using
from .dropin import following_options


@contextmanager
@never_compiled
def options(
    *,
    backend: str | None = None,
    arch: str | None = None,
    split_k: int | None = None,
    split_k_mode: str | None = None,
    batch_invariant: bool | None = None,
    sm_count: int | None = None,
    compile: str | None = None,
    autotune: bool | None = None,
) -> Iterator[None]:
    """Steer the GEMMs of the current thread. What is left out keeps its value from outside.

    The options also hold for compiled code that runs in the block, and for the backward pass of
    calls made in it, even after it has ended.

    Args:
        backend: "cute", "triton" or "torch". A forced back end raises instead of falling back.
        arch: Plan and generate code as for this GPU, such as "sm_80".
        split_k: Cut K into this many slices, as far as K and the workspace allow. 1 forbids it.
        split_k_mode: "serial" or "parallel".
        batch_invariant: Give a row the same bits whatever M is and wherever the row sits.
        sm_count: Plan for this many SMs, leaving the others to other kernels.
        compile: What a call does while its fastest kernel compiles. With "auto" a general kernel
            gives the same bits, "wait" waits, and "background" lets torch run where "auto" waits.
        autotune: Time the likeliest kernels and torch on each shape that keeps being used, and
            keep the winner in the tuning file. A shape's bits may change once, when it is timed.
    """
    chosen = changed(
        backend=backend,
        arch=arch,
        split_k=split_k,
        split_k_mode=split_k_mode,
        batch_invariant=batch_invariant,
        sm_count=sm_count,
        compile=compile,
        autotune=autotune,
    )
    with following_options(chosen), using(chosen):
        yield
