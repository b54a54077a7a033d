"""How fast copies are, and what pinning costs the model."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from kvtier.cli._bench import copies as _bench_copies
from kvtier.tiering._config.memory import free_memory
from kvtier.tiering._worker.arena import Arena
from kvtier.tiering._worker.copy.device import TorchDevice

BUFFER = 8 << 20


def copies(run):
    size, rounds = run.size((256 << 20, 15), (4 << 20, 1))
    for figure in _bench_copies.measure(size, rounds, with_vllm=True):
        run.figures.setdefault(figure.work, {})[figure.who] = figure._asdict()
    for pages, (page, _) in _bench_copies.PAGES.items():
        for work in (f"Device to host, {pages}", f"Host to device, {pages}"):
            _, ours, *theirs = run.figures[work].values()
            if page >= 64 << 10:
                run.aim(f"{work}, over a contiguous copy", ours["ratio"], at_least=0.9)
            for peer in theirs:
                run.aim(f"{work}, over vLLM's", ours["median"] / peer["median"], at_least=1)


def pinning(run):
    """Steps are many short kernels, launched one by one, which is where a held lock shows most."""
    buffers = min(run.size(8 << 30, 256 << 20), free_memory()[0] // 4) // BUFFER
    cache = torch.zeros((4, BUFFER), dtype=torch.uint8, device=run.device)
    state = torch.rand(256, 256, device=run.device)
    device = TorchDevice([[cache]])
    run.figures["path"] = device.attach(Arena.create(buffers, BUFFER), "auto", 2)

    def steps(while_true):
        taken = []
        while not taken or while_true():
            began = time.perf_counter()
            for _ in range(run.size(500, 10)):
                state.sigmoid_()
            device.compute().record().synchronize()
            taken.append((time.perf_counter() - began) * 1e3)
        taken.sort()
        return {
            "steps": len(taken),
            "mean": statistics.mean(taken),
            "median": statistics.median(taken),
            "99th percentile": taken[len(taken) * 99 // 100],
            "worst": taken[-1],
        }

    def for_a_second():
        deadline = time.monotonic() + 1
        return steps(lambda: time.monotonic() < deadline)

    def free_bytes():
        return torch.cuda.mem_get_info()[0] if run.gpu else None

    for_a_second()
    milliseconds = run.figures["step, ms"] = {"before": for_a_second()}
    free = run.figures["free device bytes"] = {"before": free_bytes()}
    with ThreadPoolExecutor(1) as pool:
        began, pinned = time.monotonic(), pool.submit(device.pin, buffers)
        milliseconds["while pinning"] = steps(lambda: not pinned.done())
        pinned.result()
    run.figures.update({"pinned bytes": buffers * BUFFER, "seconds": time.monotonic() - began})
    free["after"], milliseconds["after"] = free_bytes(), for_a_second()
