"""The example in docs/tasks: a task from another package, which metaloom finds by its entry point."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metaloom
from metaloom.tools.commands.predict import predict_with

EXAMPLE = Path(__file__).resolve().parents[2] / "docs" / "tasks" / "example"


def test_the_example_uses_only_public_names():
    code = (EXAMPLE / "curve.py").read_text()
    assert "from metaloom" not in code
    assert {"Task"} < set(re.findall(r"\bmetaloom\.(\w+)", code)) <= set(metaloom.__all__)


def test_once_installed_it_trains_evaluates_and_predicts(tmp_path, monkeypatch):
    config, run = EXAMPLE / "config.yaml", tmp_path / "run"
    package = shutil.copytree(EXAMPLE, tmp_path / "package")  # Building leaves files beside the source.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", package]
    done = subprocess.run(install, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(tmp_path / "site")

    with pytest.raises(metaloom.InputError, match=r"train\.sine\.data: .*config\.yaml"):
        metaloom.train(config, [f"output={run}", f"train.sine.data={config}"])
    metaloom.train(config, [f"output={run}", "device=cpu", "threads=1"])

    (tmp_path / "empty.txt").touch()
    with pytest.raises(metaloom.InputError, match=r"empty\.txt: it is empty"):
        metaloom.evaluate(run, tmp_path / "empty.txt")

    xs, ys = np.loadtxt(EXAMPLE / "val.txt").T
    [result] = metaloom.evaluate(run, EXAMPLE / "val.txt", ["workers=0"])
    [prediction] = predict_with(run, [EXAMPLE / "val.txt"], [], tmp_path / "out")
    assert result["error"] < 0.05 * ys.var()
    assert result["error"] == pytest.approx(np.mean(np.square(prediction["y"] - ys)), rel=1e-3)
    assert metaloom.load(run).at(xs.tolist()) == prediction["y"]
