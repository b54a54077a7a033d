"""`kvtier check` on commands and `--config` files, which the real vLLM reads."""

import json
import shutil

import pytest

from kvtier.tiering._config.memory import free_memory
from tests import models
from tests.cli.dry_runs import said
from tests.operations.support import flag, kvtier, reported

pytestmark = pytest.mark.slow

SMALL = {"host_size": "8MiB"}
DISK = SMALL | {"disk_path": "kv", "disk_size": "10MiB", "flush": "thread"}
YAML = """# For the chat service.
model: llama
kv-transfer-config:
  kv_connector: KVTierConnector
  kv_role: kv_both
  kv_connector_extra_config: {host_size: 8MiB}
"""
DOTTED = """vllm serve llama --enable-sleep-mode \\
    --kv-transfer-config.kv_connector KVTierConnector \\
    --kv-transfer-config.kv_role=kv_both \\
    --kv-transfer-config.kv_connector_extra_config.host_size 8MiB
"""


def serve(flags="", settings=SMALL, model="llama", **others):
    return (
        f"vllm serve {model} --kv-transfer-config '{json.dumps(flag(settings, **others))}' {flags}"
    )


def checked(*words, **how):
    result = kvtier("check", *words, "--json", **how)
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    models.llama("llama")


@pytest.mark.usefixtures("warm_vllm")
class TestWithVllm:
    @pytest.mark.every_release
    def test_dotted_flags_and_config_files_start(self, tmp_path):
        (tmp_path / "serve.yaml").write_text(YAML, "utf-8-sig", newline="\r\n")
        results = [
            checked(DOTTED),
            checked("serve.yaml"),
            checked("vllm serve --config serve.yaml"),
            checked("-", "--model", "llama", input=YAML.replace("model: llama\n", "")),
        ]
        for status, report in results:
            assert (status, report["ok"], report["tokens"]) == (0, True, {"cpu": 16_384}), report
            assert "H100" in said(report, "not checked", "gpu")

    @pytest.mark.parametrize(
        ("command", "message"),
        [
            (serve("--no-enable-prefix-caching"), "without prefix caching"),
            (YAML + "no-enable-prefix-caching: true", "without prefix caching"),
            (serve("--kv-offloading-size 4"), "replaces kvtier with OffloadingConnector"),
            ("VLLM_PLUGINS=other " + serve(), "add kvtier to VLLM_PLUGINS"),
            (
                "VLLM_PLUGINS= " + serve("", DISK, kv_connector_module_path="kvtier.kv_connector"),
                "add kvtier to VLLM_PLUGINS",
            ),
            (serve("--prefix-caching-hash-algo xxhash", DISK), "set PYTHONHASHSEED"),
            (serve("--load-format tensorizer", DISK), "use another format"),
            (serve("--kv-events-config.enable_kv_cache_events true", DISK), "cannot encrypt that"),
            (serve("--max-model-lenn 5"), "unrecognized arguments: --max-model-lenn"),
            # These mention hardware, but no GPU would change them.
            (serve("--gpu-kernels cuda"), "unrecognized arguments: --gpu-kernels cuda"),
            (serve("--kv-cache-memory-bytes 1"), "No available memory for the cache blocks"),
            (serve("--chat-template ./absent.jinja"), "absent.jinja"),
            ("vllm serve llama --config absent.yaml", "absent.yaml"),
            # The machine settles it, although the model cannot be fetched.
            (serve("", {"host_size": "900TiB"}, "nobody/nothing"), "lower host_size"),
            (serve("--max-model-len 99999"), "greater than the derived max_model_len"),
            (serve("-tp 3"), "divisible by tensor parallel size"),
            (serve("--enable-auto-tool-choice --tool-call-parser x"), "invalid tool call parser"),
            ("vllm serve llama", "no --kv-transfer-config"),
            (serve("", {"host_size": 64}), "missing a unit"),
            (serve("", {"host_size": "9KiB"}), "give it at least"),
            (
                serve("", {"connectors": [flag(SMALL)]}, kv_connector="MultiConnector"),
                '"recompute" to the outer',
            ),
        ],
        ids=lambda value: value[-28:],
    )
    def test_what_would_not_start_is_one_error(self, command, message, monkeypatch):
        monkeypatch.delenv("PYTHONHASHSEED", raising=False)
        status, report = checked(command)
        (error,) = (f["message"] for f in report["findings"] if f["level"] == "error")
        assert (status, report["ok"]) == (1, False) and message in error

    def test_the_commands_local_ranks_must_all_fit(self, tmp_path):
        third = {"host_size": free_memory()[0] // 3, "disk_size": shutil.disk_usage(".").free // 3}
        status, report = checked(serve("-dp 4", DISK | third))
        assert status == 1
        for subject in ("memory", "disk"):
            assert "4 data-parallel ranks" in said(report, "error", subject)
        assert checked(serve("-dp 4 --data-parallel-size-local 1", DISK | third))[0] == 0
        assert checked(serve("-dp 4", DISK | third), "--sizes-only")[0] == 0

    def test_an_engine_on_several_machines_has_only_part_of_its_host_tier_here(self):
        large = {"host_size": free_memory()[0] * 4 // 3}
        assert checked(serve("-tp 2", large))[0] == 1
        assert checked(serve("-tp 2 --nnodes 2", large))[0] == 0
        status, report = checked(serve("-tp 2 --distributed-executor-backend ray", large))
        assert status == 0 and "Ray chooses" in said(report, "not checked", "machine")

    @pytest.mark.parametrize(
        ("command", "message"),
        [
            (serve(model="nobody/nothing"), "could not get or read the model's config"),
            (serve("-tp 2048", model="wide"), "may depend on the GPU"),
        ],
        ids=["model", "gpu"],
    )
    def test_what_cannot_be_judged_here_gets_no_verdict(self, command, message):
        shutil.copytree("llama", "wide")
        status, report = checked(command)
        assert (status, report["ok"]) == (2, None)
        assert message in said(report, "not checked", "command")

    def test_a_config_can_stand_for_a_model_that_cannot_be_fetched(self):
        flags = "--kv-cache-dtype fp8 --reasoning-parser qwen3 --tokenizer nobody/else"
        command = serve(flags, model="nobody/nothing")
        models.wide_llama("wide", layers=2, kv_heads=4, head_size=64)
        assert reported("check", command, "--model", "wide")["bytes_per_token"] == 2 * 2 * 4 * 64

    def test_a_model_that_cannot_be_built_here_is_not_checked(self):
        """No kernel of an H100 takes heads as small as this one's."""
        status, report = checked(serve(model=models.mla("mla")))
        assert (status, report["bytes_per_token"]) == (0, None)
        assert "could not build it" in said(report, "not checked", "model")

    def test_kvtier_before_nixl_on_a_decoder_is_a_warning(self):
        nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
        outer = {"kv_connector": "MultiConnector", "kv_load_failure_policy": "recompute"}
        status, report = checked(serve("", {"connectors": [flag(SMALL), nixl]}, **outer))
        assert status == 0 and "NixlConnector" in said(report, "warning", "settings"), report

    def test_a_drafters_layers_count(self):
        drafts = {"method": "draft_model", "model": "llama", "num_speculative_tokens": 2}
        report = reported("check", serve(f"--speculative-config '{json.dumps(drafts)}'"))
        assert report["bytes_per_token"] == 2 * 512
