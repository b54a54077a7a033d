"""The disk tier. `tier.py` joins its scheduler side to its worker side."""
