"""Embeds 100,000 samples, killed halfway, beside an unbroken and a small job: python -m benchmarks.embed

The model is tiny, so that memory shows what grows with the data, but its embeddings have a real width.
"""

import filecmp
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.memory import QUIET, captioned, measure, workspace, write_dataset

SAMPLES, BATCH, PARTS = 100_000, 250, 100


def main(folder: Path) -> None:
    measure(folder, ["train", "config.yaml", *QUIET])
    for name, count in (("small", SAMPLES // 10), ("large", SAMPLES)):
        write_dataset(folder, name, (captions[:1] for captions in captioned(count)))

    def embed(data: str, out: str) -> list[str]:
        return ["embed", "run", f"{data}.yaml", "--out", out, f"batch={BATCH}", *QUIET]

    with subprocess.Popen([sys.executable, "-m", "metaloom", *embed("large", "resumed")], cwd=folder) as job:
        while job.poll() is None and len(list(folder.glob("resumed/.parts/*.npz"))) < PARTS // 2:
            time.sleep(0.1)
        job.kill()
    print("| job | peak memory | CPU time |\n|---|---|---|")
    for data, out in (("small", "small"), ("large", "unbroken"), ("large", "resumed")):
        peak, seconds = measure(folder, embed(data, out))
        print(f"| {out} | {peak:,.0f} MB | {seconds:.0f} s |", flush=True)
    names = sorted(path.name for path in (folder / "unbroken").iterdir())
    same = filecmp.cmpfiles(folder / "unbroken", folder / "resumed", names, shallow=False)[0]
    print(f"{len(same)} of {len(names)} files are the same, byte for byte.")
    sys.exit(same != names)


if __name__ == "__main__":
    with workspace() as temporary:
        main(temporary)
