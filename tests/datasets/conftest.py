import pytest
from tests.object_store import s3_server, store  # noqa: F401


@pytest.fixture(autouse=True)
def index_cache(tmp_path_factory, monkeypatch):
    """Keeps derived indexes out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("METALOOM_CACHE", str(folder))
    return folder
