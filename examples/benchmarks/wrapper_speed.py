"""The time that History, Shield and Residual add to a step, beside the time of a CartPole step in the same run."""

import timeit

import gymnasium as gym
import numpy as np

from examples.benchmarks.harness import one_thread, print_table
from sb3_trust.envs import History, Residual, Shield

OBS, ACTION, BOUNDS = np.zeros(4, np.float32), np.ones(2, np.float32), (np.full(2, -0.3), np.full(2, 0.3))


class Still(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return OBS, {}

    def step(self, action):
        return OBS, 0.0, False, False, {"cost": 0.0}


def microseconds(env: gym.Env, action: object) -> float:
    """The best of many short turns, which a busy machine disturbs least."""
    return 1e6 * min(timeit.repeat(lambda: env.step(action), env.reset, number=5, repeat=3000)) / 5


if __name__ == "__main__":
    one_thread()
    envs = {
        "History": History(Still()),
        "Shield, with both rules": Shield(Still(), lambda obs: BOUNDS, max_change=0.1),
        "Residual": Residual(Still(), lambda obs: ACTION, 0.2),
    }
    bare, peer = microseconds(Still(), ACTION), microseconds(gym.make("CartPole-v1"), 0)
    added = {name: microseconds(env, ACTION) - bare for name, env in envs.items()}
    print_table(["Wrapper", "µs", "CartPole steps"], ([n, f"{t:.0f}", f"{t / peer:.1f}"] for n, t in added.items()))
