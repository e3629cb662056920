"""Layer-wise reconstruction: fit the integer weights of each layer to its float outputs."""
