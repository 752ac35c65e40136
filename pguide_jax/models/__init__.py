"""Flax Linen modules. Weights are float32; `dtype` is the type of their matmuls."""
