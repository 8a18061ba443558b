"""What the defaults add to the paper, so that they work without tuning."""

from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.acer import ACERTrust
from tests.acer.helpers import CONTINUOUS, DISCRETE, counting_envs, perturb, small_model, update


def test_policy_improves_on_reacher_where_every_reward_is_negative():
    pytest.importorskip("mujoco")
    model = ACERTrust("MlpPolicy", "Reacher-v5", seed=0, stats_window_size=1000).learn(12_000)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    assert np.mean(returns[-40:]) > 0.7 * np.mean(returns[:20])
    assert model.policy.log_std.exp().max() < 0.4


@pytest.mark.parametrize("space", [DISCRETE, CONTINUOUS])
def test_error_that_all_values_share_does_not_move_the_policy(space):
    settings = {"learning_rate": 0, "retrace_lambda": 0, "trust_region": None, "max_grad_norm": None}
    model = small_model(counting_envs(space), **settings).learn(24)
    perturb(model.policy, 0.3)
    runs, gradients = model.replay_buffer.newest(9), []
    for offset in (0, -50):
        runs.rewards += offset
        th.manual_seed(0)
        update(model, runs)
        gradients.append(model.policy.action_net.weight.grad.numpy().copy())
    assert np.abs(gradients[0]).max() > 0.01
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_mean_returns_from_beyond_a_bound():
    model = small_model(counting_envs(CONTINUOUS, reward=0.0), learning_rate=0.02).learn(8)
    model.policy.action_net.bias.detach().copy_(th.tensor([4.0, -6.0]))
    model.learn(160)
    mean = model.policy.get_distribution(th.tensor([[0.3, 0.1, 0]])).distribution.mean.detach().numpy()[0]
    assert mean[0] < 1.5 and mean[1] > -0.75


@pytest.mark.parametrize("space", [DISCRETE, CONTINUOUS])
def test_automatic_entropy_bonus_follows_the_errors_spread_and_falls_for_discrete_actions(space):
    model, errors = small_model(counting_envs(space)), np.array([-1.0, 0.5, 3.0])
    first = model._entropy_coef(errors)
    assert model._entropy_coef(100 + 7 * errors) == pytest.approx(7 * first)
    model._experience.n_steps = 10**7
    assert 0 < model._entropy_coef(errors) <= first and (model._entropy_coef(errors) < first) == (space is DISCRETE)


def test_numeric_entropy_bonus_is_in_the_rewards_units():
    def probabilities(reward, ent_coef):
        model = small_model(counting_envs(reward=reward), ent_coef=ent_coef, learning_rate=0.01).learn(80)
        return model.policy.get_distribution(th.zeros(1, 3)).distribution.probs.detach()

    th.testing.assert_close(probabilities(128, 64), probabilities(1, 0.5), atol=1e-3, rtol=0)
    assert (probabilities(128, 0.5) - probabilities(1, 0.5)).abs().max() > 0.01


def test_unit_of_the_reward_is_the_one_that_vecnormalize_gives_it():
    model = small_model(env := VecNormalize(counting_envs(reward=1000))).learn(40)
    rewards = model.replay_buffer.newest(20, env).rewards
    assert model._units()[0] == pytest.approx(np.sqrt(np.mean(rewards**2)), rel=1e-3)


def test_new_model_takes_its_scales_from_a_loaded_buffer(tmp_path):
    first = small_model(counting_envs(reward=1000)).learn(40)
    first.save_replay_buffer(tmp_path / "buffer")
    second = small_model(counting_envs(reward=1000))
    second.load_replay_buffer(tmp_path / "buffer")
    assert second._units() == pytest.approx(first._units()) and not second._scaling.is_waiting


def test_released_model_keeps_its_settings():
    model = ACERTrust.load(Path(__file__).parents[1] / "release/saved/format_1/ACERTrust.zip")
    assert (model.retrace_lambda, model.correction_term, model.ent_coef, model.auto_scale) == (1, 10, 0.01, False)
