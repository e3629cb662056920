"""Passes that edit a quantized network in place and keep its results. A `FileFormat` lists those that it needs."""
