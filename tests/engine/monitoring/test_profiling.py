import logging

from metaloom.engine.monitoring.profiling import LoaderWatch


def test_a_starved_run_is_told_once_and_not_for_its_start(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("metaloom"), "warning", lambda text, *values: said.append(values))
    watch = LoaderWatch(workers=2)
    for wait, seconds in ((0.9, 100), (0.05, 900), (0.8, 1), (0.5, 30), (0.6, 100)):
        watch.note(wait, seconds)
    assert said == [(50, 2)]
