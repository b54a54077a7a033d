"""What a check of the weights costs, and a sample of them.

    python -m benchmarks.weight_checks

It runs on the GPU if there is one. The model has as many modules and tensors as Llama 3 70B, at
several sizes. The ceiling is one sum over as many bytes, which reads each of them once.
"""

import statistics
import time
from types import SimpleNamespace

import torch

from kvtier.kv_connector._vllm.model_tensors import WorkerModel
from kvtier.kv_connector._weights.watch import WeightWatch

LAYERS = 80
MATRICES = 4
NORMS = 2
MODULES_WITHOUT_WEIGHTS = 7
ROUNDS = 7


def model_of(size):
    columns = max(size // (LAYERS * MATRICES * 2 * 1024), 1)

    def layer():
        matrices = (torch.nn.Linear(columns, 1024, bias=False) for _ in range(MATRICES))
        norms = (torch.nn.RMSNorm(1024) for _ in range(NORMS))
        others = (torch.nn.Identity() for _ in range(MODULES_WITHOUT_WEIGHTS))
        return torch.nn.Sequential(*matrices, *norms, *others).bfloat16()

    return torch.nn.Sequential(*(layer() for _ in range(LAYERS))).requires_grad_(False)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(size):
    model = model_of(size)
    size = sum(parameter.nbytes for parameter in model.parameters())
    worker = SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: None)
    watch = WeightWatch(WorkerModel(worker, SimpleNamespace(enable_eplb=False)), time.monotonic)
    plain = torch.ones(size // 8, dtype=torch.int64)
    rounds = [
        (timed(watch.check), timed(lambda: int(plain.sum())), timed(watch.sample))
        for _ in range(ROUNDS)
    ]
    assert watch.check().changes == 0
    check, _, sample = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(check / ceiling for check, ceiling, _ in rounds)
    print(
        f"{size / 1e9:.3f} GB: a check takes {check * 1e3:.0f} ms, {ratio:.1f} times the ceiling;"
        f" a sample takes {sample * 1e3:.1f} ms of the model's thread"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for size in (0, 400_000_000, 4_000_000_000):
            measure(size)
