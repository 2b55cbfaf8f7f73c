"""The comparison with torch and with peers. docs/benchmarks.md gives the method."""
