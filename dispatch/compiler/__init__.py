"""Turning a kernel's config into code that this process can launch.

`pool` deals each `kernel` that the `cache` lacks to a `worker`, whose process runs `child`. `cute`
and `triton` are the two kinds of kernel. Workers import this package, so it must not import torch.
"""
