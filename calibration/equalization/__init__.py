"""Scale the channels of a tensor so that one set of quantization parameters suits all. See docs/noise_model.md."""
