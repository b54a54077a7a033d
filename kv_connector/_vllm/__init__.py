"""Uses of vLLM's internals. tests/test_vllm_contract.py checks what these modules rely on."""
