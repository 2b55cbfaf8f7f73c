"""From a function of torch code to an epilogue's graph, by running it once on stand-in values."""
