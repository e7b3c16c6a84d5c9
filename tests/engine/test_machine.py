import pytest
import torch

from metaloom.engine import machine


@pytest.mark.parametrize(("workers", "threads"), [(None, 8), (0, 8), (4, 5), (20, 1)])
def test_threads_leave_cores_to_the_workers(monkeypatch, workers, threads):
    chosen = []
    monkeypatch.setattr(machine, "cores_per_rank", lambda ranks: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    machine.Machine(machine.MachineConfig(device="cpu", workers=workers, deterministic=False))
    assert chosen == [threads]
