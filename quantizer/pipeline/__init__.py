"""Takes a model, and each of its partitions, through the stages. `loop.py` shows the whole run."""
