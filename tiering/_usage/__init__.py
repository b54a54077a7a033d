"""Bookkeeping that explains a cache to its operator. No decision of the cache depends on it."""
