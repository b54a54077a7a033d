# An example that was not run: no image has been built from it.
# From the repository's root: docker build -f examples/deploy/Dockerfile -t kvtier:local .
FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /src/
COPY events /src/events
COPY tiering /src/tiering
COPY kv_connector /src/kv_connector
COPY cli /src/cli
COPY examples/router.py /opt/router.py
RUN python3 -m pip install --no-cache-dir '/src[ray,remote]' && rm -r /src \
    && useradd --uid 10001 --home-dir /cache app && install -d -o app /cache /kv

# vLLM keeps models and compiled kernels under HOME. Mount volumes on /cache and /kv.
USER 10001
WORKDIR /cache
ENV HOME=/cache VLLM_NO_USAGE_STATS=1
ENTRYPOINT ["vllm", "serve"]
CMD ["Qwen/Qwen3-8B", "--kv-transfer-config", "{\"kv_connector\": \"KVTierConnector\", \"kv_role\": \"kv_both\", \"kv_connector_extra_config\": {\"host_size\": \"32GiB\", \"disk_path\": \"/kv/store\", \"disk_size\": \"200GiB\"}}"]
