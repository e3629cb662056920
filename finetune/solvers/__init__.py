"""The solvers of a layer's fit, as pure tensor functions."""
