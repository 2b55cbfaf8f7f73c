"""The portable GEMM, in its dense and grouped forms."""
