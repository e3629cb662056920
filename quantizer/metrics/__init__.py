"""Measure the error of quantized outputs against the float outputs."""
