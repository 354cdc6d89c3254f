import pytest

from tests.support.projects import Project
from tests.support.stand_in import without_ray


@pytest.fixture
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def project(zoo, tmp_path, monkeypatch, asked):
    monkeypatch.setattr("pipeline.resume.scan.PART_ROWS", 8)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, zoo.path())
