"""From accumulators to outputs, for every Triton kernel."""
