"""The copies that come before and after a GEMM."""
