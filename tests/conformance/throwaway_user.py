"""Uses a copy of kvtier that has the example tier registered, and prints what it saw as JSON."""

import json
import sys

import numpy as np
from typer.testing import CliRunner

from kvtier.cli._app import app
from kvtier.tiering import TieredStore, _registry
from kvtier.tiering._runtime import control

TOKENS = list(range(64))
KV = np.arange(2 * 64 * 8, dtype="float16").reshape(2, 1, 64, 1, 8)
SALTS = ("leaving", "staying")


def kvtier(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return {"status": result.exit_code, "output": result.output}


def read(store, salt):
    buffers = np.zeros_like(KV)
    count = store.read(TOKENS, *buffers, salt=salt)
    assert np.array_equal(buffers[:, :, :count], KV[:, :, :count])
    return count


def main(url):
    control.listed_engines = set  # The purge must not reach any engine that runs on this machine.
    settings = {"host_size": "1MiB", "folder_url": url, "folder_size": "1MiB"}

    def open_store():
        return TieredStore("m", layers=1, heads=1, head_size=8, dtype="float16", **settings)

    seen = {"source": _registry.__file__}
    seen["check"] = kvtier("check", json.dumps(settings))
    seen["misspelt"] = kvtier("check", json.dumps({"folder_url": url, "folder_sise": "1MiB"}))
    seen["declared"] = _registry.metric_series()["folder_scans"].kind
    with open_store() as store:
        for salt in SALTS:
            store.insert(TOKENS, *KV, salt=salt)
    with open_store() as store:
        seen["read_before"] = [read(store, salt) for salt in SALTS]
        seen["counts"] = store.counts()
    seen["list"] = kvtier("store", "list", url)
    seen["purge"] = kvtier("purge", "--salt", SALTS[0], url, "--yes")
    with open_store() as store:
        seen["read_after"] = [read(store, salt) for salt in SALTS]
    seen["has_imported_vllm"] = "vllm" in sys.modules
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
