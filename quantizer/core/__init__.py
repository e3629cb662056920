"""The types that every stage shares. Importing this package does not import torch."""
