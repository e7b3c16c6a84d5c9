import pytest
from tests.datasets.conftest import index_cache  # noqa: F401

from metaloom.tools.cli import main


@pytest.fixture
def data(monkeypatch, capsys):
    """Runs `metaloom data ...` in this process, and returns the exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["metaloom", "data", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
