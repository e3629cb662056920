"""One module for each target, which holds it as `TARGET`. See docs/architecture.md."""
