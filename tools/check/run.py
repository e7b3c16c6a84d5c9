"""`metaloom check`: tries every part of a run for a moment, and adds up what the whole will cost."""

import contextlib
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metaloom.datasets.loader.workers import Workers
from metaloom.engine.checkpoint.train_state import TrainState
from metaloom.engine.config.settings import Cadence
from metaloom.engine.distributed.parallel import ParallelModel
from metaloom.engine.distributed.ranks import Ranks, world_size
from metaloom.engine.evaluation.periodic import evaluate_set
from metaloom.engine.job import prepared_model
from metaloom.engine.machine import Machine
from metaloom.engine.monitoring.logs import set_level
from metaloom.engine.monitoring.profiling import matrix_product_rate
from metaloom.engine.optim.step import OptimizerStep
from metaloom.engine.run_folder import RunFolder
from metaloom.engine.task import Task
from metaloom.errors import InputError, RunError
from metaloom.models.tasks.registry import open_task
from metaloom.tools.check import disk
from metaloom.tools.check.entries import EntryTrial, StepCost
from metaloom.tools.check.gauges import Gauges
from metaloom.tools.check.passes import SamplingEvaluator, Seconds, Work, whole_passes
from metaloom.tools.commands.plan import newest_checkpoint, planned_loader
from metaloom.tools.terminal import say

logger = logging.getLogger("metaloom")

Figures = dict[str, Any]

_ENOUGH_BAD_SAMPLES = 5
"""With fewer, their share of a few batches says little."""


@dataclass(frozen=True)
class Hardware:
    """What the run will have. None stands for what this machine has."""

    ranks: int = 1
    memory_gb: float | None = None
    tflops: float | None = None


def check_config(config: Path, overrides: Sequence[str], hardware: Hardware, seconds: float) -> Figures:
    if world_size() > 1:
        raise InputError("`check` runs in one process. Start it without torchrun, and give --ranks.")
    return check_task(open_task(config, overrides, hardware.ranks), hardware, seconds)


def check_task(
    task: Task[Any], hardware: Hardware, seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Figures:
    """What `metaloom check --json` prints."""
    set_level("warning")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _Check(task, hardware, Path(scratch), clock).report(seconds)
    finally:
        set_level("info")


class _Check:
    def __init__(
        self, task: Task[Any], hardware: Hardware, scratch: Path, clock: Callable[[], float]
    ) -> None:
        self._task, self._config, self._hardware = task, task.config, hardware
        self._problems: list[str] = []
        self._machine = machine = Machine(task.config)
        self._workers, machine.workers = machine.workers.count, Workers(0)
        self._gauges = gauges = Gauges(machine.device, clock)
        self._memory_gb = gauges.capacity_gb if hardware.memory_gb is None else hardware.memory_gb
        self._tflops = matrix_product_rate(machine.device, machine.dtype) / 1e12
        self._slowdown = self._tflops / (hardware.tflops or self._tflops)

        say("Building the model.")
        started = gauges.now()
        self._plan = planned_loader(task, hardware.ranks).plan
        checkpoint, stored = newest_checkpoint(RunFolder(task.config.output))
        state = stored.continued_by(task) if stored else TrainState.starting(task)
        self._steps = range(state.step, task.config.total_steps(self._plan))
        self._evaluator = SamplingEvaluator(
            machine, Ranks(), gauges=gauges, scratch=scratch, job_ranks=hardware.ranks, batches=2
        )
        model = prepared_model(task, checkpoint, state, self._evaluator)
        self._model = ParallelModel(task, model, Ranks(), machine.device)
        self._step = OptimizerStep(task, self._model, state, machine, hardware.ranks)
        self._start = whole_passes(self._evaluator.works, gauges.now() - started)
        self._start_peak_gb = gauges.peak_gb()
        self._trials = {
            name: EntryTrial(task, name, self._step, gauges, hardware.ranks, self._steps)
            for name in task.entries
        }

    def report(self, seconds: float) -> Figures:
        entries = {name: self._entry(name, seconds) for name in self._task.entries}
        sets = {name: self._validation(name) for name in self._task.validations}
        training = sum(each["steps"] * each.get("paced_step_s", 0) for each in entries.values())
        saves, evaluations = self._saves_and_evaluations(training)
        times = {
            "start_s": self._paced(self._start) + sum(each.get("compile_s", 0) for each in entries.values()),
            "training_s": training,
            "evaluation_s": evaluations * sum(each.get("seconds", 0) for each in sets.values()),
        }
        is_timed = all("step_s" in each for each in entries.values()) and all(sets.values())
        compute, read = (
            sum(each["steps"] * each.get(key, 0) for each in entries.values()) for key in ("step_s", "read_s")
        )
        sizes = disk.state_gb(self._model.model, self._step)
        # All but the last save work from a copy in host memory, while training goes on.
        has_copy = self._machine.device.type == "cpu" and self._config.async_save and saves > 1
        return {
            "device": self._machine.device.type,
            "precision": str(self._machine.dtype).removeprefix("torch."),
            "tflops_here": self._tflops,
            "estimated_for": {key: value for key, value in vars(self._hardware).items() if value is not None},
            "steps_done": self._steps.start,
            "steps": len(self._steps),
            "evaluations": evaluations,
            "entries": entries,
            "validations": sets,
            "memory": self._memory(entries, sets, copy_gb=sizes.changing if has_copy else 0),
            "time": times | {"total_s": sum(times.values())} if is_timed else None,
            "workers": self._workers,
            "workers_needed": math.ceil(read / compute) if is_timed and compute else None,
            "disk": self._disk(sizes, saves),
            "problems": self._problems,
        }

    def _entry(self, name: str, seconds: float) -> Figures:
        say(f"Trying train.{name}.")
        trial, entry = self._trials[name], self._task.entries[name]
        first, last = (self._plan.positions(step)[name] for step in (self._steps.start, self._steps.stop))
        figures: Figures = {"steps": (last - first) // entry.batch, "micro_batch": trial.micro_batch}
        with self._noting_problems(f"train.{name}"):
            if not trial.probe_memory():
                return figures | {"fits_here": False}
            cost = trial.time_steps(seconds)
            # An entry that is in every step shares that step's update.
            compute = cost.gradients_s + (0 if entry.every_step else cost.update_s)
            figures |= {
                "fits_here": True,
                "peak_gb": cost.peak_gb,
                "step_s": compute * self._slowdown,
                "read_s": cost.read_s,
                "paced_step_s": self._overlapped(compute, cost.read_s),
                "compile_s": cost.compile_s,
                "unreadable": len(cost.bad),
            }
            self._note_bad_samples(name, cost, drawn=last)
        return figures

    def _validation(self, name: str) -> Figures:
        say(f"Trying val.{name}.")
        self._gauges.reset_peak()
        with (
            self._noting_problems(f"val.{name}"),
            self._step.averages.applied(),
            self._model.whole() as model,
        ):
            runs = []
            for batches in (1, 2):
                evaluator, start = (
                    replace(self._evaluator, batches=batches, works=[Work()]),
                    self._gauges.now(),
                )
                scores = evaluate_set(self._task, name, model, evaluator)
                runs.append(evaluator.works)
            whole = whole_passes(runs[1], self._gauges.now() - start, runs[0])
            return {
                "peak_gb": self._gauges.peak_gb(),
                "seconds": self._paced(whole),
                "unreadable": len(scores.unreadable),
            }
        return {}

    def _overlapped(self, compute_s: float, read_s: float) -> float:
        """Workers read while the model computes."""
        compute_s *= self._slowdown
        return max(compute_s, read_s / self._workers) if self._workers else compute_s + read_s

    def _paced(self, work: Seconds) -> float:
        """The time that all ranks together take over it."""
        return self._overlapped(work.compute, work.read) / self._hardware.ranks + work.other

    def _saves_and_evaluations(self, training_s: float) -> tuple[int, int]:
        config, steps = self._config, self._steps
        saves, evaluations = (
            1 + Cadence(period, self._plan.steps_for).times_due(steps[:-1], training_s)
            for period in (config.save_every, config.eval_every)
        )
        if not config.val:
            return saves, 0
        is_first = self._task.starts_from_weights if config.eval_first is None else config.eval_first
        return saves + evaluations - 1, evaluations + (is_first and steps.start == 0 < steps.stop)

    def _memory(self, entries: dict[str, Figures], sets: dict[str, Figures], copy_gb: float) -> Figures:
        limit, peaks = self._memory_gb, {"model": self._start_peak_gb}
        for name, figures in entries.items():
            if "fits_here" not in figures:
                continue
            curve, size = self._trials[name].curve, figures["micro_batch"]
            figures["largest_micro_batch"] = curve.largest_within(limit - copy_gb)
            peak = peaks[f"train.{name}"] = figures.setdefault("peak_gb", curve.peak_at(size)) + copy_gb
            if peak > limit or not figures["fits_here"]:
                room = limit if peak > limit else self._gauges.capacity_gb
                fitting = min(curve.largest_within(room - copy_gb) or 0, size - curve.group)
                fix = (
                    f"Set train.{name}.micro_batch={fitting}"
                    if fitting
                    else "Make the model or its inputs smaller"
                )
                where = "" if peak > limit else " here, so it was not timed"
                self._problems.append(
                    f"train.{name}: {size} sample(s) at once do not fit in {room:,.2f} GB{where}. {fix}."
                )
        for name, figures in sets.items():
            peak = peaks[f"val.{name}"] = figures.get("peak_gb", 0)
            if peak > limit:
                self._problems.append(f"val.{name} takes {peak:,.2f} GB of {limit:,.2f}. Lower its `batch`.")
        if self._start_peak_gb > limit:
            self._problems.append(
                f"model: starting takes {self._start_peak_gb:,.2f} GB of {limit:,.2f}. Make it smaller."
            )
        return {"peak_gb": max(peaks.values()), "limit_gb": limit}

    def _disk(self, sizes: disk.StateSizes, saves: int) -> Figures:
        config, folder = self._config, RunFolder(self._config.output)
        # The best is kept beside the latest, and the oldest goes only when the newest is whole.
        checkpoints = sizes.frozen + sizes.changing * min(saves, config.keep + bool(config.val) + 1)
        caches = {real: disk.folder_gb(stand_in) for real, stand_in in self._evaluator.caches.items()}
        needs = {folder.path: max(0, checkpoints - disk.folder_gb(folder.checkpoints)) + sizes.export}
        for cache, gb in caches.items():
            needs[cache.parent] = needs.get(cache.parent, 0) + gb
        self._problems += disk.room_problems(needs)
        return {"checkpoints_gb": checkpoints, "model_gb": sizes.export, "caches_gb": sum(caches.values())}

    def _note_bad_samples(self, name: str, cost: StepCost, drawn: int) -> None:
        if not cost.bad:
            return
        budget, share, first = self._config.bad_samples, len(cost.bad) / cost.samples, cost.bad[0]
        found = (
            f"{len(cost.bad)} reads failed for {cost.samples} samples, such as {first.key}: {first.reason}"
        )
        if len(cost.bad) >= _ENOUGH_BAD_SAMPLES and share * drawn > max(
            budget.count, budget.fraction * drawn
        ):
            raise RunError(f"at this rate `bad_samples` will stop the run. Mend the data. {found}")
        logger.warning("train.%s: %s", name, found)

    @contextlib.contextmanager
    def _noting_problems(self, place: str) -> Iterator[None]:
        """One part's failure does not hide the next one's."""
        try:
            yield
        except (InputError, RunError, OSError) as error:
            text = str(error).removeprefix(f"{place.partition('.')[2]}: ")
            self._problems.append(text if text.startswith(place) else f"{place}: {text}")
