"""checkpoint-2 is a finished toy run of two FSDP ranks, with frozen, averaged and starting weights."""

import tarfile
from pathlib import Path

import torch
from tests.engine.jobs import Run

import metaloom


def test_a_checkpoint_of_format_2_gives_its_result_and_resumes(tmp_path):
    with tarfile.open(Path(__file__).with_name("checkpoint-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run = Run(tmp_path / "config.yaml", tmp_path / "run")
    torch.testing.assert_close(metaloom.read_weights(run.checkpoint(3)), run.weights())
    assert not torch.equal(run.state(3)["model/body.2.weight"], run.weights()["body.2.weight"])

    run.train("steps=4")
    assert run.state(4)["ema_updates"] == 4
    for kept in ("source/", "model/body.0."):
        assert run.state(4, kept)
        torch.testing.assert_close(run.state(4, kept), run.state(3, kept), rtol=0, atol=0)
