"""The remote tier: objects in a bucket that a whole fleet shares. Start with `tier.py`.

Three words recur. An *object* is a span or a checkpoint of a prompt (`layout.py`). Its *stem* is
the start of the paths of all its parts (`names.py`). A block's `born` is the time at which the
first block of its chain was computed, in seconds since 1970.

The package `collection` keeps the bucket within its limits on size and age.
"""
