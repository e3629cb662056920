"""Annotation, calibration statistics, equalization scales and quantization parameters."""
