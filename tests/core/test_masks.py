import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import TRPO
from sb3_trust.core.masks import as_masks
from tests.contract.toys import ToyEnv


@pytest.mark.parametrize("form", [list, tuple, np.array, np.concatenate])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_mask_may_have_a_row_for_each_part(form, count):
    mask, space = form([np.array([1, 0]), np.array([0, 1])]), spaces.MultiDiscrete([2, 2])
    for given in (mask, [mask] * count, np.array([mask] * count)):
        assert as_masks(given, count, space).tolist() == [[True, False, False, True]] * count


def test_an_env_with_a_row_for_each_part_trains_within_its_masks():
    class Board(ToyEnv):
        def action_masks(self):
            return np.array([np.arange(4) < 1, np.arange(4) > 2])

        def step(self, action):
            assert action.tolist() == [0, 3]
            return super().step(action)

    env = make_vec_env(lambda: Board(action=spaces.MultiDiscrete([4, 4])), 2)
    assert TRPO("MlpPolicy", env, use_masking=True, n_steps=8, batch_size=16).learn(16).num_timesteps == 16


def test_a_policys_own_predict_keeps_its_state_and_its_allowed_choices_under_masks():
    class AlwaysTwo(ActorCriticPolicy):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return np.full(len(observation), 2), (state[0] + 1,)

    masks = np.array([[1, 1, 1]] * 20 + [[0, 1, 0]], bool)
    actions, state = TRPO(AlwaysTwo, ToyEnv()).predict(np.zeros((21, 3), np.float32), (4,), action_masks=masks)
    assert actions.tolist() == [2] * 20 + [1] and state == (5,)
