"""What runs in vLLM's scheduler process. Start with `manager.py`."""
