"""Reads the user's batches, and records the inputs of each partition of the model."""
