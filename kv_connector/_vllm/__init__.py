"""Uses of vLLM's internals. tests/connector/test_vllm_contract.py checks what they rely on."""
