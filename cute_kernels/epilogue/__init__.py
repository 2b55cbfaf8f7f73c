"""From accumulators to outputs, on every architecture."""
