"""Which checkpoint is the best, and when earlier scores stop counting."""

from tests.engine.toy import scores

AFRESH = "is no longer the best, and `patience` starts afresh"


def test_a_loss_is_best_when_lowest_and_another_metric_starts_afresh(toy):
    run = toy("eval_every=1", "keep=1", scores(900, *[0] * 7)).train("stop_after=3")
    assert run.best_step() == 1
    run.train("best_metric=held/toy_loss")
    losses = {step: loss for step, loss in run.series("val/held/toy_loss").items() if step >= 3}
    assert run.best_step() == min(losses, key=losses.get)
    assert run.series("val/score")[8] == -losses[8]
    assert "going by its name, lower is better" in run.output
    assert 1 not in run.saved_steps()


def test_a_declared_direction_overrules_the_name_and_the_scores_that_went_by_it(toy):
    run = toy("eval_every=1", "best_metric=toy_mse").train("stop_after=3")
    assert "going by its name, higher is better" in run.output
    run.train("lower_is_better=[toy_mse]")
    assert "going by its name" not in run.output
    errors = {step: error for step, error in run.series("val/held/toy_mse").items() if step > 3}
    assert run.best_step() == min(errors, key=errors.get)
    assert run.series("val/score")[8] == -errors[8]


def test_other_validation_data_starts_the_best_and_patience_afresh_and_moved_data_does_not(toy, tmp_path):
    first, moved = tmp_path / "first.csv", tmp_path / "moved.csv"
    first.write_text("1,2,3")
    run = toy("eval_every=1", "patience=3", scores(9, 1, 1, 2, 3, 4, 0, 0))
    run.train(f"val.held.file={first}", "stop_after=2")
    first.rename(moved)
    assert AFRESH not in run.train(f"val.held.file={moved}", "stop_after=1").output
    assert run.best_step() == 1
    moved.write_text("1,2,4")
    assert f"step 1 {AFRESH}" in run.train(f"val.held.file={moved}").output
    assert (run.best_step(), run.saved_steps()[-1]) == (6, 8)
