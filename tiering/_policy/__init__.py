"""Eviction policies. `base.py` has the interface, and `registry.py` lists them."""
