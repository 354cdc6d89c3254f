import pytest

from tests.support.stand_in import RealEngine, without_ray


@pytest.fixture
def asked(monkeypatch):
    return without_ray(monkeypatch, RealEngine)
