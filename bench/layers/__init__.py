"""The layers and converted models, beside torch and their peers: `python -m bench.layers`."""
