import pytest

import metaloom


@pytest.fixture(scope="session")
def train_tiny(tiny_data, tmp_path_factory):
    """Trains the tiny config with overrides, in this process, and returns the run folder."""

    def train(*overrides):
        run = tmp_path_factory.mktemp("run")
        metaloom.train(tiny_data / "config.yaml", [f"output={run}", f"cache_dir={run / 'cache'}", *overrides])
        return run

    return train


@pytest.fixture(scope="session")
def tiny_run(train_tiny):
    return train_tiny("steps=10")
