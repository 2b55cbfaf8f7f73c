"""Blackwell GEMMs that others wrote, run in the emulator as a check of the emulator itself.

Each module is a script, since QuACK patches the DSL and Triton compiles only where it does not
interpret. It runs the cases that are named, or else all, and prints the instructions that they use.
"""
