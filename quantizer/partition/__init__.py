"""Run the user's eager code around quantized subgraphs, and guard its attributes and float weights."""
