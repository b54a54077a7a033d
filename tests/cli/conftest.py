from importlib import metadata

import pytest

from kvtier.cli import _dry_run
from tests.cli.dry_runs import StandInForker, ask_in


@pytest.fixture(scope="package")
def stand_in(tmp_path_factory):
    forker = StandInForker(tmp_path_factory.mktemp("modules"))
    yield forker
    forker.close()


@pytest.fixture
def warm_vllm(stand_in, monkeypatch):
    """The real dry run, less the wait for its imports."""
    monkeypatch.setattr(_dry_run, "_run", ask_in(stand_in))


@pytest.fixture
def no_vllm(monkeypatch):
    def version(name, installed=metadata.version):
        if name == "vllm":
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(metadata, "version", version)
