"""`--nproc` and torchrun, whose ranks are interpreters started afresh, or with FORKED, forks."""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist
from tests.engine.jobs import PATIENCE_SECONDS, wait_until

from metaloom.engine.distributed.ranks import _find_attempt, _open_attempt

ENDLESS = ("steps=1000000", "val=null", "workers=1", "--nproc=2")
FORKED = {"FORK_RANKS": "1"}


def has_trained(run):
    steps = len(run.series("train/loss"))
    return lambda: len(run.series("train/loss")) > steps + 1


def test_signals_to_the_launcher_or_its_group_save_and_keep_their_status(pretrain):
    run = pretrain(*ENDLESS)
    for send, number, ranks in ((os.kill, signal.SIGTERM, FORKED), (os.killpg, signal.SIGINT, {})):
        progress = has_trained(run)
        with run.start(environment=ranks) as job:
            wait_until(progress)
            send(job.processes[0].pid, number)
            output = job.finish(128 + number)
        assert output.count(f"Stopped by {number.name}") == 1
        assert run.saved_steps()[-1] == max(run.series("train/loss"))


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_killed_process_leaves_none_behind(pretrain, victim):
    run = pretrain(*ENDLESS)
    with run.start(environment=FORKED) as job:
        wait_until(has_trained(run))
        launcher, members = job.processes[0].pid, job.members()
        assert len(members) == 5
        if victim == "launcher":
            os.kill(launcher, signal.SIGKILL)
            job.finish(-signal.SIGKILL)
        else:
            os.kill(max(pid for pid, parent in members.items() if parent == launcher), signal.SIGKILL)
            output = job.finish(1)
            assert "was ended by SIGKILL" in output
            assert "lost contact" in output
            assert run.saved_steps()


def test_a_rank_that_dies_before_the_ranks_meet_ends_the_job(pretrain):
    with pretrain(*ENDLESS).start() as job:
        wait_until(lambda: len(job.members()) == 3)
        os.kill(max(job.members().keys() - {job.processes[0].pid}), signal.SIGKILL)
        assert "was ended by SIGKILL" in job.finish(1)


def test_a_wrong_config_is_reported_once(pretrain):
    run = pretrain("optimizer.lrr=1", "--nproc=2").train(status=2, environment=FORKED)
    assert run.output.count("Did you mean 'lr'?") == 1
    assert not run.folder.exists()


def test_torchrun_trains(pretrain):
    run = pretrain()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    train = ["-m", "metaloom", "train", run.config, f"output={run.folder}", "steps=2", "val=null"]
    result = subprocess.run(
        [*torchrun, *local, *train], capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert result.returncode == 0, result.stderr
    assert "on 2 cpu rank(s)" in result.stderr
    assert run.saved_steps() == [2]


@pytest.mark.parametrize("left_behind", [["1/rank 1", "1/full"], ["1/rank 1"], []])
def test_restarted_ranks_never_join_an_earlier_attempt(left_behind):
    store, found = dist.HashStore(), []
    store.add("attempts", 1)
    for key in left_behind:
        store.set(key, "")
    early = threading.Thread(target=lambda: found.append(_find_attempt(store, 1, timedelta(minutes=2))))
    early.start()
    wait_until(lambda: store.check(["1/rank 1"]))
    assert _open_attempt(store, 2) == 2
    early.join()
    assert found == [2]


def test_ranks_that_cannot_reach_each_other_are_told_which_variable_to_set(toy):
    run = toy().train(ranks=2, status=1, environment={"GLOO_SOCKET_IFNAME": "absent0"})
    assert "could not connect to the others. On each node, set GLOO_SOCKET_IFNAME" in run.output
