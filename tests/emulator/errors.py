class KernelError(Exception):
    """The kernel did something that would hang, trap or be undefined on a GPU."""


class DeadlockError(KernelError):
    """Every warp of a cluster waits, and nothing is in flight."""


class UnmodelledError(KernelError):
    """The kernel may be right, but it uses something that the emulator lacks."""
