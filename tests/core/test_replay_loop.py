import io

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sb3_trust import SAC
from tests.contract.case import for_cases
from tests.contract.toys import ToyEnv, differences, state_of


@pytest.mark.filterwarnings("ignore::sb3_trust.CostLimitWarning")
@for_cases(lambda case: case.replays)
def test_calls_that_are_each_shorter_than_the_warm_up_train_once_it_is_over(case):
    model = case.model(learning_starts=100)
    while model.replay_buffer.size() < 50:
        model.learn(16)
    assert model._n_updates == 0 or "ACER" in case.name  # it learns from each rollout
    before = state_of(model)
    for _ in range(6):
        model.learn(16)
    assert model._n_updates > 0 and differences(before, state_of(model))


def test_a_second_call_takes_no_random_actions():
    model = SAC("MlpPolicy", ToyEnv(action="box"), learning_starts=20, buffer_size=200, train_freq=10).learn(30)
    model.action_space.sample = lambda: pytest.fail("the warm-up began again")
    assert model.learn(10).num_timesteps == 10


@pytest.mark.parametrize("n_envs", [1, 2])
def test_action_noise_follows_the_number_of_envs(n_envs):
    def envs(count):
        return make_vec_env(lambda: ToyEnv(action="box"), count)

    noise = NormalActionNoise(np.zeros(2), np.full(2, 0.1))
    SAC("MlpPolicy", envs(3), action_noise=noise, buffer_size=200, train_freq=2).learn(6).save(file := io.BytesIO())
    assert SAC.load(file, envs(n_envs)).learn(6).action_noise().size == 2 * n_envs
