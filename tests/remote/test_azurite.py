"""The remote tier against Azurite, Microsoft's emulator, in a namespace with only loopback."""

import base64
import contextlib
import email.utils
import hashlib
import hmac
import http.client
import os
import socket
import subprocess
import sys

import pytest

from kvtier.tiering._remote.bucket import FOLDER, Bucket
from tests.cluster.nodes import Node, isolation_works
from tests.operations.support import ROOT, kvtier, reported
from tests.stores import eventually, kv, sequence

from .support import SPAN_BYTES, Place

pytestmark = pytest.mark.soak

AZURITE = ROOT / "build/azurite/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "kvtiertest", base64.b64encode(b"a key for these tests alone").decode()
PORT = 10_000
ENV = {
    "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
    "AZURE_STORAGE_ACCOUNT_KEY": KEY,
    "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{PORT}/{ACCOUNT}",
}


def make_container(name):
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *(f"{key}:{value}" for key, value in headers.items())]
    lines += [f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"]
    signature = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), hashlib.sha256)
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        connection.request("PUT", f"/{ACCOUNT}/{name}?restype=container", headers=headers)
        assert connection.getresponse().status == 201


def is_listening():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", PORT))


def test_the_tier_and_its_commands_work(tmp_path):
    if not (AZURITE.exists() and isolation_works()):
        pytest.skip(
            "it needs Azurite, which `make soak` installs with npm, and a network namespace"
        )
    options = "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"
    env = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with contextlib.closing(Node("127.0.0.1", isolated=True)) as node, node.inside():
        server = subprocess.Popen([AZURITE, *options], env=env, cwd=tmp_path)
        try:
            eventually(is_listening)
            make_container("box")
            # obstore's threads may be older than the namespace, so the client is a new process.
            client = [sys.executable, "-m", __name__, tmp_path]
            subprocess.run(client, env=os.environ | ENV, cwd=ROOT, check=True)
        finally:
            server.kill()
            server.wait()


def use_it(folder):
    place = Place("az://box/kv", folder)
    key = "--key-file", place.key
    assert "can be read and written" in kvtier("check", place.settings(host_size="64MiB")).stdout
    missing = kvtier(
        "check", place.settings(host_size="64MiB", remote_url="az://nothing"), "--json"
    )
    assert missing.exit_code == 1 and "404" in missing.stdout

    with place.open(remote_size=40 * SPAN_BYTES) as store:
        for seed in range(20):
            store.insert(tokens := sequence(1024, seed), *kv(tokens), salt="a tenant")
            assert store.flush() and sum(place.sizes().values()) <= 41 * SPAN_BYTES
        assert store.counts()["remote_collections"]
    assert place.served(tokens, "a tenant") == 1024
    assert reported("store", "verify", place.url, *key)["ok"]

    paths = [path.removeprefix(f"{FOLDER}/") for path in place.objects()]
    Bucket(place.url, 10).delete([*(f"missing/{n}" for n in range(300)), *paths[4:]])
    assert len(place.objects()) == 4
    assert kvtier("purge", "--salt", "a tenant", place.url, *key, "--yes").exit_code == 0
    assert not place.objects()


if __name__ == "__main__":
    use_it(ROOT / sys.argv[1])
