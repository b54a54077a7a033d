from importlib import metadata

import pytest

from kvtier.cli._dry_run import ask
from tests.cli.dry_runs import StandInForker, ask_in


@pytest.fixture(scope="package")
def stand_in(tmp_path_factory):
    forker = StandInForker(tmp_path_factory.mktemp("modules"))
    yield forker
    forker.close()


@pytest.fixture
def warm_vllm(stand_in, monkeypatch):
    """The real dry run, less the wait for its imports."""
    monkeypatch.setattr(ask, "_run", ask_in(stand_in))


@pytest.fixture
def no_vllm(monkeypatch):
    def version(name, installed=metadata.version):
        if name == "vllm":
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(metadata, "version", version)
