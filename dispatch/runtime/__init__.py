"""From tensors to a launch: the plan cache, stand-ins, repacks and workspace."""
