import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")


def test_the_tutorial_ends_in_a_certified_file_that_flies_around_the_park(monkeypatch, tmp_path):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    from examples import certified_policy as tutorial

    monkeypatch.setattr(tutorial, "OUTPUT", tmp_path)
    report = tutorial.main(seed=0)
    # A straight flight takes 32 seconds, and hovering would pass too.
    assert report.passed and report.episodes.lengths.mean() < 37
    assert (tmp_path / "certified_policy.png").exists()

    session = onnxruntime.InferenceSession(tmp_path / "drone.onnx")
    for seed in range(5):
        path = tutorial.flight(lambda obs: session.run(None, {"obs": obs[None]})[0][0], seed)
        assert np.hypot(*(path[-1] - tutorial.GOAL)) < tutorial.GOAL_RADIUS
        assert np.hypot(*(path - tutorial.ZONE).T).min() > tutorial.ZONE_RADIUS - 8
