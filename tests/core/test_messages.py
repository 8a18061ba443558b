"""A newcomer's mistakes get errors that name the cause."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_trust import SAC, TRPO, DiscreteSAC
from sb3_trust.demos import record_demonstrations
from tests.contract.case import for_cases


@for_cases()
def test_an_unknown_policy_name_lists_the_choices(case):
    with pytest.raises(ValueError, match=r"'MlpPolicy' or 'CnnPolicy' or 'MultiInputPolicy', not 'MLP'"):
        case.model(policy="MLP")


@pytest.mark.parametrize(
    ("algorithm", "env", "other"), [(SAC, "CartPole-v1", "DiscreteSAC"), (DiscreteSAC, "Pendulum-v1", "SAC")]
)
def test_each_sac_names_the_other_for_the_other_kind_of_action(algorithm, env, other):
    with pytest.raises(AssertionError, match=f"use {other}"):
        algorithm("MlpPolicy", env)


def test_gymnasiums_vector_env_is_pointed_to_sb3s():
    env = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")])
    with pytest.raises(ValueError, match="SB3's VecEnv"):
        TRPO("MlpPolicy", env)
    with pytest.raises((TypeError, ValueError), match="VecEnv"):
        record_demonstrations(lambda obs: 0, env, 1)


@pytest.mark.filterwarnings("error:.*render_mode")
@pytest.mark.parametrize("env_id", ["sb3_trust/Inventory-v0", "sb3_trust/Heating-v0"])
def test_a_shipped_env_named_by_its_id_gives_no_warning_about_rendering(env_id):
    assert TRPO("MlpPolicy", env_id).n_envs == 1


@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_compute_reward_that_takes_no_batches_is_named(kind):
    class OneGoalAtATime(BitFlippingEnv):
        def compute_reward(self, achieved_goal, desired_goal, info):
            is_batch = np.ndim(achieved_goal) > 1
            return -(kind if is_batch else np.float64)(np.any(achieved_goal != desired_goal))

    env = OneGoalAtATime(5, max_steps=5)
    model = DiscreteSAC(
        "MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, learning_starts=20, buffer_size=99
    )
    with pytest.raises(ValueError, match=r"compute_reward.*one reward for each row"):
        model.learn(40)
