import json

from tests.engine.jobs import Job


def test_bench_reports_a_rate_for_what_it_read(tiny_data):
    arguments = ["bench", tiny_data / "data/videos.train.yaml", "--frames", 2, "--seconds", 0, "--json"]
    with Job([*arguments, "--size", 64, "--workers", 2]) as job:
        speed = json.loads(job.finish())
    assert (speed["samples"], speed["unreadable"]) == (32, 0)
    assert speed["frames_per_s"] == 2 * speed["samples_per_s"] > 0
    with Job([*arguments, "--size", 100]) as job:
        assert "multiple of 32" in job.finish(2)
