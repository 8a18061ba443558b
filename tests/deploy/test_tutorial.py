import numpy as np

from sb3_trust.demos import record_demonstrations


def test_the_tutorial_ends_in_a_certified_file_that_beats_the_plain_controller(quick_exports, monkeypatch, tmp_path):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    from examples import certified_policy as tutorial

    monkeypatch.setattr(tutorial, "OUTPUT", tmp_path)
    report, file_report = tutorial.main(seed=0)
    assert report.passed and report.gain_lower_bound > 0 and file_report.passed
    assert (tmp_path / "certified_policy.png").exists()
    for flight in record_demonstrations(tmp_path / "drone.onnx", tutorial.Delivery(), 5, seed=0):
        assert np.hypot(*(flight.obs[-1, :2] - tutorial.GOAL)) < tutorial.GOAL_RADIUS
        assert np.hypot(*(flight.obs[:, :2] - tutorial.ZONE).T).min() > tutorial.ZONE_RADIUS - 12
