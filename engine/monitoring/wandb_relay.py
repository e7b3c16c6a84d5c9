"""The process that talks to wandb, so that no wait or fault of that client can reach training.

It reads JSON lines: the arguments of `wandb.init`, then figures, then null. It prints news for the user.
"""

import json
import secrets
import sys
from pathlib import Path
from typing import Any

from metaloom.datasets.loader.processes import exit_with_parent

ID_FILE = ".wandb-id"


def relay(arguments: dict[str, Any]) -> None:
    import wandb

    id_file = Path(arguments["dir"], ID_FILE)
    run_id = (id_file.exists() and id_file.read_text()) or secrets.token_hex(6)
    id_file.write_text(run_id)
    settings = wandb.Settings(console="off", silent=True, **arguments.pop("settings"))
    run = wandb.init(**arguments, id=run_id, resume="allow", settings=settings)
    print(f"offline, in {Path(run.dir).parent}" if run.offline else run.url, flush=True)
    # wandb's own step cannot go back, as ours does after a crash.
    run.define_metric("*", step_metric="step")
    for values in iter(lambda: json.loads(sys.stdin.readline()), None):
        run.log(values)
    run.finish()


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[1]))
    try:
        relay(json.loads(sys.stdin.readline()))
    except Exception as error:
        print(f"failed, and the run goes on without it: {' '.join(str(error).split())}", flush=True)
