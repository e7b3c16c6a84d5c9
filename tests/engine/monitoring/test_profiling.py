import logging

import pytest
import torch

from metaloom.engine import machine
from metaloom.engine.monitoring.profiling import LoaderWatch


def test_a_starved_run_is_told_once_and_not_for_its_start(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("metaloom"), "warning", lambda text, *values: said.append(values))
    watch = LoaderWatch(workers=2)
    for wait, seconds in ((0.9, 100), (0.05, 900), (0.8, 1), (0.5, 30), (0.6, 100)):
        watch.note(wait, seconds)
    assert said == [(50, 2)]


@pytest.mark.parametrize(("workers", "threads"), [(None, 8), (0, 8), (4, 5), (20, 1)])
def test_threads_leave_cores_to_the_workers(monkeypatch, workers, threads):
    chosen = []
    monkeypatch.setattr(machine, "cores_per_rank", lambda ranks: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    machine.Machine(machine.MachineConfig(device="cpu", workers=workers, deterministic=False))
    assert chosen == [threads]
