"""Traces a model into a graph, and checks the graph against the model."""
