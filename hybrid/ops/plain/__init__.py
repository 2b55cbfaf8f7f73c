"""The short path of alpha * a @ b + beta * addend, which all gradients are made of."""
