"""The Ray driver and actors, and their supervisor. Engine processes never join Ray."""
