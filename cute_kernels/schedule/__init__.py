"""Which tiles, and which slices of K, each worker computes."""
