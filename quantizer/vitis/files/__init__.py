"""Read and write the files of Vitis AI's PyTorch quantizer."""
