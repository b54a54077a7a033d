"""`TieredStore`, which runs a manager and a worker in one process, without vLLM."""
