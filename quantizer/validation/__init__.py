"""Load exported files in their runtime, and check their identity, their numerics and their latency."""
