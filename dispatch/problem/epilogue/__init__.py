"""What a GEMM does between its accumulator and its outputs, as a small graph.

`graph` holds the records, and `functions` and `activations` what a node can compute. `presets`
builds the graphs of the named functions. A graph becomes a kernel's `program`, has `derivatives`
that are graphs too, and has a `reference` in torch's operators.
"""
