"""The remote tier: objects in a bucket that a whole fleet shares. Start with `tier.py`."""
