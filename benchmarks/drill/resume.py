"""The whole cost of resuming, early and late in a run."""

import shutil
import time
from pathlib import Path

from benchmarks.drill.runs import Run, require
from metaloom.engine.checkpoint.format import MANIFEST, checkpoint_name, read_manifest
from metaloom.engine.job import run_job
from metaloom.models.tasks.registry import open_task

_EARLY, _LATE, _REPEATS = 1000, 1_000_000, 3
"""A run of under 500 steps would spend less on timing the machine's matrix products."""
_STEPS_PER_LINE, _MOST_SLOWDOWN = 20, 1.5


def resume_late(folder: Path) -> str:
    original = Run(folder / "early", 10)
    original.finish()
    seconds: dict[int, list[float]] = {_EARLY: [], _LATE: []}
    for repeat in range(_REPEATS):
        for step, times in seconds.items():
            run = _relabelled(original, folder / f"at-{step}-{repeat}", step)
            started = time.process_time()
            run_job(open_task(run.arguments[1], [*run.arguments[2:], "val=null", "workers=0"], ranks=1))
            times.append(time.process_time() - started)
            require(run.resumptions() == [step], f"{run.path} did not resume from step {step}.")
    early, late = map(min, seconds.values())
    verdict = (
        f"Resuming, one step, a save and the export take {early:.2f} CPU-seconds from step {_EARLY:,} "
        f"and {late:.2f} from step {_LATE:,} (best of {_REPEATS})."
    )
    require(late < _MOST_SLOWDOWN * early, verdict)
    return verdict


def _relabelled(original: Run, path: Path, step: int) -> Run:
    """A copy whose checkpoint and metrics say that it has done `step` steps."""
    run = Run(path, step + 1)
    checkpoint = run.folder.checkpoints / checkpoint_name(step)
    shutil.copytree(original.folder.checkpoints / checkpoint_name(original.steps), checkpoint)
    manifest = read_manifest(checkpoint)
    manifest.progress.step = step
    (checkpoint / MANIFEST).write_text(manifest.text())
    line = original.folder.metrics.read()[0]
    for logged in range(_STEPS_PER_LINE, step + 1, _STEPS_PER_LINE):
        run.folder.metrics.report(logged, line | {"step": logged})
    return run
