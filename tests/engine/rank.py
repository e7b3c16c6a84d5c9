"""The `metaloom` command with the test tasks registered. `jobs.Job` runs it, and supplies `launch`."""

import os
import signal
import sys
from pathlib import Path

from metaloom.models.tasks.registry import TASKS
from metaloom.tools.cli import main

arguments, environment, console = globals()["launch"]
os.setsid()
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
os.environ.clear()
os.environ.update(environment)
descriptor = os.open(console, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY)
for stream in (1, 2):
    os.dup2(descriptor, stream)

sys.path.append(str(Path(__file__).parent))
TASKS.update(toy="toy:ToyTask", pretrain="toy:WatchedPretrainTask")
sys.argv = ["metaloom", *(argument.replace("{rank}", os.environ.get("RANK", "0")) for argument in arguments)]
main()
