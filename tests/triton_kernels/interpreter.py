"""Sparing Triton's interpreter two thirds of its time, none of which changes a result."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock


@contextmanager
def quick_interpreter():
    """It patches its language once for each launch, and not again for every function that it calls.

    Nor does it work out the overflow of each integer operation, which only a debug build asserts.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    own_launch, own_patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    builder, patched = interpreter.interpreter_builder, set()
    assert not builder.options.debug

    def launch(*arguments, **keywords):
        patched.clear()
        return own_launch(*arguments, **keywords)

    def patch(function):
        sees_tl = function.__globals__.get("tl") is tl  # Triton's own functions see only its core
        if sees_tl in patched:
            return None
        patched.add(sees_tl)
        return own_patch(function)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(interpreter, "_patch_lang", patch),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield
