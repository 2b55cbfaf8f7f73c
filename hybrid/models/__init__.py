"""Converting whole models. transformers and timm are known by their classes' names alone."""
