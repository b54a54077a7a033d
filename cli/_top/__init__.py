"""`kvtier top`."""
