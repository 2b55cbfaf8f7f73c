"""Layers that are compositions of the products."""
