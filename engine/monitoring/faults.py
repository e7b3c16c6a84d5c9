"""Keeps the ledgers of bad samples and skipped updates, and ends a run that has too many."""

import logging
from dataclasses import asdict, dataclass

from metaloom.datasets.loader.metaloader import MetaLoader, Step
from metaloom.datasets.loader.plan import PlannedBatch
from metaloom.datasets.loader.source import BadSample
from metaloom.engine.checkpoint.train_state import TrainState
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
    state: TrainState
    ranks: Ranks

    def note_bad_samples(self, step: Step) -> None:
        samples = [sample for of_rank in self.ranks.gather(step.bad) for sample in of_rank]
        self.state.bad_samples |= {batch.dataset: self._new_total(batch, samples) for batch in step.batches}

    def _new_total(self, planned: PlannedBatch, samples: list[BadSample]) -> int:
        name, ledger, budget = planned.dataset, self.folder.bad_samples, self.config.bad_samples
        total = self.state.bad_samples.get(name, 0)
        for sample in (sample for sample in samples if sample.dataset == name):
            total += 1
            if self.ranks.is_first:
                ledger.report(planned.step + 1, asdict(sample))
            if total <= _BAD_SAMPLES_TO_WARN_OF:
                logger.warning("%s: replaced sample %s: %s", name, sample.key, sample.reason)
            if total == _BAD_SAMPLES_TO_WARN_OF:
                logger.warning("%s: further bad samples are listed only in %s.", name, ledger.path)
        drawn = planned.first + planned.size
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
                self.state.skipped_in_a_row = 0
            elif not outcome.is_overflow:
                self.state.skipped_in_a_row += 1
                longest = max(longest, self.state.skipped_in_a_row)
                for planned in outcome.batches:
                    self._record_skip(planned)
        if longest >= self.config.max_skipped:
            error = RunError(
                f"{longest} steps in a row had a non-finite loss or gradient; "
                f"{self.folder.skipped_steps.path} lists them. Lower optimizer.lr, use precision=bf16 or "
                "fp32, or go back to an earlier checkpoint."
            )
            raise shared(error)

    def _record_skip(self, planned: PlannedBatch) -> None:
        if not self.ranks.is_first:
            return
        step, name, keys = planned.step + 1, planned.dataset, self.loader.keys(planned)
        self.folder.skipped_steps.report(step, {"dataset": name, "keys": keys})
        shown = ", ".join(keys[:8]) + (", ..." if len(keys) > 8 else "")
        logger.warning(
            "Skipped step %d: its loss or gradient is not finite. Dataset %s: %s", step, name, shown
        )
