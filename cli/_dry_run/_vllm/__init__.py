"""The parts of a dry run that import vLLM. Only the dry run's own process loads them."""
