"""GEMM kernels in the CuTe DSL, and the parts that Hopper and Blackwell share.

`spec` and each architecture's `config` are plain Python, so that planning never imports the DSL.
Everything else is traced.
"""
