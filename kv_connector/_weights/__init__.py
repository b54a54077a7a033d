"""Identifies an engine's weights, by names that survive a copy but change with the content."""
