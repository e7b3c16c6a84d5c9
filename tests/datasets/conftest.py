import pytest


@pytest.fixture(autouse=True)
def index_cache(tmp_path_factory, monkeypatch):
    """Keeps derived indexes out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("METALOOM_CACHE", str(folder))
    return folder
