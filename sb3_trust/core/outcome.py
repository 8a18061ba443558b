"""Say so if ``learn()`` ends with a return that is still rising, that has fallen, or that never rose."""

import numpy as np

#: The latest episodes that a model remembers.
MOST_EPISODES = 20_000
#: A shorter run is a trial of the set-up, and is not expected to have succeeded.
_FEWEST_STEPS, _FEWEST_EPISODES = 5000, 25
#: A change counts if it exceeds this many standard errors, and this share of the return's size.
_ERRORS, _SMALLEST = 3.0, 0.02
#: The last share of the run, over which a rise is measured, and the share of the whole gain that must fall into it.
_LATE, _LATE_GAIN = 0.25, 0.15


def diagnose(episodes: np.ndarray, final_returns: np.ndarray | None = None) -> str | None:
    """What is wrong with the course of the return, if anything is.

    :param episodes: a row for each episode of training, oldest first: its length, its return, and by how much each of
        its costs exceeded its limit. A return that broke a limit is none that the learner should have kept.
    :param final_returns: those of the final policy, if it ran episodes of its own
    """
    if len(episodes) < _FEWEST_EPISODES or episodes[:, 0].sum() < _FEWEST_STEPS:
        return None
    times = episodes[:, 0].cumsum() / episodes[:, 0].sum()
    parts = np.split(episodes, np.searchsorted(times, np.arange(1, 8) / 8, side="right"))
    first, *_, last = parts = [part for part in parts if len(part) > 1]
    start, final = first[:, 1].mean(), last[:, 1] if final_returns is None else final_returns
    end, smallest = final.mean(), _SMALLEST * abs(final.mean())
    for part in parts:
        level, error = part[:, 1].mean(), np.hypot(_error(part[:, 1]), _error(final))
        # After a start that was poor anyway, a loss matters if it is half of what had been gained.
        if (part[:, 2:].mean(axis=0) <= 0).all() and level - end > max(
            _ERRORS * error, abs(level - start) / 2, smallest
        ):
            return (
                f"Training ended with a return of {end:.4g} per episode, below the {level:.4g} that it "
                f"{'began with' if part is first else 'had reached'}. If episodes end at a time limit, lower gamma "
                "until 1 / (1 - gamma) is shorter than one. Otherwise try another seed or a lower learning_rate, and "
                "keep the best model with an evaluation callback."
            )
    if final.max() == episodes[:, 1].min() == np.median(first[:, 1]):
        return (
            f"Training ended with the return that it began with: each of the last episodes earned {end:.4g}. Unless "
            "that is the best possible, the policy has not found the reward. Train for longer, reward progress towards "
            "the goal, or start from demonstrations."
        )
    x, y = times[times > 1 - _LATE], episodes[times > 1 - _LATE, 1]
    if len(x) > 4:
        (slope, _), covariance = np.polyfit(x, y, 1, cov=True)
        rise, gain = slope * _LATE, last[:, 1].mean() - min(part[:, 1].mean() for part in parts)
        if rise > max(_ERRORS * np.sqrt(covariance[0, 0]) * _LATE, _LATE_GAIN * gain, smallest):
            return (
                f"Training ended with the return still rising: it is {end:.4g} per episode, and gained {rise:.3g} in "
                "the last quarter. Train for longer, for example with learn(reset_num_timesteps=False)."
            )
    return None


def _error(values: np.ndarray) -> float:
    return values.std(ddof=1) / np.sqrt(len(values))
