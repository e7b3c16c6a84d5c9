"""One table of models by datasets, with intervals and paired differences, for a terminal or a paper."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metaloom.datasets.files import atomic
from metaloom.engine.evaluation.evaluator import Scores
from metaloom.engine.evaluation.outputs import csv_file, markdown_table, markdown_text
from metaloom.errors import InputError, did_you_mean, printable
from metaloom.models.metrics.bootstrap import interval
from metaloom.tools.commands.evaluate import Result
from metaloom.tools.terminal import say, table

_MAIN_METRICS = ("t2v_r1", "v2t_r1", "class_accuracy", "choice_accuracy", "answer_accuracy", "caption_cider")
_SUFFIXES = (".md", ".csv", ".tex")
_IN_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
}

Column = tuple[str, str]
"""A dataset and a metric."""


class Figure(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None

    def text(self, digits: int, sign: str = "") -> str:
        if not math.isfinite(self.value):
            return "not finite"
        ends = " to ".join(f"{end:{sign}.{digits}f}" for end in self.interval or ())
        return f"{self.value:{sign}.{digits}f}" + (ends and f" ({ends})")


@dataclass
class ScoreTable:
    columns: list[Column]
    figures: dict[str, dict[Column, Figure]] = field(default_factory=dict)
    """By model."""
    differences: dict[str, dict[Column, Figure]] = field(default_factory=dict)
    """Each later model less the first."""
    notes: list[str] = field(default_factory=list)
    protocols: dict[tuple[str, str], str] = field(default_factory=dict)
    """Each model's `protocol_note` on each dataset."""

    @classmethod
    def of_results(cls, results: Sequence[Result], metrics: Sequence[str] | None) -> "ScoreTable":
        names = _short_names([result.dataset for result in results])
        scores = {(str(each.model), names[each.dataset]): each.scores for each in results if each.scores}
        made = cls(columns_for([(data, own) for (_, data), own in scores.items()], metrics))
        first = str(results[0].model)
        for result in results:
            model, data = str(result.model), names[result.dataset]
            figures = made.figures.setdefault(model, {})
            if not (own := result.scores):
                made.notes.append(f"{model} on {data} failed.")
                continue
            for column in (each for each in made.columns if each[0] == data and each[1] in own.values):
                figures[column] = Figure(own.values[column[1]], own.intervals.get(column[1]))
                if model != first and (base := scores.get((first, data))) and column[1] in base.values:
                    made.differences.setdefault(model, {})[column] = paired_difference(own, base, column[1])
            made.protocols[model, data] = protocol_note(own.protocol)
        made.notes.insert(0, "Brackets are 95% bootstrap intervals. Differences are paired by example.")
        return made

    def with_differences(self, results: Sequence[Result]) -> Iterator[dict[str, Any]]:
        """Each result as JSON, with its model, and how it differs from the first model's."""
        for result in results:
            base = next(each for each in results if each.dataset == result.dataset)
            found = {}
            if result.scores and base.scores and result is not base:
                shared = [key for key in result.scores.intervals if key in base.scores.values]
                differences = {key: paired_difference(result.scores, base.scores, key) for key in shared}
                found = {
                    key: each._asdict() for key, each in differences.items() if math.isfinite(each.value)
                }
            yield {"model": str(result.model), **result.as_json()} | ({"differences": found} if found else {})

    def lines(self) -> list[str]:
        return [*table(self._header(), self._rows()), "", *self._all_notes()]

    def write(self, paths: Sequence[Path]) -> None:
        for path in paths:
            content = {".md": self._markdown, ".csv": self._csv, ".tex": self._latex}[path.suffix.lower()]()
            with atomic.writing(path), atomic.open_atomic(path) as file:
                file.write(content)
            say(f"Wrote {path}.")

    def _all_notes(self) -> list[str]:
        """A dataset's note names the models that it is true of, unless that is all."""
        models: dict[tuple[str, str], list[str]] = {}
        for (model, data), note in self.protocols.items():
            models.setdefault((data, note), []).append(model)
        return self.notes + [
            f"{data}{'' if len(own) == len(self.figures) else ', for ' + ' and '.join(own)}: {note}."
            for (data, note), own in models.items()
            if note
        ]

    def _header(self) -> list[str]:
        return ["model", *map(" ".join, self.columns)]

    def _rows(self) -> list[list[str]]:
        def cells(figures: Mapping[Column, Figure], sign: str) -> list[str]:
            return [
                figures[each].text(digits[each], sign) if each in figures else "" for each in self.columns
            ]

        digits = {column: self._digits(column) for column in self.columns}
        first = next(iter(self.figures))
        rows = [[model, *cells(figures, "")] for model, figures in self.figures.items()]
        return rows + [
            [f"{model} minus {first}", *cells(own, "+")] for model, own in self.differences.items()
        ]

    def _digits(self, column: Column) -> int:
        """Three significant ones in the column's largest value."""
        values = [abs(own[column].value) for own in self.figures.values() if column in own]
        largest = max(filter(math.isfinite, values), default=0) or 1
        return min(6, max(1, 2 - math.floor(math.log10(largest))))

    def _markdown(self) -> bytes:
        lines = [
            *markdown_table(self._header(), self._rows()),
            "",
            *map(markdown_text, self._all_notes()),
        ]
        return "\n".join([*lines, ""]).encode()

    def _csv(self) -> bytes:
        def cells(figure: Figure | None) -> list[object]:
            return [figure.value, *(figure.interval or ("", ""))] if figure else [""] * 3

        header = ["model", "dataset", "metric", "value", "low", "high", "difference"]
        rows = [
            [
                model,
                *column,
                *cells(figure),
                *cells(self.differences.get(model, {}).get(column)),
                self.protocols[model, column[0]],
            ]
            for model, figures in self.figures.items()
            for column, figure in figures.items()
        ]
        return csv_file([*header, "difference_low", "difference_high", "note"], rows)

    def _latex(self) -> bytes:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(re.sub(r"(?<![^ (])-(?=\d)", "$-$", _in_latex(cell)) for cell in cells) + r" \\"

        notes = (
            rf"\multicolumn{{{len(self.columns) + 1}}}{{l}}{{\footnotesize {_in_latex(each)}}} \\"
            for each in self._all_notes()
        )
        top = (
            rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}",
            r"\toprule",
            line(self._header()),
            r"\midrule",
        )
        return "\n".join(
            [*top, *map(line, self._rows()), r"\bottomrule", *notes, r"\end{tabular}", ""]
        ).encode()


def check_table_names(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in _SUFFIXES or path.is_dir() or not path.parent.is_dir():
            raise InputError(
                f"--table: cannot write {path}. Name a .md, .csv or .tex in a folder that exists."
            )


def columns_for(scored: Sequence[tuple[str, Scores]], metrics: Sequence[str] | None) -> list[Column]:
    """A metric that no result has is only warned of, since the work is done by now."""
    known = {key for _, scores in scored for key in scores.values}
    for name in (name for name in metrics or () if known and name not in known):
        say(f"warning: --metric: no result has '{name}'.{did_you_mean(name, known)}")
    columns: dict[Column, None] = {}
    for data, scores in scored:
        wanted = [name for name in metrics or () if name in known] or _MAIN_METRICS
        found = [name for name in wanted if name in scores.values]
        for name in found or ([] if wanted is not _MAIN_METRICS else list(scores.intervals) or ["score"]):
            columns[data, name] = None
    return list(columns)


def paired_difference(scores: Scores, base: Scores, metric: str) -> Figure:
    """Without an interval unless both were resampled, and on the same examples."""
    value = scores.values[metric] - base.values[metric]
    if metric not in scores.resampled or metric not in base.resampled or _examples(scores) != _examples(base):
        return Figure(value)
    differences = scores.resampled[metric] - base.resampled[metric]
    return Figure(value, interval(differences[~np.isnan(differences)]) if math.isfinite(value) else None)


def protocol_note(protocol: Mapping[str, Any]) -> str:
    """Whether a score compares with published ones, any dual softmax or `limit`, any loss by re-ranking."""
    notes = ["with dual softmax"] if protocol.get("dual_softmax") else []
    notes += [f"only the first {protocol['limit']:,}"] if protocol.get("limit") else []
    if lowered := protocol.get("lowered_by_reranking"):
        notes.append(f"re-ranking LOWERS {' and '.join(lowered)} (shortlist=0 turns it off)")
    if differences := protocol.get("differences"):
        notes.insert(0, f"NOT the published {protocol['name']} protocol ({'; '.join(differences)})")
    elif differences is not None:
        notes.insert(0, f"the published {protocol['name']} protocol")
    return ", ".join(notes)


def _examples(scores: Scores) -> object:
    return sorted(bad.index for bad in scores.unreadable), list(
        map(scores.protocol.get, ("captions", "limit", "paragraphs"))
    )


def _short_names(paths: Sequence[Path]) -> dict[Path, str]:
    stems = {path: path.stem for path in paths}
    return stems if len(set(stems.values())) == len(stems) else {path: str(path) for path in paths}


def _in_latex(text: str) -> str:
    return "".join(_IN_LATEX.get(character, character) for character in printable(text))
