"""The Triton kernels as a GPU without a CuTe kernel runs them. See `python -m bench.portable`."""
