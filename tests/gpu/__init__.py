"""kvtier's main job on a GPU, and its speed there: `python -m tests.gpu`.

Each part is a function that takes a `Run`, puts its figures there as it goes, and raises if kvtier
is wrong. A missed aim for speed is reported, and is not a failure.
"""

from dataclasses import dataclass, field
from pathlib import Path


class NeedsGpu(Exception):
    """This part has no form that runs on the CPU host."""


@dataclass
class Run:
    gpu: bool
    folder: Path  # For the part's own files. It is removed afterwards.
    vllm_args: list[str]
    figures: dict = field(default_factory=dict)
    aims: list[dict] = field(default_factory=list)

    @property
    def device(self):
        return "cuda" if self.gpu else "cpu"

    def size(self, on_gpu, on_cpu):
        return on_gpu if self.gpu else on_cpu

    def aim(self, what, value, at_least=None, at_most=None):
        """The aims are for a GPU, so the CPU host's figures get no verdict."""
        bound = {"at_least": at_least} if at_most is None else {"at_most": at_most}
        met = value >= at_least if at_most is None else value <= at_most
        self.aims.append({"what": what, "value": value, **bound, "met": met if self.gpu else None})

    def server(self, model, *args, **env):
        from tests.engines import Server

        if self.gpu:
            env |= {"KVTIER_CPU_HOST": "0", "PYTHONPYCACHEPREFIX": ""}
        return Server(model, "--disable-uvicorn-access-log", *args, *self.vllm_args, env=env)
