"""What is saved and kept, and what happens when a checkpoint or its disk is not as it should be."""

import json
import os
import shutil
import subprocess

import pytest
from tests.engine.jobs import Run, assert_identical, contents
from tests.engine.toy import fault, scores


@pytest.mark.parametrize("background", [True, False])
def test_the_last_k_and_the_best_are_kept(toy, unbroken, background):
    run = toy("save_every=1", "eval_every=1", "keep=3", scores(1, 5, 2, 5, 3, 4, 1, 0))
    run.train(f"async_save={background}", "stop_after=5", ranks=2).train(ranks=2)
    assert (run.saved_steps(), run.best_step()) == ([2, 6, 7, 8], 2)
    assert len(list((run.folder / "checkpoints").iterdir())) == 5


def test_a_background_save_holds_the_state_of_its_own_step(toy, unbroken):
    run = toy("save_every=1", "keep=8").train(ranks=2)
    for step in (8, 7, 6, 5, 4):
        shutil.rmtree(run.checkpoint(step))
    assert_identical(run.train(ranks=2), unbroken[2])
    assert list(run.series("resumed_from")) == [3]


def test_saving_by_epochs_and_by_wall_time(toy):
    assert toy("save_every=0.5ep", "keep=9", "steps=11").train().saved_steps() == [5, 10, 11]
    assert toy("save_every=0.000001s", "keep=9", "steps=3").train(ranks=2).saved_steps() == [1, 2, 3]
    assert toy("save_every=1h", "keep=9").train().saved_steps() == [8]


def test_a_time_limit_still_lets_each_invocation_take_a_step(toy):
    run = toy("stop_after=0.000001s").train(ranks=2).train()
    assert run.saved_steps() == [1, 2]


def test_early_stopping_counts_across_restarts_and_is_final(toy):
    run = toy("eval_every=1", "patience=2", scores(1, 0, 3, 2, 3, 9, 9, 9))
    run.train("stop_after=4", ranks=2).train(ranks=2)
    assert "Finished at step 5, after 2 evaluations without a new best" in run.output
    assert run.best_step() == 3
    assert "This run finished at step 5" in run.train().output
    assert run.train("patience=5").saved_steps()[-1] == 8


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def change_a_number(path):
    path.write_text(path.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", flip_a_bit),
        ("__0_0.distcp", os.unlink),
        (".metadata", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", change_a_number),
    ],
)
def test_a_damaged_newest_checkpoint_falls_back_loudly(toy, unbroken, name, damage):
    run = toy("save_every=2").train("stop_after=4", ranks=2)
    path = run.checkpoint(4) / name
    damage(path)
    assert_identical(run.train(ranks=2), unbroken[2])
    assert f"warning: {path} is missing or damaged. Falling back to {run.folder}" in run.output
    assert list(run.series("resumed_from")) == [2]
    assert len(list((run.folder / "checkpoints").glob("damaged-step-00000004-*"))) == 1


def test_a_run_without_a_whole_checkpoint_is_refused_untouched(toy):
    run = toy().train("stop_after=2")
    flip_a_bit(run.checkpoint(2) / "__0_0.distcp")
    before = contents(run.folder / "checkpoints"), run.records()
    assert "No checkpoint in" in run.train(ranks=2, status=2).output
    assert (contents(run.folder / "checkpoints"), run.records()) == before


def test_a_newer_format_is_refused(toy):
    run = toy().train("stop_after=2")
    path = run.checkpoint(2) / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "format version 99. Upgrade metaloom" in run.train(status=2).output


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ["async_save=false"]),
        (2, []),
        (2, ["parallel=fsdp", "async_save=false"]),
        (2, ["parallel=fsdp", "freeze=body"]),
    ],
)
def test_a_save_that_one_rank_cannot_write_harms_nothing(toy, ranks, settings):
    run = toy("save_every=2", "keep=1", "width=128", *settings).train("stop_after=2", ranks=ranks)
    before = contents(run.folder / "checkpoints")
    run.train(fault("limit_files", 3, rank=ranks - 1), ranks=ranks, status=1)
    assert f"error: Could not save step 4 in {run.folder / 'checkpoints'}: File too large" in run.output
    assert "lost contact" not in run.output
    assert contents(run.folder / "checkpoints") == before
    assert_identical(run.train(ranks=ranks), toy("width=128", *settings).train(ranks=ranks))


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_harms_nothing(toy, unbroken, small_disk):
    run = Run(toy().config, small_disk / "run", "save_every=2", "keep=1").train("stop_after=2", ranks=2)
    before = contents(run.folder / "checkpoints")
    assert "No space left on device" in run.train(fault("fill_disk", 3), ranks=2, status=1).output
    assert f"error: Could not write {run.folder}" in run.train(ranks=2, status=1).output
    assert contents(run.folder / "checkpoints") == before
    (run.folder / "ballast").unlink()
    assert_identical(run.train(ranks=2), unbroken[2])
