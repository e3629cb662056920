"""Memory, disk, processes and torch's global settings."""
