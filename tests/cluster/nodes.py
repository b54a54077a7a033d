"""A real Ray cluster on this machine, which reaches nothing beyond itself.

Where this user may make network namespaces, each node has its own, and a cable to the other. They
then share no socket, as on two machines. Elsewhere both are on loopback.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.engines import alive, engine_env, free_port

_CLONE_NEWNET = 0x40000000
# Without the dashboard's packages a node starts much sooner.
_LEAN = "import sys; sys.modules['ray.dashboard.optional_deps'] = None\n"
_START = "from ray.scripts.scripts import main; main()"
_JOIN = "import json, sys, ray\nray.init(sys.argv[1], log_to_driver=False, logging_level='ERROR')\n"


def eventually(check, seconds=120):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.05)
    return result


def _isolation_works():
    trial = ["unshare", "--net", "ip", "link", "add", "type", "veth"]
    tools = shutil.which("unshare") and shutil.which("ip")
    return bool(tools) and not subprocess.run(trial, capture_output=True).returncode


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Node:
    def __init__(self, number, isolated):
        self.ip = f"10.77.0.{number}" if isolated else "127.0.0.1"
        self.ray = self.holder = None
        self._seen = set()
        if isolated:
            command = ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; exec cat"]
            self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.holder.stdout.readline()

    @contextlib.contextmanager
    def inside(self):
        """The sockets, threads and processes that this thread makes are on this node."""
        if not self.holder:
            yield
            return
        with (
            open("/proc/thread-self/ns/net") as old,
            open(f"/proc/{self.holder.pid}/ns/net") as new,
        ):
            _enter(new)
            try:
                yield
            finally:
                _enter(old)

    def processes(self, title=""):
        """Ray's living processes on this node, with this in their command line."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.ray.pid)
            self._seen.update([root, *root.children(recursive=True)])
        for process in filter(alive, self._seen):
            with contextlib.suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes() if self.ray else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        self.kill()
        if self.ray:
            self.ray.wait()
        if self.holder:
            self.holder.communicate()


class Cluster:
    """Each node has one CPU. The first is the head, and claims two GPUs, which vLLM places by."""

    def __init__(self, count=2, *head_options):
        self.isolated = _isolation_works()
        self.nodes = [Node(number + 1, self.isolated) for number in range(count)]
        self.address = f"{self.nodes[0].ip}:{free_port()}"
        self.env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(self.isolated)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self._head_options = head_options or ["--include-dashboard=false"]
        self._launcher = _START if head_options else _LEAN + _START
        # Not pytest's folder, whose path is too long for Ray's Unix sockets.
        self._home = Path(tempfile.mkdtemp(prefix="ray"))

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        for node in self.nodes:
            node.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def ask(self, expression):
        """Evaluate an expression in a driver of its own."""
        code = f"{_JOIN}print(json.dumps({expression}))"
        return json.loads(self.run("-c", code, self.address).splitlines()[-1])

    def node_ids(self):
        """The head's comes first. Ray lists them in no fixed order."""
        nodes = self.ask("[('GPU' not in n['Resources'], n['NodeID']) for n in ray.nodes()]")
        return [node_id for _, node_id in sorted(nodes)]

    def run(self, *arguments, **env):
        """Run Python on the head's node, and give what it printed."""
        with self.nodes[0].inside():
            done = subprocess.run(
                [sys.executable, *map(str, arguments)],
                env=engine_env(**self.env, RAY_ADDRESS=self.address) | env,
                capture_output=True,
                text=True,
                timeout=550,
            )
        assert not done.returncode, done.stdout[-4000:] + done.stderr[-8000:]
        return done.stdout

    def processes(self, title):
        return [process for node in self.nodes for process in node.processes(title)]

    def _start(self):
        if self.isolated:
            self._lay_cables()
        # Without this file, a head asks cloud metadata addresses where it runs.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        env = engine_env(HOME=str(self._home), HF_HOME=hub, RAY_worker_niceness="0", **self.env)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        for number, node in enumerate(self.nodes):
            env["VLLM_HOST_IP"] = node.ip
            role = [f"--address={self.address}", "--num-gpus=0"]
            if not number:
                port = self.address.split(":")[1]
                role = ["--head", f"--port={port}", f"--temp-dir={self._home}", "--num-gpus=2"]
                role += self._head_options
            command = [
                *(sys.executable, "-c", self._launcher, "start", "--block", *role),
                *(f"--node-ip-address={node.ip}", "--num-cpus=1"),
                *(f"--object-store-memory={512 << 20}", "--disable-usage-stats"),
                *("--min-worker-port=0", "--max-worker-port=0"),
                f"--dashboard-agent-listen-port={free_port()}",
            ]
            with node.inside(), open(self._home / f"node{number}.log", "w") as out:
                node.ray = subprocess.Popen(command, env=env, stdout=out, stderr=out)
            log = self._home / f"node{number}.log"
            eventually(lambda n=node, log=log: "--block" in log.read_text() or n.ray.poll(), 240)
            assert node.ray.poll() is None, log.read_text()

    def _lay_cables(self):
        head, *others = self.nodes
        lines = [
            "link add name hub type bridge",
            f"addr add {head.ip}/24 dev hub",
            "link set hub up",
        ]
        for number, node in enumerate(others):
            lines.append(
                f"link add name to{number} type veth peer name up0 netns {node.holder.pid}"
            )
            lines.append(f"link set to{number} master hub up")
        _configure(head, lines)
        for node in others:
            _configure(node, [f"addr add {node.ip}/24 dev up0", "link set up0 up"])


def _configure(node, lines):
    with node.inside():
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)
