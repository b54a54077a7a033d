"""Every use of a vLLM internal. tests/test_vllm_contract.py checks what these modules rely on."""
