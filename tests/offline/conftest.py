import pytest

from sb3_trust.offline import offline_cpo, plant


@pytest.fixture
def hasty(monkeypatch):
    """Fits take only a few gradient steps, for tests of anything but their quality."""
    monkeypatch.setattr(plant, "_EFFORT", 0.1)
    monkeypatch.setattr(offline_cpo, "_CLONING_EFFORT", 20)
