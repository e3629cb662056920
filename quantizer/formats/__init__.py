"""One writer for each file format, with the session that runs its files."""
