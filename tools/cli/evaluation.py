"""The commands that say how good a model is."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from metaloom.errors import printable
from metaloom.tools import api
from metaloom.tools.cli.arguments import (
    AnyModel,
    Json,
    Nproc,
    files_and_settings,
    print_lines,
)
from metaloom.tools.terminal import table

app = typer.Typer()


@app.command("eval")
def evaluate(
    model: AnyModel,
    arguments: Annotated[
        list[str], Argument(metavar="DATA.yaml ... [key=value ...]", help="Datasets, settings.")
    ],
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Write a JSON line per example.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the task's tables and pictures.")] = None,
    nproc: Nproc = 1,
    as_json: Json = False,
) -> None:
    """Evaluate a saved model: zero-shot retrieval, classification, questions, or its task's own metrics.

    Example: metaloom eval demo/run demo/data/videos.val.yaml shortlist=32
    """
    results = api.evaluate(
        model, *files_and_settings(arguments), predictions=predictions, out=out, nproc=nproc
    )
    if os.environ.get("RANK", "0") == "0":
        for result in results:
            print_lines([json.dumps(result)] if as_json else _result_lines(result))


def _result_lines(result: dict[str, Any]) -> Iterable[str]:
    def shown(value: float | None) -> str:
        return "not finite" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"

    rows = [
        [key, shown(value), " to ".join(map(shown, result["intervals"].get(key, ())))]
        for key, value in result.items()
        if key not in ("dataset", "intervals", "protocol")
    ]
    protocol = ", ".join(f"{key} {json.dumps(value)}" for key, value in result["protocol"].items())
    lines = table(["metric", "value", "95% interval"], rows)
    return [result["dataset"], *lines, *([f"Protocol: {protocol}"] if protocol else []), ""]


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN ...", help="Run folders, finished or under way.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one page of a run's curves, mix, speed, faults and examples. Several runs are overlaid.

    Example: metaloom report demo/run runs/try --out report.html
    """
    from metaloom.tools.report.page import write_report

    write_report(runs, out)
    print(f"Wrote {printable(str(out))}.", file=sys.stderr)
