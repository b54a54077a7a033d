"""What runs in each of vLLM's workers. Start with `worker.py`."""
