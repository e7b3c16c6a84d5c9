"""`metaloom check`'s memory and time beside those of the run itself.

    python benchmarks/check_estimates.py CONFIG [key=value ...]

Both have one thread and no workers, and go by CPU seconds, so other jobs on the machine matter little.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from metaloom.engine.job import run_job
from metaloom.engine.machine import peak_memory_gb
from metaloom.models.tasks.registry import open_task
from metaloom.tools.check.run import Hardware, check_task


def estimated(config, settings):
    report = check_task(open_task(config, settings, 1), Hardware(), 3, time.process_time)
    print(report["time"], file=sys.stderr)
    return report["time"]["total_s"], report["memory"]["peak_gb"]


def real(config, settings):
    task, start = open_task(config, settings, 1), time.process_time()
    run_job(task)
    return time.process_time() - start, peak_memory_gb(torch.device("cpu"))


if __name__ == "__main__":
    config, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        settings += ["device=cpu", "threads=1", "workers=0", f"output={folder}/run"]
        for work in (estimated, real):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, gb = process.submit(work, config, settings).result()
            print(f"{work.__name__}: {seconds:.1f} CPU seconds, {gb:.2f} GB")
