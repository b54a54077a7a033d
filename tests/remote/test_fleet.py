"""Two real engines that share only a bucket, each in a network namespace of its own."""

import contextlib

import pytest

from tests import models
from tests.cluster.nodes import Node, isolation_works
from tests.connector.test_serve import ask, device_hit
from tests.engines import Server
from tests.offline import connector
from tests.operations.support import kvtier, reported
from tests.stores import eventually, traces

pytestmark = pytest.mark.slow

SMALL = "--max-model-len", 320, "--num-gpu-blocks-override", 64
THEIRS, OTHERS = {"cache_salt": "a tenant to purge"}, {"cache_salt": "a tenant that stays"}
SECRET, KEPT = models.prompt(260, 1), models.prompt(260, 2)
NOT_STORED = {"kv_transfer_params": {"kvtier": {"store": False}}}


def test_one_command_erases_a_tenant_from_both_and_keeps_the_others(in_folder, tmp_path):
    if not isolation_works():
        pytest.skip("it needs the right to make a network namespace")
    model = models.llama(tmp_path / "model")
    engines = []
    with contextlib.ExitStack() as running:
        for name in ("first", "second"):
            node = running.enter_context(contextlib.closing(Node("127.0.0.1", isolated=True)))
            disk = {"disk_path": str(tmp_path / name), "disk_size": "16MiB", "flush": "thread"}
            transfer = connector(host_size="16MiB", **in_folder.settings(**disk))
            with node.inside():
                server = Server(model, *SMALL, "--kv-transfer-config", transfer).start()
            running.callback(server.kill)
            engines.append((node, server, tmp_path / name))
        answers = []
        for node, server, folder in engines:
            with node.inside():
                server.wait()
                server.complete(SECRET, **THEIRS)
                answers.append(device_hit(server, KEPT, **OTHERS))
            eventually(lambda: traces(folder, SECRET, THEIRS["cache_salt"]))  # noqa: B023
        eventually(lambda: len(in_folder.objects()) == 2)
        assert "no engine is running here" in kvtier("drain").stderr

        key = "--key-file", in_folder.key
        (report,) = reported("purge", "--salt", THEIRS["cache_salt"], in_folder.url, *key, "-y")[
            "salts"
        ]
        assert report["status"] == 0, report
        on_devices = [each for each in report["places"] if each["place"] == "the device"]
        assert [each["amount"] for each in on_devices] == [16, 16]
        assert len(in_folder.objects()) == 1
        for (node, server, folder), answer in zip(engines, answers, strict=True):
            assert not traces(folder, SECRET, THEIRS["cache_salt"])
            with node.inside():
                assert server.complete(SECRET, **THEIRS, **NOT_STORED).cached_tokens == 0
                assert ask(server, KEPT, **OTHERS) == (answer, {"device": 256})
            assert server.log().count(f"kvtier: purge {report['purge']} erased") == 1
            assert THEIRS["cache_salt"] not in server.log()
