"""`metaloom check`'s figures as text. Those that were not measured as they stand are marked."""

from collections.abc import Iterator
from typing import Any

from metaloom.tools.terminal import table

_MEASURED = (
    "Measured on one {device} rank in {precision}, at {tflops_here:.3g} TFLOP/s. A ~ marks an estimate."
)
_SCALED = "Times are scaled to {tflops:g} TFLOP/s, as if that device were used as well as this one is."
_RANKS = "It stood in for {ranks:,} ranks. Their communication, and what FSDP saves, are left out."
_BEGUN = "The run in `output` is at step {steps_done:,}, so only the {steps:,} step(s) left are counted."
_MEMORY = "Memory: ~{peak_gb:,.2f} GB of {limit_gb:,.2f} on each rank, without its workers."
_TIME = "Time: ~{total_s}, of which {start_s} to start, {training_s} to train and {evaluation_s} to evaluate."
_WORKERS = "Loader workers: ~{workers_needed:,} needed on each rank, and `workers` gives {workers}."
_DISK = "Disk: up to {checkpoints_gb} of checkpoints, {model_gb} of model, and {caches_gb} of new caches."


def report_lines(report: dict[str, Any]) -> Iterator[str]:
    wanted = report["estimated_for"]
    yield _MEASURED.format(**report)
    if "tflops" in wanted:
        yield _SCALED.format(**wanted)
    if wanted["ranks"] > 1:
        yield _RANKS.format(**wanted)
    if report["steps_done"]:
        yield _BEGUN.format(**report)
    yield ""
    mark = "~" * ("tflops" in wanted)
    rows = [
        [
            f"train.{name}",
            f"{each['steps']:,}",
            _shown(each.get("step_s"), mark + "{:.3f}"),
            _shown(each.get("read_s"), "{:.3f}"),
            _shown(each.get("peak_gb") or None, "{:.2f}" if each.get("fits_here") else "~{:.2f}"),
            each["micro_batch"],
            _shown(each.get("largest_micro_batch"), "~{:,}"),
        ]
        for name, each in report["entries"].items()
    ]
    for name, each in report["validations"].items():
        seconds, peak = _shown(each.get("seconds"), "~{:.3f}"), _shown(each.get("peak_gb"), "{:.2f}")
        rows.append([f"val.{name}", f"{report['evaluations']:,}", seconds, "", peak, "", ""])
    header = ["", "how many", "seconds each", "reading", "peak GB", "micro-batch", "largest that fits"]
    yield from table(header, rows)
    yield ""
    yield _MEMORY.format(**report["memory"])
    if times := report["time"]:
        yield _TIME.format(**{key: _duration(seconds) for key, seconds in times.items()})
    if report["workers_needed"]:
        yield _WORKERS.format(**report)
    yield _DISK.format(**{key: _size(gb) for key, gb in report["disk"].items()})


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("h", 3600), ("min", 60))
    return next(
        (f"{seconds / size:,.1f} {unit}" for unit, size in units if seconds >= 2 * size), f"{seconds:.0f} s"
    )


def _size(gb: float) -> str:
    return f"{gb:,.1f} GB" if gb >= 1 else f"{gb * 1024:.0f} MB"
