import logging

import pytest
import torch

from metaloom.engine import machine
from metaloom.errors import InputError
from metaloom.tools.curation import model_setup


@pytest.mark.parametrize(("workers", "threads"), [(None, 8), (0, 8), (4, 5), (20, 1)])
def test_threads_leave_cores_to_the_workers(monkeypatch, workers, threads):
    chosen = []
    monkeypatch.setattr(machine.slurm, "own_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    machine.Machine(machine.MachineConfig(device="cpu", workers=workers, deterministic=False))
    assert chosen == [threads]


def test_gpus_behind_an_old_driver_are_not_passed_over_in_silence(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    said = []
    monkeypatch.setattr(
        logging.getLogger("metaloom"), "warning", lambda text, *rest: said.append(text % rest)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    for gpus, wish, warnings in ((0, "auto", 0), (8, "cpu", 0), (8, "auto", 1)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        assert (machine._choose_device(wish).type, len(said)) == ("cpu", warnings)
    assert "running on the CPU" in said[0]
    assert "too old (found version 11040)" in said[0]
    with pytest.raises(InputError, match="Update the NVIDIA driver"):
        machine._choose_device("cuda")
    assert model_setup.own_device().type == "cpu"
    assert "too old (found version 11040)" in said[1]
