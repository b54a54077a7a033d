"""`kvtier purge`."""
