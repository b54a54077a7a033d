"""What a tier declares, and the settings of a whole cache. Start with `spec.py`."""
