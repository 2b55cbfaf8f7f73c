"""Moving data between global memory and a CTA."""
