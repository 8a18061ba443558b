"""Every algorithm learns the right action for each observation, and not merely some change of its weights."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_trust.demos import record_demonstrations
from tests.contract.case import for_cases
from tests.contract.toys import EachStep, ToyEnv


class Cue(ToyEnv):
    """The room says whether the lowest or the highest action pays. The position is noise."""

    def __init__(self, action):
        super().__init__("dict", action)
        self.observation_space["room"] = spaces.Discrete(2)
        space = self.action_space
        self.answers = np.array([space.low, space.high] if isinstance(space, spaces.Box) else [0, space.n - 1])

    def closeness(self, obs, action):
        """1 for the right answer, 0 for the other one."""
        return 1 - np.mean(np.abs(action - self.answers[obs["room"]]) / np.ptp(self.answers, axis=0))

    def step(self, action):
        reward = self.closeness(self.obs, action)
        obs, _, *ends, _ = super().step(action)
        return obs, reward, *ends, {"cost": 0.0}


@pytest.mark.filterwarnings("ignore::UserWarning")
@for_cases()
def test_it_learns_the_action_that_each_observation_calls_for(case):
    env = Cue(case.actions[0])

    def expert(obs):
        return env.answers[obs["room"]]

    given = {"learning_rate": 0.01, "gamma": 0.3, "disc_learning_rate": 0.03, "pretrain": False, "expert": expert}
    given = {name: value for name, value in given.items() if case.takes(name)}
    if case.imitates:
        given["demonstrations"] = record_demonstrations(expert, Cue(case.actions[0]), 10, seed=0)
    model = case.model(env, "MultiInputPolicy", like=env, device="cpu", **given)
    env.observation_space.seed(1)
    observations = [env.observation_space.sample() for _ in range(10)]

    def has_learnt():
        return all(env.closeness(obs, model.predict(obs, deterministic=True)[0]) > 0.75 for obs in observations)

    assert not has_learnt()
    model.learn(3000, EachStep(lambda step: step.n_calls % 64 != 0 or not has_learnt()))
    assert has_learnt()
