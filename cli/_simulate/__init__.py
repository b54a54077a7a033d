"""`kvtier simulate`."""
