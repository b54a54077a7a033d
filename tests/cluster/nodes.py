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
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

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


def isolation_works():
    trial = ["unshare", "--net", "ip", "link", "add", "type", "veth"]
    tools = shutil.which("unshare") and shutil.which("ip")
    return bool(tools) and not subprocess.run(trial, capture_output=True).returncode


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Node:
    def __init__(self, ip, isolated):
        self.ip = ip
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

    _cpus = 1
    _launcher = _LEAN + _START
    _head_options = ("--include-dashboard=false",)

    def __init__(self, count=2, python=sys.executable, isolated=True, **env):
        """`python` and `env` are those of the nodes, and of `run`."""
        self.isolated = isolated and isolation_works()
        self.python = python
        self._node_env = env
        self._cabled = self.isolated and count > 1
        ips = (f"10.77.0.{n + 1}" if self._cabled else "127.0.0.1" for n in range(count))
        self.nodes = [Node(ip, self.isolated) for ip in ips]
        self.address = f"{self.nodes[0].ip}:{free_port()}"
        self.env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(self._cabled)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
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

    def client_env(self):
        return engine_env(**self.env, **self._node_env, RAY_ADDRESS=self.address)

    def run(self, *arguments, program=None, cwd=None, **env):
        """Run Python on the head's node, and give what it printed."""
        with self.nodes[0].inside():
            done = subprocess.run(
                [program or self.python, *map(str, arguments)],
                env=self.client_env() | env,
                cwd=cwd,
                capture_output=True,
                text=True,
                timeout=1200,
            )
        assert not done.returncode, done.stdout[-4000:] + done.stderr[-8000:]
        return done.stdout

    def processes(self, title):
        return [process for node in self.nodes for process in node.processes(title)]

    def partitions(self, others=()):
        """How many of the directory's actors each node has."""
        return [len(set(node.processes("ray::Directory")) - set(others)) for node in self.nodes]

    def _start(self):
        if self._cabled:
            self._lay_cables()
        # Without this file, a head asks cloud metadata addresses where it runs.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        env = engine_env(HOME=str(self._home), HF_HOME=hub, RAY_worker_niceness="0", **self.env)
        env |= {"PATH": f"{Path(self.python).parent}:{env['PATH']}"} | self._node_env
        env.pop("CUDA_VISIBLE_DEVICES", None)
        for number, node in enumerate(self.nodes):
            env["VLLM_HOST_IP"] = node.ip
            role = [f"--address={self.address}", "--num-gpus=0"]
            if not number:
                port = self.address.split(":")[1]
                role = ["--head", f"--port={port}", f"--temp-dir={self._home}", "--num-gpus=2"]
                role += self._head_options
            command = [
                *(self.python, "-c", self._launcher, "start", "--block", *role),
                *(f"--node-ip-address={node.ip}", f"--num-cpus={self._cpus}"),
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


class FullRay(Cluster):
    """One node with the dashboard, the job server and metrics, for Ray's libraries.

    Where those connect by default is not known, so its network has nothing but loopback.
    """

    _cpus = 8
    _launcher = _START

    def __init__(self, python=sys.executable, **env):
        if not isolation_works():
            pytest.skip("this user cannot make a network namespace")
        super().__init__(1, python, RAY_metrics_report_interval_ms="1000", **env)
        self.dashboard = "http://127.0.0.1:8265"
        self._metrics = "http://127.0.0.1:8080"
        self._head_options = "--dashboard-host=127.0.0.1", "--metrics-export-port=8080"

    def fetch(self, url, body=None):
        """The reply's text. Raises `OSError`."""
        data = body and json.dumps(body).encode()
        token = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(url, data, {"Content-Type": "application/json", **token})
        http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with self.nodes[0].inside(), http.open(request, timeout=120) as reply:
            return reply.read().decode()

    def metric(self, name, **labels):
        """The value from each process that exports it through Ray."""
        return [
            sample.value
            for family in text_string_to_metric_families(self.fetch(self._metrics))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]


def _configure(node, lines):
    with node.inside():
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)
