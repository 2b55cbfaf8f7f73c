"""Portable kernels in Triton. `config` is plain Python; everything else imports Triton."""
