"""The torch operator, its autograd, and its reference in plain torch."""
