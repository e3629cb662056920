"""The QDQ forms that each ONNX runtime fuses into integer kernels."""
