"""`kvtier record`."""
