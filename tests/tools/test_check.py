"""`metaloom check` on a task whose costs are known: it keeps the clock, and its samples have a set size."""

from dataclasses import dataclass, replace

import pytest
import torch
from tests.engine.conftest import TOY_CONFIG
from tests.engine.toy import ToySource, ToyTask

from metaloom.engine.checks import checked_task
from metaloom.engine.config.source import ConfigSource
from metaloom.engine.evaluation.evaluator import Scores
from metaloom.engine.task import Task
from metaloom.tools.check.gauges import GB
from metaloom.tools.check.run import Hardware, check_task


class Clock:
    seconds = 0


@dataclass(frozen=True)
class SlowSource(ToySource):
    def example(self, index, rng):
        Clock.seconds += 3
        return super().example(index, rng)


class PricedTask(ToyTask):
    """A sample takes 3 s to read and 1 s to compute. Evaluation adds two texts for each, and five more."""

    loader = Task.loader
    bytes_per_sample, most_samples = 0, 10**6

    def __init__(self, config, problems):
        super().__init__(config, problems)
        self.entries = {n: replace(e, source=SlowSource(e.source.rows)) for n, e in self.entries.items()}

    def losses(self, model, batch):
        size, head = len(batch.data), self.config.train[batch.dataset].head
        Clock.seconds += size
        torch.ones(2**60 if size > self.most_samples else size * self.bytes_per_sample, dtype=torch.uint8)
        return {head: {"loss": model(batch.data, head).sum()}}

    def evaluate(self, model, name, evaluator):
        def compute(items):
            Clock.seconds += len(items)
            return len(items)

        source = SlowSource(self.config.val[name])
        sizes, _ = evaluator.map_source(name, source, range(len(source)), 2, lambda each: compute(each.data))
        evaluator.map_items(range(2 * sum(sizes)), 3, compute)
        evaluator.map_items(range(5), 3, compute)
        return Scores({"score": 0})


@pytest.fixture
def task(tmp_path):
    def task(*settings):
        (tmp_path / "config.yaml").write_text(TOY_CONFIG)
        source = ConfigSource("toy")
        source.add_file(tmp_path / "config.yaml")
        source.add_overrides(settings)
        return checked_task(PricedTask, source, ranks=1)

    return task


def check(task, **hardware):
    return check_task(task, Hardware(**hardware), seconds=0, clock=lambda: Clock.seconds)


@pytest.mark.parametrize(
    "settings", [(), ("train.b.weight=null", "train.b.every_step=true", "eval_first=true")]
)
def test_the_time_is_that_of_the_run(task, settings):
    from metaloom.engine.job import run_job

    settings = (*settings, "val.held.length=21", "eval_every=3", "train.a.micro_batch=3")
    report, start = check(task(*settings)), Clock.seconds
    run_job(task(*settings))
    assert report["time"]["total_s"] == pytest.approx(Clock.seconds - start, rel=0.02)
    assert report["workers_needed"] == 3


@pytest.mark.parametrize(("workers", "ranks", "seconds"), [(1, 1, 120), (3, 1, 40), (9, 2, 20)])
def test_workers_and_ranks_share_the_time(task, workers, ranks, seconds):
    assert check(task(f"workers={workers}"), ranks=ranks)["time"]["training_s"] == seconds


def test_the_largest_micro_batch_follows_from_what_a_sample_takes(task):
    hungry = task("train.a.batch=16")
    hungry.bytes_per_sample = GB // 64
    peak = check(hungry)["entries"]["a"]["peak_gb"]
    report = check(hungry, memory_gb=(peak + 1) / 0.9)
    assert report["entries"]["a"]["largest_micro_batch"] == pytest.approx(16 + 64, rel=0.25)


def test_every_broken_entry_is_named(task):
    broken = task("train.a.batch=16", "train.b.offline=[" + ",".join(map(str, range(15))) + "]")
    broken.bytes_per_sample, broken.most_samples = GB // 256, 5
    report = check(broken)
    assert report["time"] is None
    assert report["problems"][0] == "train.b: Could not read the store."
    assert "train.a: 16 sample(s) at once do not fit" in report["problems"][1]
    assert report["validations"]["held"]["seconds"] > 0


def test_bad_samples_that_will_stop_the_run_are_a_problem(task):
    settings = ("train.a.batch=20", "train.a.bad=[0,1,2,3,4,5,6,7]")
    assert check(task(*settings, "steps=2"))["problems"] == []
    [problem] = check(task(*settings, "steps=999"))["problems"]
    assert problem.startswith("train.a: at this rate `bad_samples` will stop the run")
