"""Runs compiled kernels on CPU tensors. docs/emulator.md says what it can and cannot show.

`host` runs a kernel's launch code, `scheduler` runs the warps of each launch, and `instructions/`
says what each PTX instruction does.
"""
