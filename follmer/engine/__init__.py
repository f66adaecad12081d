"""The fitted model: its path, solver tables, networks and file, and sampling from it in chunks."""
