"""A real engine's memory and disk use while it writes `disk_size` 12 times, and its idle cost.

python -m benchmarks.endurance
"""

import os
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.engines import engine_env

os.environ.update(engine_env(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR"))

from tests import models
from tests.inside import Inside
from tests.offline import Offline, connector
from tests.stores import du

DISK = 16 << 20
IDLE_SECONDS = 20


def cpu_seconds(me):
    ours = {t.native_id for t in threading.enumerate() if t.name.startswith("kvtier")}
    threads = {t.id: t.user_time + t.system_time for t in me.threads()}
    return {
        "kvtier's threads": sum(threads[number] for number in ours),
        "the engine's other threads": sum(t for n, t in threads.items() if n not in ours),
        "the helper and its Ray": sum(sum(p.cpu_times()[:2]) for p in me.children(recursive=True)),
    }


def main(folder):
    settings = {"host_size": "4MiB", "disk_path": str(folder / "kv"), "disk_size": DISK}
    settings["events_endpoint"] = f"ipc://@{folder}"
    engine = Offline(str(models.llama(folder / "model")), connector(**settings), block_size=64)
    me = psutil.Process()
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    totals = Inside.of(engine.llm).stats.totals
    peak = 0
    for times in range(1, 13):
        while totals["transfer_bytes:host_to_disk"] < times * DISK:
            engine.fill()
            peak = max(peak, du(folder / "kv"))
        resident = me.memory_info().rss / 2**20
        print(f"{times} times disk_size: {resident:.1f} MiB resident, du {peak / DISK:.3f} of it")

    time.sleep(2)
    before = cpu_seconds(me)
    time.sleep(IDLE_SECONDS)
    for name, seconds in cpu_seconds(me).items():
        print(f"idle, {name}: {(seconds - before[name]) / IDLE_SECONDS:.2%} of a core")
    print("the connector asks for steps:", scheduler.connector.has_pending_push_work())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
