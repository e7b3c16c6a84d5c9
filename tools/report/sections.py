"""The report's contents: which charts and tables there are, and what goes in each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from metaloom.tools.report.charts import COLOURS, Chart, Line
from metaloom.tools.report.runs import Run

_MOST_ROWS = 50
_UPDATES = {"train/lr": "learning rate", "train/grad_norm": "gradient norm"}
_SPEED = {
    "time/samples_per_s": "samples per second",
    "time/utilisation": "utilisation",
    "time/data_wait": "share of time waiting for data",
    "memory/peak_gb": "peak memory, GB",
}
_PHASES = ("data", "forward", "backward", "update")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    title: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    note: str = ""


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def overview(runs: Sequence[Run]) -> Table:
    header = ["run", "task", "step", "state", "last score", "restarts", "skipped steps", "bad samples"]
    rows = [
        [
            *(run.name, run.settings.get("task"), f"{run.step:,}", run.state),
            _number(run.values("val/score")[-1]) if run.values("val/score") else "",
            *(len(run.restarts), int(sum(run.values("train/skipped"))), len(run.folder.bad_samples.read())),
        ]
        for run in runs
    ]
    return Table(header, rows)


def sections(runs: Sequence[Run]) -> Iterator[Section]:
    if len(runs) > 1:
        yield Section("How the configs differ", tables=[_differences(runs)])
    losses = {key: _title(key) for key in _keys(runs) if key.startswith("train/") and key.count("/") == 2}
    note = "Steps run across. A dotted upright line is a restart."
    yield Section("Training", _charts(runs, {"train/loss": "total loss"} | losses), note=note)
    # Counts, such as the gallery's size, are whole numbers and are left to the table.
    measured = [key for key in _keys(runs) if any(isinstance(v, float) for r in runs for v in r.values(key))]
    scores = {key: _title(key) for key in measured if key.startswith("val/") and key.count("/") == 2}
    yield Section("Validation", _charts(runs, {"val/score": "score"} | scores), [_last_evaluation(runs)])
    yield _mix(runs)
    yield Section("Updates", _charts(runs, _UPDATES))
    yield Section("Speed", _charts(runs, _SPEED), [_step_time(runs)])
    yield _faults(runs)


def _keys(runs: Sequence[Run]) -> list[str]:
    return sorted({key for run in runs for key in run.curves})


def _title(key: str) -> str:
    return ": ".join(key.split("/")[1:])


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _charts(runs: Sequence[Run], titles: dict[str, str]) -> list[Chart]:
    def lines(key: str) -> list[Line]:
        having = ((number, run) for number, run in enumerate(runs) if key in run.curves)
        return [Line(run.curves[key], colour_of(number), restarts=run.restarts) for number, run in having]

    return [Chart(title, lines(key)) for key, title in titles.items() if lines(key)]


def _by_run(runs: Sequence[Run], first: str, columns: Iterable[dict[str, Any]], title: str = "") -> Table:
    columns = list(columns)
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(column.get(key, "") for column in columns)] for key in keys]
    return Table([first, *(run.name for run in runs)], rows, title)


def _differences(runs: Sequence[Run]) -> Table:
    table = _by_run(runs, "setting", (run.settings for run in runs))
    return Table(table.header, [row for row in table.rows if any(cell != row[1] for cell in row[2:])])


def _last_evaluation(runs: Sequence[Run]) -> Table:
    def column(run: Run) -> Iterator[tuple[str, str]]:
        for record in run.folder.evaluations.read()[-1:]:
            yield "step", f"{record.pop('step'):,}"
            for name, result in record.items():
                intervals, _ = result.pop("intervals"), result.pop("protocol")
                for key, value in result.items():
                    ends = f"  ({' to '.join(map(_number, intervals[key]))})" if key in intervals else ""
                    yield _title(f"{name}/{key}"), _number(value) + ends

    return _by_run(
        runs, "metric", (dict(column(run)) for run in runs), "The last evaluation, with 95% intervals"
    )


def _mix(runs: Sequence[Run]) -> Section:
    lines: dict[str, list[Line]] = {}
    rows = []
    for number, run in enumerate(runs):
        for name in run.names_under("planned"):
            planned, taken = run.running_total(f"planned/{name}"), run.running_total(f"mix/{name}")
            colour = colour_of(number)
            lines.setdefault(name, []).extend([Line(taken, colour), Line(planned, "#000000", dashed=True)])
            worst = max(abs(a - b) for a, b in zip(planned[1], taken[1], strict=True))
            rows.append([run.name, name, f"{planned[1][-1]:,.1f}", f"{taken[1][-1]:,}", f"{worst:.2f}"])
    table = Table(["run", "dataset", "steps planned", "steps taken", "largest gap"], rows)
    charts = [Chart(f"{name}: steps so far", own) for name, own in lines.items()]
    return Section("The mix", charts, [table], note="The dashed line is the plan.")


def _step_time(runs: Sequence[Run]) -> Table:
    def column(run: Run) -> dict[str, str]:
        steps, seconds = run.curves.get("time/step_s", ([], []))
        if not steps:
            return {}
        lengths = [end - start for start, end in zip([0, *steps], steps, strict=False)]
        spent = {phase: fmean(run.values(f"time/{phase}_s"), lengths) for phase in _PHASES}
        whole = fmean(seconds, lengths)
        spent |= {"the rest": whole - sum(spent.values()), "whole step": whole}
        return {phase: f"{1000 * value:,.1f} ms  ({value / whole:.0%})" for phase, value in spent.items()}

    return _by_run(runs, "phase", map(column, runs), "Where a step's time goes")


def _faults(runs: Sequence[Run]) -> Section:
    restarts = [[run.name, step] for run in runs for step in run.restarts]
    skipped = [
        [run.name, row["step"], row["dataset"], ", ".join(row["keys"][:8]) + ", …" * (len(row["keys"]) > 8)]
        for run in runs
        for row in run.folder.skipped_steps.read()
    ]
    bad = [
        [run.name, row["step"], row["dataset"], row["key"], row["reason"]]
        for run in runs
        for row in run.folder.bad_samples.read()
    ]
    found = {
        "Restarts": (["run", "from step"], restarts),
        "Skipped steps": (["run", "step", "dataset", "keys"], skipped),
        "Bad samples": (["run", "step", "dataset", "key", "reason"], bad),
    }
    tables = [
        Table(header, rows[-_MOST_ROWS:], title + f": the last {_MOST_ROWS}" * (len(rows) > _MOST_ROWS))
        for title, (header, rows) in found.items()
    ]
    note = "" if restarts or skipped or bad else "There were none."
    return Section("Restarts, skipped steps and bad samples", tables=tables, note=note)
