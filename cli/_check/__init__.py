"""`kvtier check`."""
