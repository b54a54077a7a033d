"""kvtier beside `NixlConnector`. Only vLLM 0.34's environment has NIXL, which Ray brings."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvtier.kv_connector._siblings import is_behind_others, order_warning
from tests import models
from tests.engines import Server
from tests.gpu.clients import served, settle
from tests.offline import connector
from tests.releases import PYTHON_0_34


def nixl(role, name="NixlConnector"):
    return {"kv_connector": name, "kv_role": role, "kv_buffer_device": "cpu"}


def multi(*children):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": list(children)},
    }


@pytest.mark.parametrize(
    ("flag", "behind", "warns"),
    [
        (connector(), False, False),
        (multi(nixl("kv_consumer"), connector()), True, False),
        (multi(connector(), nixl("kv_producer")), False, False),
        (multi(connector(), nixl("kv_consumer")), False, True),
        (multi(multi(connector()), nixl("kv_both", "NixlPushConnector")), False, True),
        (multi(nixl("kv_consumer")), False, False),
    ],
)
def test_only_the_order_that_discards_a_remote_prefill_gets_a_warning(flag, behind, warns):
    assert (is_behind_others(flag), bool(order_warning(flag))) == (behind, warns)


@pytest.mark.every_release
def test_each_child_gets_its_own_handshakes():
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    from kvtier.kv_connector._vllm.releases import release

    def child(name):
        return SimpleNamespace(
            get_handshake_metadata=lambda: name,
            set_xfer_handshake_metadata_pp_aware=lambda each: heard.extend(each.items()),
        )

    release.share_handshakes()
    outer, heard = MultiConnector.__new__(MultiConnector), []
    outer._connectors = [child("nixl"), child(None), child("kvtier")]
    outer.set_xfer_handshake_metadata_pp_aware({(0, 0): outer.get_handshake_metadata()})
    assert heard == [((0, 0), "nixl"), ((0, 0), "kvtier")]


def prefill_and_decode(folder):
    """Gives what a prefiller and two decoders, one in each order, said."""
    model, prompt = models.llama(folder / "model"), models.prompt(200)

    def engine(port, *children):
        flags = "--num-gpu-blocks-override", 48, "--max-model-len", 300
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "UCX_TLS": "tcp,self"}
        return Server(model, *flags, "--kv-transfer-config", multi(*children), env=env)

    def ask(server, tokens, **params):
        """A decoder's `cached_tokens` repeats its prefiller's, so this counts what it computed."""
        computed = partial(server.metric, "vllm:prompt_tokens_by_source", source="local_compute")
        before, so_far = served(server), computed()
        answer = server.complete(tokens, kv_transfer_params=params or None)
        return answer.tokens, answer.logprobs, computed() - so_far, dict(served(server) - before)

    def hand_over(decoder):
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        before = served(prefiller)
        params = prefiller.post("/v1/completions", body)["kv_transfer_params"]
        return dict(served(prefiller) - before), ask(decoder, prompt, **params)

    def evict(server):
        for seed in range(3):
            server.complete(models.prompt(290, 100 + seed), max_tokens=1)
        settle(server)

    said, tiers = {}, connector(host_size="8MiB", policy="lru")
    with Server(model, "--max-model-len", 300) as plain:
        said["plain"] = ask(plain, prompt)
    with engine(5600, nixl("kv_producer"), tiers) as prefiller:
        for order, port in (("right", 5610), ("wrong", 5620)):
            children = nixl("kv_consumer"), tiers
            with engine(port, *children[:: 1 if order == "right" else -1]) as decoder:
                decoder.complete(prompt[:70])
                evict(decoder)
                prefilled, remote = hand_over(decoder)
                for server in (prefiller, decoder):
                    evict(server)
                warned = "discards a remote prefill" in decoder.log()
                said[order] = [prefilled, remote, ask(decoder, prompt), warned]
    return said


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_a_remote_prefill_is_used_and_then_cached(tmp_path):
    isolated = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    command = [*isolated, PYTHON_0_34, "-m", __name__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    said = json.loads((tmp_path / "said.json").read_text())
    tokens, logprobs, *_ = said["plain"]
    for _, *answers, _ in (said["right"], said["wrong"]):
        for answer in answers:
            assert answer[:2] == [tokens, pytest.approx(logprobs, abs=1e-3)]
    prefilled, remote, again, warned = said["right"]
    assert not prefilled and remote[2] <= 1 and not remote[3]
    assert again[3] == {"host": 192} and not warned
    prefilled, remote, again, warned = said["wrong"]
    assert prefilled == {"host": 192}  # The prefiller's own tiers served it this time.
    assert remote[2:] == [200 - 64, {"host": 64}] and warned


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "said.json").write_text(json.dumps(prefill_and_decode(folder)))
