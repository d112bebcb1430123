import pytest

SECRET = "a made-up secret for the tests"


@pytest.fixture(autouse=True)
def patient_with_a_secret(monkeypatch):
    """A tiny model prefills faster than any fetch, so the clock decides nothing unless a test says so."""
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", SECRET)
    monkeypatch.setattr("llamakv.cache.remote.fetch._ALLOWANCE_SECONDS", 60)
    monkeypatch.setattr("llamakv.cache.remote.fetch._UNJUDGED_SECONDS", 60)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote"
