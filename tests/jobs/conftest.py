import pytest

from tests.support.projects import Project
from tests.support.stand_in import RealEngine, without_ray


@pytest.fixture
def asked(monkeypatch):
    return without_ray(monkeypatch, RealEngine)


@pytest.fixture
def project(zoo, tmp_path, asked):
    return Project(tmp_path, zoo.path())
