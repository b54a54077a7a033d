import itertools
import tempfile
from pathlib import Path

import pytest

from tests import s3

from .support import Place

_numbers = itertools.count()


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    if reason := s3.missing():
        pytest.skip(reason)
    with s3.minio(tmp_path_factory.mktemp("minio")) as node:
        yield node


@pytest.fixture
def on_s3(minio, tmp_path, monkeypatch):
    with s3.Gate(minio) as gate:
        for name, value in gate.env.items():
            monkeypatch.setenv(name, value)
        yield Place(f"s3://bucket/test/{next(_numbers)}", tmp_path, gate)


@pytest.fixture
def in_folder(tmp_path):
    (folder := tmp_path / "a share").mkdir()
    return Place(folder.as_uri(), tmp_path)


@pytest.fixture(params=["in_folder", "on_s3"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def best_place(request):
    return request.getfixturevalue("in_folder" if s3.missing() else "on_s3")


@pytest.fixture
def open_folder():
    """A folder that another user can get to, unlike pytest's own."""
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        yield Path(folder)
