"""The kernels that run between a layer's products. Each is bound by memory."""
