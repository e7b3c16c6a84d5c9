"""A mirror is laid out as a run folder, so the first release's run stands for a stored one."""

import shutil
import tarfile
from pathlib import Path

from tests.engine.jobs import Run


def test_a_stored_run_resumes_from_a_bucket_with_its_best_score(store, tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "pretrain" / "run"
    for path in [folder / "metrics.jsonl", *folder.glob("checkpoints/step-*/*")]:
        store.write(path.relative_to(folder), path.read_bytes())
    shutil.rmtree(folder)
    run = Run(folder.with_name("config.yaml"), folder).train(f"mirror={store.url}")
    assert run.series("resumed_from") == {2: 2}
    assert run.best_step() == 2
    assert "no longer the best" not in run.output
    assert run.weights()
