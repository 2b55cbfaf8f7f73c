"""Unchanged transformers models, with `hybrid.enable()` as the only trace of this package."""
