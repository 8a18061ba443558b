from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_trust.core.last_step import protect_last_step
from tests.contract.toys import ToyEnv


class Reuses(gym.Env):
    """Writes every step into one array and one dict. Each episode counts to 5, and pays 1 on its last step."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.obs, self.info = np.zeros(1, np.float32), {"cost": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        self.obs[:] = self.info["cost"][:] = 0
        return self.obs, self.info

    def step(self, action):
        self.obs += 1
        self.info["cost"][:] = ends = bool(self.obs[0] == 5)
        return self.obs, 1.0, False, ends, self.info


def in_processes(make, n_envs):
    return SubprocVecEnv([make] * n_envs, start_method="fork")


def test_the_last_step_survives_in_another_process():
    with closing(protect_last_step(in_processes(Reuses, 2))) as env:
        env.reset()
        steps = [env.step([0, 0]) for _ in range(6)]
    assert [infos[1]["cost"][0] for *_, infos in steps] == [0, 0, 0, 0, 1, 0]
    assert steps[4][3][1]["terminal_observation"] == 5 and [obs[1, 0] for obs, *_ in steps] == [1, 2, 3, 4, 0, 1]


def test_the_last_step_survives_the_reset_and_the_users_objects_stay_in_place():
    inner = Reuses()
    env = protect_last_step(VecNormalize(DummyVecEnv([lambda: inner]), norm_obs=False))
    env.reset()
    infos = [env.step([0])[3][0] for _ in range(6)]
    assert [info["cost"][0] for info in infos] == [0, 0, 0, 0, 1, 0]
    assert [info.get("terminal_observation") for info in infos] == [None] * 4 + [5, None]
    assert env.envs == [inner]


@pytest.mark.parametrize("vectorize", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
@pytest.mark.parametrize("terminates", [False, True])
def test_an_ordinary_env_steps_as_it_does_under_sb3(terminates, vectorize):
    def steps(prepare):
        makers = [partial(ToyEnv, "dict", length=n, terminates=terminates) for n in (2, 3)]
        with closing(prepare(vectorize(makers))) as env:
            env.seed(0)
            return [env.reset(), *(env.step([0, 1]) for _ in range(7))]

    np.testing.assert_equal(steps(protect_last_step), steps(lambda env: env))


def test_a_cost_that_a_network_computed_can_be_copied():
    network = th.nn.Linear(1, 1)
    env = make_vec_env(lambda: ToyEnv(tamper=lambda env, step: step["info"].update(cost=network(th.ones(1)))))
    protect_last_step(env).reset()
    assert env.step([0])[3][0]["cost"] == network(th.ones(1))
