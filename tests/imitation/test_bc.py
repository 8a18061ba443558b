import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust.demos import load_demonstrations
from sb3_trust.imitation import BC
from sb3_trust.imitation.bc import validation_mask
from tests.demos.samples import DATA, episodes


@given(st.integers(3, 40), st.integers(1, 9), st.integers(0, 99))
def test_whole_episodes_are_held_out_where_there_are_enough(n_episodes, length, seed):
    mask = validation_mask(np.full(n_episodes, length), 0.3, np.random.default_rng(seed)).reshape(n_episodes, length)
    assert (mask == mask[:, :1]).all()
    assert abs(mask[:, 0].sum() - 0.3 * n_episodes) <= 1 and mask.any()


@pytest.mark.parametrize(
    ("lengths", "fraction", "held"),
    [([100], 0.3, 30), ([98, 2], 0.3, 30), ([1], 0.9, 0), ([5, 5], 0.99, 9), ([9] * 5, 0, 0)],
)
def test_otherwise_steps_are_held_out_and_one_is_left_to_train_on(lengths, fraction, held):
    assert validation_mask(np.array(lengths), fraction, np.random.default_rng(0)).sum() == held


class Watched(BC):
    """Notes the steps of each minibatch."""

    def _train_epoch(self, steps, callback):
        self.epochs = [*getattr(self, "epochs", []), steps.tolist()]
        return super()._train_epoch(steps, callback)


def test_each_epoch_sees_every_training_step_once_and_a_resumed_model_keeps_its_split(tmp_path):
    data = episodes([10] * 10)
    model = Watched("MlpPolicy", "CartPole-v1", data).learn(150)
    first, second, third = model.epochs
    assert len(set(first)) == len(first) == 70 and sorted(first) == sorted(second) and first != second
    assert len(third) == 10 and model.num_timesteps == 150
    model.save(tmp_path / "bc")
    resumed = Watched.load(tmp_path / "bc", model.env, demonstrations=data).learn(70, reset_num_timesteps=False)
    assert sorted(resumed.epochs[-1]) == sorted(first) and resumed.num_timesteps == 220


def held_out_loss(model):
    expert = model._expert_steps
    steps = np.flatnonzero(validation_mask(expert.lengths, 0.3, np.random.default_rng(model._split_seed)))
    obs, actions = (th.as_tensor(x, device=model.device) for x in (expert.observations(steps), expert.actions[steps]))
    return -model.policy.evaluate_actions(obs, actions)[1].mean().item()


def test_the_weights_that_did_best_on_the_held_out_steps_are_kept():
    model = BC("MlpPolicy", "CartPole-v1", episodes([10] * 10), learning_rate=0.02, seed=0)
    logged = model.learn(7000, log_interval=1000).logger.name_to_value
    assert logged["train/loss"] < 0.2 and logged["train/validation_loss"] > 1  # it has learnt the noise by heart
    assert held_out_loss(model) == pytest.approx(logged["train/best_validation_loss"], rel=1e-4)
    assert held_out_loss(model) < 0.9


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    ("env_id", "file"), [("CartPole-v1", "cartpole_expert"), ("Pendulum-v1", "pendulum_short_with_infos")]
)
def test_an_update_is_adam_on_sb3s_log_likelihood(env_id, file, fast_path):
    episode = load_demonstrations(DATA / file)[0]
    episode = dataclasses.replace(episode, acts=episode.acts.clip(-1, 1))  # away from Pendulum's bounds
    settings = {"batch_size": len(episode), "max_grad_norm": None, "fast_path": fast_path, "device": "cpu"}
    model = BC("MlpPolicy", env_id, [episode], validation_fraction=0, **settings, seed=0)
    expected = copy.deepcopy(model.policy)
    model.learn(3 * len(episode))
    for _ in range(3):
        expected.optimizer.zero_grad()
        (-expected.evaluate_actions(th.tensor(episode.obs[:-1]), th.tensor(episode.acts))[1].mean()).backward()
        expected.optimizer.step()
    th.testing.assert_close(model.policy.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)


class Untouchable(gym.Wrapper):
    def step(self, action):
        raise AssertionError("stepped")

    def reset(self, **kwargs):
        raise AssertionError("reset")


@pytest.mark.parametrize("n_envs", [1, 4])
def test_it_never_touches_the_env_and_callbacks_count_steps_as_in_sb3(tmp_path, n_envs):
    env = make_vec_env("CartPole-v1", n_envs, wrapper_class=Untouchable)
    BC("MlpPolicy", env, DATA / "cartpole_expert").learn(400, CheckpointCallback(200 // n_envs, str(tmp_path), "bc"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bc_200_steps.zip", "bc_400_steps.zip"]
