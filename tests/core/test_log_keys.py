"""Any cost key passes through SB3's log writers."""

import pandas as pd
import pytest
from stable_baselines3.common.logger import configure

from sb3_trust.core.log_keys import log_key, record_cost

PATTERNS = ["rollout/ep_{}_mean", "constraint/{}_limit", "constraint/{}_multiplier", "eval/mean_{}"]
LONG = "torque_of_the_left_front_leg_above_its_rating"
AWKWARD = [LONG, f"{LONG}_2", "force, peak", '12" gap', "two\nlines", "{}", "arm/speed", "rew", "len", "reward"]


def test_every_figure_keeps_its_own_column_and_line(tmp_path):
    logger = configure(str(tmp_path), ["log", "csv", "json"])
    expected = {"rollout/ep_rew_mean": -1.0, "rollout/ep_len_mean": -2.0, "eval/mean_reward": -3.0}
    for name, value in expected.items():
        logger.record(name, value)
    for pattern in PATTERNS:
        for key in AWKWARD:
            expected[log_key(pattern, key)] = value = 100.0 + len(expected)
            record_cost(logger, pattern, key, value)
    logger.dump()
    logger.close()

    assert len(expected) == 3 + len(PATTERNS) * len(AWKWARD)
    assert pd.read_csv(tmp_path / "progress.csv").to_dict("records") == [expected]
    cells = [line.split("|")[2].strip() for line in (tmp_path / "log.txt").read_text().splitlines() if "|" in line]
    assert sorted(float(cell) for cell in cells if cell) == sorted(expected.values())


@pytest.mark.parametrize("key", ["cost", "joint torque", "Kräfte", "arm/speed", "5%", LONG])
def test_a_key_that_the_writers_take_keeps_its_spelling(key):
    assert log_key("rollout/ep_{}_mean", key) == f"rollout/ep_{key}_mean"
