"""Keeps the ledgers of bad samples and skipped updates, and ends a run that has too many."""

import logging
from dataclasses import asdict, dataclass

from metaloom.datasets.loader.metaloader import MetaLoader, Step
from metaloom.datasets.loader.plan import Draw
from metaloom.datasets.loader.source import BadSample
from metaloom.engine.checkpoint.train_state import Progress
from metaloom.engine.config.run import AnyRunConfig
from metaloom.engine.distributed.ranks import Ranks, shared
from metaloom.engine.monitoring.meter import Outcome
from metaloom.engine.run_folder import RunFolder
from metaloom.errors import RunError

logger = logging.getLogger("metaloom")

_BAD_SAMPLES_TO_WARN_OF = 5


@dataclass(frozen=True)
class Faults:
    """Every rank keeps the same counts, so all of them raise together."""

    config: AnyRunConfig
    folder: RunFolder
    loader: MetaLoader
    progress: Progress
    ranks: Ranks

    def note_bad_samples(self, step: Step) -> None:
        samples = [sample for of_rank in self.ranks.gather(step.bad) for sample in of_rank]
        self.progress.bad_samples |= {
            draw.dataset: self._new_total(draw, [bad for bad in samples if bad.dataset == draw.dataset])
            for draw in step.draws
        }

    def _new_total(self, draw: Draw, samples: list[BadSample]) -> int:
        name, ledger, budget = draw.dataset, self.folder.bad_samples, self.config.bad_samples
        total = self.progress.bad_samples.get(name, 0)
        for sample in samples:
            total += 1
            if self.ranks.is_first:
                ledger.report(draw.step + 1, asdict(sample))
            if total <= _BAD_SAMPLES_TO_WARN_OF:
                logger.warning("%s: replaced sample %s: %s", name, sample.key, sample.reason)
            if total == _BAD_SAMPLES_TO_WARN_OF:
                logger.warning("%s: further bad samples are listed only in %s.", name, ledger.path)
        drawn = draw.first + draw.size
        if total > max(budget.count, budget.fraction * drawn):
            error = RunError(
                f"{name}: {total} reads have failed for {drawn} samples drawn; {ledger.path} lists them. "
                "Mend the data, or raise bad_samples.count or bad_samples.fraction, and run again."
            )
            raise shared(error)
        return total

    def note_updates(self, outcomes: list[Outcome]) -> None:
        longest = 0
        for outcome in outcomes:
            if outcome.applied:
                self.progress.skipped_in_a_row = 0
            elif not outcome.is_overflow:
                self.progress.skipped_in_a_row += 1
                longest = max(longest, self.progress.skipped_in_a_row)
                for draw in outcome.draws:
                    self._record_skip(draw)
        if longest >= self.config.max_skipped:
            error = RunError(
                f"{longest} steps in a row had a non-finite loss or gradient; "
                f"{self.folder.skipped_steps.path} lists them. Lower optimizer.lr, use precision=bf16 or "
                "fp32, or go back to an earlier checkpoint."
            )
            raise shared(error)

    def _record_skip(self, draw: Draw) -> None:
        if not self.ranks.is_first:
            return
        step, name, keys = draw.step + 1, draw.dataset, self.loader.keys(draw)
        self.folder.skipped_steps.report(step, {"dataset": name, "keys": keys})
        shown = ", ".join(keys[:8]) + (", ..." if len(keys) > 8 else "")
        logger.warning(
            "Skipped step %d: its loss or gradient is not finite. Dataset %s: %s", step, name, shown
        )
