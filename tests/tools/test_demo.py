import json
import os
import shlex
import subprocess
import sys


def metaloom(*arguments, folder):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "metaloom", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_demo_learns_and_its_last_line_is_a_command_that_works(tmp_path):
    metaloom("demo", "--no-train", folder=tmp_path)
    config = tmp_path / "demo/config.yaml"
    config.write_text(config.read_text().replace("steps: 600", "steps: 300"))  # Half of it is enough to tell.
    done = metaloom("demo", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    records = map(json.loads, (tmp_path / "demo/run/metrics.jsonl").read_text().splitlines())
    before, *_, after = [record for record in records if "val/score" in record]
    assert before["step"] == 0
    for name in ("images", "videos"):
        chance = 100 / after[f"val/{name}/gallery"]
        assert min(after[f"val/{name}/t2v_r1"], after[f"val/{name}/v2t_r1"]) >= 10 * chance
    losses = [key for key in after if key.endswith("_loss")]
    assert len(losses) == 8
    assert [key for key in losses if not after[key] < 0.7 * before[key]] == []

    assert "chance" in done.stdout
    assert "Top retrievals" in (tmp_path / "demo/report.html").read_text()
    scored = metaloom(*shlex.split(done.stdout.splitlines()[-1])[1:], "--json", folder=tmp_path)
    own, other = json.loads(scored.stdout)
    assert own["match"] > other["match"]
    assert metaloom("demo", folder=tmp_path).stdout == done.stdout


def test_the_demo_leaves_another_config_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    done = metaloom("demo", ".", folder=tmp_path)
    assert (done.returncode, (tmp_path / "config.yaml").read_text()) == (2, "mine")
    assert "Choose another folder" in done.stderr
