"""The saved directory. See docs/format.md."""
