"""AIRL's reward, exported to train another agent."""

import io

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import TRPO
from sb3_trust.demos import record_demonstrations
from sb3_trust.imitation import AIRL
from tests.adversarial.toys import TRUST_REGION, Corridor, Signal, corridor_demonstrations, small
from tests.contract.toys import ToyEnv, policy_for, toy_demonstrations


class Grid(gym.Env):
    """3×3 cells. The goal is in a corner, and a pit in the middle also ends the episode. There is no reward."""

    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(4)
    GOAL, PIT, STARTS = 8, 4, (0, 1, 2, 3, 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.age = self.STARTS[self.np_random.integers(5)], 0
        return self.cell, {}

    def step(self, action):
        (row, column), (down, right) = divmod(self.cell, 3), ((-1, 0), (1, 0), (0, -1), (0, 1))[action]
        self.cell, self.age = 3 * min(max(row + down, 0), 2) + min(max(column + right, 0), 2), self.age + 1
        return self.cell, 0.0, self.cell in (self.GOAL, self.PIT), self.age == 20, {}


def trained_on(env, gamma, steps):
    return TRPO("MlpPolicy", env, gamma=gamma, seed=1, device="cpu", **TRUST_REGION | {"n_steps": 256}).learn(steps)


def test_a_fresh_agent_solves_a_grid_from_the_exported_reward_alone():
    demonstrations = record_demonstrations(lambda cell: 1 if cell in (2, 3, 5) else 3, Grid(), 20, seed=0)
    stream = io.BytesIO()
    small(AIRL, Grid(), demonstrations, gamma=0.9, disc_net_arch=[32]).learn(3072).save(stream)
    agent = trained_on(AIRL.load(stream).wrap_reward(Grid()), 0.9, 4096)
    episodes = record_demonstrations(agent, Grid(), 20, deterministic=True, seed=1)
    assert all(episode.obs[-1] == Grid.GOAL and len(episode) <= 4 for episode in episodes)


@pytest.mark.parametrize(("forward", "length"), [(1.0, 3), (0.0, Corridor.LIMIT)])
def test_a_state_only_reward_carries_whether_to_end_the_episode(forward, length):
    model = small(AIRL, Corridor(), corridor_demonstrations(forward), state_only=True).learn(2048)
    agent = trained_on(model.wrap_reward(Corridor()), model.gamma, 1536)
    assert len(record_demonstrations(agent, Corridor(), 1, deterministic=True)[0]) == length


def rewards_of(env, actions):
    env.seed(0)
    env.reset()
    return [env.step(np.array([action])) for action in actions]


def test_the_exported_reward_is_a_copy_and_the_envs_own_is_kept_aside():
    def toy():
        return ToyEnv(tamper=lambda env, step: step.update(reward=2.0))

    model = small(AIRL, toy(), toy_demonstrations(toy()))
    env = model.wrap_reward(toy())
    before = rewards_of(env, [0] * 7)
    model.learn(1)
    assert [step[1] for step in before] == [step[1] for step in rewards_of(env, [0] * 7)]
    assert [step[1] for step in before] != [step[1] for step in rewards_of(model.wrap_reward(toy()), [0] * 7)]
    assert before[-1][3][0]["env_reward"] == 2 and before[-1][3][0]["episode"]["r"] == 14


def test_a_terminal_step_pays_the_absorbing_state_and_a_time_limit_does_not():
    model = small(AIRL, Corridor(), corridor_demonstrations(0.0)).learn(1)
    leaving, staying = (rewards_of(model.wrap_reward(Corridor()), actions) for actions in ([1] * 3, [0] * 30))
    assert leaving[-1][1][0] < -100 and staying[-1][2][0] and staying[-1][1] == staying[-2][1]


@pytest.mark.parametrize("observation", ["image", "dict_with_image"])
def test_the_exported_reward_takes_channel_last_images(observation):
    model = AIRL(policy_for(observation), ToyEnv(observation, "box_2d"))
    env = model.wrap_reward(ToyEnv(observation, "box_2d"))
    assert np.isfinite(rewards_of(env, [np.zeros((2, 2))])[0][1]).all()


def test_an_env_that_shows_observations_otherwise_is_refused():
    def normalized(**kwargs):
        return VecNormalize(make_vec_env(Signal), **kwargs)

    model = small(AIRL, normalized(), Signal().demonstrations()).learn(1)
    model.wrap_reward(normalized(training=False))
    for env in (Signal(), normalized()):
        with pytest.raises(ValueError, match="learned on normalised"):
            model.wrap_reward(env)
    with pytest.raises(ValueError, match="learned on raw"):
        small(AIRL, Signal(), None).wrap_reward(normalized())
    with pytest.raises(ValueError, match="spaces do not match"):
        model.wrap_reward(Corridor())
