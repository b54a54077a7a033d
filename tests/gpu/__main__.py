"""Runs kvtier on this machine's GPU, and writes one JSON report.

It needs no network, no Ray and no downloaded model. Each part has a process of its own and a time
limit, so that a crash or a hang costs only that part.
"""

import argparse
import contextlib
import importlib
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from . import NeedsGpu, Run

ROOT = Path(__file__).parents[2]
SECONDS = 465  # With the start and the last part's grace, that is eight minutes.
_GRACE_SECONDS = 5
_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "none",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_CPU_ENV = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Part(NamedTuple):
    function: str
    seconds: float
    alone: bool = True  # It is timed, or takes all the GPU's memory.


PARTS = {
    "copies": Part("stress.copy_tests", 120, alone=False),
    "batches": Part("stress.many_copies", 120, alone=False),
    "soak": Part("soak.soak", 120, alone=False),
    "eager": Part("engine.eager", 180, alone=False),
    "speed": Part("speed.copies", 90),
    "pinning": Part("speed.pinning", 60),
    "graphs": Part("engine.graphs", 180),
    "serving": Part("serving.compare", 300),
}
_DESCRIBE = """
import json, torch
card = torch.cuda.is_available() and torch.cuda.get_device_properties(0)
print(json.dumps(card and {"name": card.name, "bytes": card.total_memory}))
"""


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"all, or some of: {' '.join(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="run small, on the CPU host")
    parser.add_argument("--report", type=Path, default="gpu-report.json", help="%(default)s")
    parser.add_argument("--folder", type=Path, help="for temporary files, the disk tier among them")
    parser.add_argument("--vllm-args", default="", help="more for vllm serve: --vllm-args='...'")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if options.in_process:
        return _run_here(options)
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder {str(options.folder)!r} is not a folder")

    deadline = time.monotonic() + SECONDS
    report = {"machine": _machine(None if options.cpu else _find_gpu()), "parts": {}}
    try:
        options.report.write_text(json.dumps(report))
    except OSError as error:
        parser.error(f"the report cannot be written: {error}")
    names = [name for name in PARTS if name in (options.parts or PARTS)]
    together = [name for name in names if not PARTS[name].alone]
    for group in filter(None, (together, *([name] for name in names if name not in together))):
        with ThreadPoolExecutor(len(group)) as pool:
            outcomes = pool.map(lambda name: _run_apart(name, options, deadline), group)
            for name, outcome in zip(group, outcomes, strict=True):
                report["parts"][name] = outcome
                _show(name, outcome)
        options.report.write_text(json.dumps(report, indent=1) + "\n")
    failed = [name for name, part in report["parts"].items() if part["status"] == "failed"]
    print(f"Failed: {', '.join(failed)}." if failed else "No part failed.", end=" ")
    print(f"The report is {options.report}.")
    return int(bool(failed))


def _find_gpu():
    probe = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True)
    if probe.returncode:
        sys.exit(f"torch cannot look for a GPU: {probe.stderr.strip().splitlines()[-1]}")
    if not (card := json.loads(probe.stdout.splitlines()[-1])):
        sys.exit("torch finds no GPU on this machine. Add --cpu to rehearse on the CPU host.")
    with contextlib.suppress(OSError):
        card["driver"] = Path("/proc/driver/nvidia/version").read_text().splitlines()[0]
    return card


def _machine(card):
    versions = {name: metadata.version(name) for name in ("kvtier", "vllm", "torch", "triton")}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {"gpu": card, "cores": os.cpu_count(), "memory": memory, **versions} | {
        "python": platform.python_version()
    }


def _run_apart(name, options, deadline):
    began = time.monotonic()
    if (seconds := min(PARTS[name].seconds, deadline - began)) < 1:
        return {"status": "failed", "seconds": 0, "error": "earlier parts used up the time"}
    env = os.environ | _ENV | (_CPU_ENV if options.cpu else {})
    with tempfile.TemporaryDirectory(prefix="kvtier-gpu-", dir=options.folder) as temporary:
        folder = Path(temporary).absolute()
        result, log = folder / "result.json", folder / "log"
        command = [sys.executable, "-m", __package__, name, "--in-process", "--report", result]
        command += [
            "--folder",
            folder,
            f"--vllm-args={options.vllm_args}",
            *["--cpu"] * options.cpu,
        ]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **streams)
        late = not _ends(child, seconds)
        if late:
            child.terminate()
            _ends(child, _GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # With any engine that it started.
        status = child.wait()
        outcome = {"status": "failed", "error": f"its process ended with status {status}"}
        if result.exists():
            outcome = json.loads(result.read_text())
        if late:
            error = f"it took over {seconds:.0f} s. {outcome.get('error', '')}"
            outcome |= {"status": "failed", "error": error}
        if outcome["status"] == "failed":
            outcome["log"] = log.read_text(errors="replace")[-20_000:]
    return outcome | {"seconds": round(time.monotonic() - began, 1)}


def _ends(process, seconds):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _run_here(options):
    run = Run(not options.cpu, options.folder, shlex.split(options.vllm_args))

    def end(**outcome):
        options.report.write_text(json.dumps(outcome | {"figures": run.figures, "aims": run.aims}))
        os._exit(0)  # A thread may be stuck in the driver.

    def out_of_time(_, frame):
        end(status="failed", error=f"It was at:\n{''.join(traceback.format_stack(frame))}")

    signal.signal(signal.SIGTERM, out_of_time)
    module, _, function = PARTS[options.parts[0]].function.rpartition(".")
    try:
        getattr(importlib.import_module(f".{module}", __package__), function)(run)
    except NeedsGpu as reason:
        end(status="skipped", reason=str(reason))
    except Exception:
        end(status="failed", error=traceback.format_exc())
    end(status="passed")


def _show(name, outcome):
    print(f"{name:8} {outcome['status']:8} {outcome['seconds']:4.0f} s", outcome.get("reason", ""))
    for aim in outcome.get("aims", ()):
        if aim["met"] is False:
            print(f"    missed its aim: {aim['what']}: {aim['value']:.3f}")
    for line in outcome.get("error", "").splitlines()[-5:]:
        print(f"    {line}")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
