"""`kvtier bench`."""
