"""Where a run's numbers go. A reporter takes a step and named numbers."""

import contextlib
import logging
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import PositiveFloat

from metaloom.engine.settings import AnyCase, Settings

logger = logging.getLogger("metaloom")


class Reporter(Protocol):
    def report(self, step: int, values: Mapping[str, float]) -> None: ...


class WandbConfig(Settings):
    project: str = "metaloom"
    """Setting any `wandb` key turns tracking on."""
    entity: str | None = None
    """The team or user that owns the project."""
    name: str | None = None
    """By default the run folder's name."""
    mode: Annotated[Literal["online", "offline"], AnyCase] | None = None
    """By default as `WANDB_MODE` says."""
    timeout: PositiveFloat = 30
    """Seconds to wait for the service at the start and at the end."""


class WandbReporter:
    """Continues one wandb run across restarts. Whatever goes wrong with it, training goes on."""

    def __init__(self, config: WandbConfig, folder: Path, run_config: dict[str, Any]) -> None:
        self._run: Any = None
        self._timeout = config.timeout
        with self._tolerantly():
            import wandb

            id_file = folder / ".wandb-id"
            if not id_file.exists():
                id_file.write_text(secrets.token_hex(6))
            self._run = wandb.init(
                project=config.project,
                entity=config.entity,
                name=config.name or folder.name,
                mode=config.mode,
                id=id_file.read_text(),
                resume="allow",
                dir=folder,
                config=run_config,
                settings=wandb.Settings(
                    console="off", quiet=True, init_timeout=config.timeout, login_timeout=config.timeout
                ),
            )
            # wandb's own step cannot go back, as ours does after a crash.
            self._run.define_metric("*", step_metric="step")

    def report(self, step: int, values: Mapping[str, float]) -> None:
        if self._run is not None:
            with self._tolerantly():
                self._run.log({"step": step, **values})

    def close(self) -> None:
        if self._run is not None:
            with self._tolerantly():
                self._run.finish()

    @contextlib.contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning("wandb failed, and the run goes on without it: %s", error)
