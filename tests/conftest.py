import contextlib
import os
import signal
import tarfile
from pathlib import Path

import psutil
import pytest

# vLLM and Ray report usage and look for an outward address unless told not to.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Without these, obstore would ask the cloud's metadata address, or use a developer's account.
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
)

# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each of these keeps several processes busy, so they take turns.
_SERVERS = ("cli/test_demo", "cluster/", "connector/test_serve", "connector/test_replicas")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With xdist, a file's tests stay in one process, since they share engines."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        file = item.path.relative_to(Path(__file__).parent).as_posix()
        group = "servers" if file.startswith(_SERVERS) else file.replace("/", ".")
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def only_our_engines():
    """Or `kvtier purge` would reach a developer's own engines, and those of other tests."""
    from kvtier.tiering._runtime import control

    def ours(listed=control.listed_engines):
        names = set()
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                names |= {socket.laddr[1:] for socket in process.net_connections("unix")}
        return listed() & names

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(control, "listed_engines", ours)
        yield


@pytest.fixture(scope="session")
def forked():
    from tests.forked import Forker

    forker = Forker()
    yield forker
    forker.close()


# Earlier releases need this call, which conda-forge's Python lacks.
_WITH_MEMFD = """
import ctypes, os
os.memfd_create = lambda name: ctypes.CDLL(None).memfd_create(name.encode(), 1)
"""

# vLLM finds a release's plugins by the entry points that the release was installed with.
_ENTRY_POINTS = """
[vllm.general_plugins]
kvtier = kvtier.kv_connector._plugin:register
[vllm.platform_plugins]
kvtier_cpu_host = kvtier.kv_connector.cpu_host:platform_plugin
"""


def _source_of(release, tmp_path_factory):
    with tarfile.open(Path(__file__).parent / "data" / f"{release}.tar.xz") as source:
        source.extractall(folder := tmp_path_factory.mktemp(release), filter="data")
    (folder / "sitecustomize.py").write_text(_WITH_MEMFD)
    installed = folder / "kvtier-0.1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: kvtier\nVersion: 0.1.0\n")
    (installed / "entry_points.txt").write_text(_ENTRY_POINTS)
    return folder


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder for PYTHONPATH, with the source of the first release."""
    return _source_of("release-1", tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    """The same for commit 4a37c94."""
    return _source_of("release-2", tmp_path_factory)
