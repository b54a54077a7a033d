import inspect
import subprocess
import sys
from pkgutil import resolve_name

from kvtier.kv_connector import _version
from tests.engines import engine_env

from .support import ROOT, release


def test_every_name_that_is_imported_exists():
    command = sys.executable, "-m", "tests.contract.imports", _version.vllm_release()
    done = subprocess.run(command, cwd=ROOT, env=engine_env(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.splitlines()[-1]
    lines = done.stdout.splitlines()
    broken = [line.removeprefix("broken: ") for line in lines if line.startswith("broken: ")]
    assert not broken, "\n".join(broken)


def test_every_kernel_that_the_cpu_host_replaces_exists():
    replaced = resolve_name("kvtier.cli._cpu_host._kernels:_REPLACEMENTS")
    gone = [
        f"the CPU host replaces {module}.{name}, which is gone"
        for module, name, _ in replaced
        if not hasattr(resolve_name(module), name)
    ]
    assert not gone, "\n".join(gone)


def test_the_bench_can_choose_vllms_own_copy_without_a_gpu():
    for page_bytes, to_device in ((4096, True), (1 << 20, True), (4096, False)):
        copy = release().page_copy(page_bytes, to_device)
        inspect.signature(copy).bind("from", "to", "sizes", is_src_access_order_any=to_device)
