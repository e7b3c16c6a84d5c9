import itertools

import pytest
from tests.engine.jobs import Run

TOY_CONFIG = """\
task: toy
output: run
steps: 8
eval_every: 0
save_every: 0
log_every: 1
device: cpu
threads: 1
workers: 0
rank_timeout: 120
train:
  a: {batch: 4, length: 20, weight: 1}
  b: {batch: 6, length: 15, weight: 1, head: right}
val:
  held: {length: 7}
optimizer: {lr: 1e-2}
"""


def _run_maker(config, folder):
    numbers = itertools.count()
    return lambda *settings: Run(config, folder / f"run{next(numbers)}", *settings)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Makes a new run of the toy task, with the settings given."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "config.yaml").write_text(TOY_CONFIG)
    return _run_maker(folder / "config.yaml", folder)


@pytest.fixture(scope="session")
def pretrain(tiny_data, tmp_path_factory):
    """Makes a new run of the real task."""
    return _run_maker(tiny_data / "config.yaml", tmp_path_factory.mktemp("pretrain"))


@pytest.fixture(scope="session")
def unbroken(toy):
    """The toy run that nothing disturbs, by number of ranks."""
    return {ranks: toy().train(ranks=ranks) for ranks in (1, 2)}
