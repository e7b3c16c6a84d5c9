"""The loop as several GPUs run it, on CPUs: ranks start to agree on each step a step ahead."""

import signal

import pytest
from tests.engine.jobs import assert_identical
from tests.engine.toy import fault

AHEAD = "as_on_gpus=true"


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_between_logs_no_host_waits_for_a_reduction_that_it_has_only_just_started(toy, parallel):
    run = toy(AHEAD, "log_every=100", f"parallel={parallel}").train(ranks=2)
    for rank in range(2):
        gaps = (run.folder / f"diary-{rank}.txt").read_text().split("backward\n")[1:-1]
        assert len(gaps) == 7
        for gap in gaps:
            events = [line.split() for line in gap.splitlines()]
            started, awaited = ({n for what, n in events if what == kind} for kind in ("start", "wait"))
            assert awaited
            assert not started & awaited


def test_a_signal_stops_all_a_step_later_and_the_run_is_the_same(toy, unbroken):
    run = toy(AHEAD).train(fault("SIGTERM", 3, rank=1), ranks=2, status=143)
    assert run.saved_steps() == [4]
    assert run.train("stop_after=2", ranks=2).saved_steps()[-1] == 6
    assert_identical(run.train(ranks=2), unbroken[2])


def test_evaluations_saves_and_bad_samples_fall_on_the_same_steps(toy):
    settings = ("eval_every=3", "save_every=2", "log_every=2", "keep=9", "train.a.bad=[1, 2, 3]")
    run, plain = toy(AHEAD, *settings).train(ranks=2), toy(*settings).train(ranks=2)
    assert_identical(run, plain)
    assert run.saved_steps() == plain.saved_steps()
    assert run.records("bad_samples") == plain.records("bad_samples") != []


def test_a_read_that_fails_ahead_lets_the_step_before_it_finish(toy, unbroken):
    step, _, _, index = [row for row in unbroken[1].seen() if row[2] == "a"][-1]
    run = toy(AHEAD).train(f"train.a.offline=[{index}]", ranks=2, status=1)
    assert run.output.count("error: Could not read the store.") == 1
    assert run.saved_steps() == [step]


@pytest.mark.parametrize(("kind", "status"), [("refuse", 1), ("SIGKILL", [1, -signal.SIGKILL])])
def test_a_rank_that_fails_with_a_reduction_under_way_ends_the_job(toy, kind, status):
    run = toy(AHEAD).train(fault(kind, 4, rank=1), ranks=2, status=status)
    assert "Rank 0 lost contact" in run.output
    assert run.saved_steps() == [3]
