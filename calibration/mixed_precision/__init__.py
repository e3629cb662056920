"""Choose a bit width, or float, for single tensors and layers."""
