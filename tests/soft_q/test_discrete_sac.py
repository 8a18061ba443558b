import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.her import HerReplayBuffer

from sb3_trust.core.temperature import within_bounds
from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from tests.contract.toys import ToyEnv, differences, state_of
from tests.soft_q.toys import Bandit, BrightCorner

SMALL = {"learning_starts": 20, "batch_size": 32, "buffer_size": 5000, "train_freq": 1, "seed": 0}


@pytest.mark.parametrize("use_actor", [False, True])
@pytest.mark.parametrize(("ent_coef", "n_steps"), [(0.3, 1), (0.3, 3), ("auto_0.3", 1)])
def test_the_target_is_soft_for_a_given_temperature_and_plain_for_a_learnt_one(use_actor, ent_coef, n_steps):
    model = DiscreteSAC(
        "MlpPolicy",
        ToyEnv(terminates=True),
        ent_coef=ent_coef,
        ent_coef_learning_rate=0,
        gamma=0.9,
        use_actor=use_actor,
        n_steps=n_steps,
        device="cpu",
        **SMALL,
    ).learn(60)
    batch, policy = model.replay_buffer.sample(50), model.policy
    with th.no_grad():
        q = policy.critic(batch.observations).numpy()[:, np.arange(50), batch.actions[:, 0]]
        next_q = (np.min if ent_coef == 0.3 else np.mean)(policy.critic_target(batch.next_observations).numpy(), axis=0)
        probs = policy.logits(batch.next_observations).softmax(1).numpy() if use_actor else softmax(next_q / 0.3, 1)
    values = (probs * next_q).sum(1) + (0.3 * entropy(probs, axis=1) if ent_coef == 0.3 else 0)
    discounts = 0.9 if n_steps == 1 else batch.discounts.numpy()[:, 0]
    targets = batch.rewards.numpy()[:, 0] + discounts * (1 - batch.dones.numpy()[:, 0]) * values
    model._sample_batches = lambda n_batches, batch_size: [batch]
    model.train(gradient_steps=1, batch_size=50)
    expected = ((q - targets) ** 2).mean(1).sum() / 2
    assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(expected, rel=1e-4)


def test_targets_move_by_tau_once_an_interval():
    model = SoftQ("MlpPolicy", ToyEnv(), tau=0.25, target_update_interval=3, auto_scale=False, **SMALL).learn(20)
    critic, target = model.policy.critic.weights[0], model.policy.critic_target.weights[0]
    start = target.clone()
    model.train(gradient_steps=2, batch_size=8)
    assert th.equal(target, start) and not th.equal(critic, start)
    model.train(gradient_steps=1, batch_size=8)
    th.testing.assert_close(target, 0.75 * start + 0.25 * critic)


def test_predict_follows_the_weights_with_a_lag_that_grows_to_the_window():
    model = SoftQ("MlpPolicy", ToyEnv(), averaging_window=4, **SMALL).learn(21)
    newest, average = model.policy.critic.weights[0], model.policy.average.weights[0]
    assert th.equal(average, newest)
    before = model.learn(70, reset_num_timesteps=False).policy.average.weights[0].clone()
    model.train(gradient_steps=1, batch_size=8)
    th.testing.assert_close(average, 0.75 * before + 0.25 * newest)
    model.policy.average.zero_outputs()
    np.testing.assert_allclose(model.policy.action_probabilities(np.zeros(3)), 1 / 3)


def test_the_gradients_norm_is_clipped():
    policy_kwargs = {"optimizer_class": th.optim.SGD}
    model = DiscreteSAC(
        "MlpPolicy",
        ToyEnv(),
        learning_rate=1,
        max_grad_norm=0.01,
        policy_kwargs=policy_kwargs,
        auto_scale=False,
        **SMALL,
    )
    before = th.nn.utils.parameters_to_vector(model.policy.critic.parameters())
    model.learn(21)
    moved = th.nn.utils.parameters_to_vector(model.policy.critic.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("use_actor", [False, True])
def test_the_learnt_temperature_is_the_one_that_gives_the_target_entropy(use_actor):
    rewards = np.array([0, 0.5, 1])
    target = entropy(softmax(rewards / 0.4))
    env = make_vec_env(lambda: Bandit(rewards))
    model = DiscreteSAC("MlpPolicy", env, target_entropy=target, use_actor=use_actor, optimism=0, **SMALL).learn(1000)
    assert model.policy.temperature.item() == pytest.approx(0.4, rel=0.1)


@pytest.mark.parametrize(
    ("algorithm", "name"), [(DiscreteSAC, "temperature"), (SoftQ, "temperature"), (DistralSoftQ, "beta")]
)
def test_the_default_temperature_follows_the_rewards_unit_even_if_the_first_one_comes_late(algorithm, name):
    def temperature(unit):
        env = gym.wrappers.TransformReward(Bandit([0, unit], length=3), lambda reward: reward * (next(steps) > 25))
        steps = itertools.count()
        value = getattr(algorithm("MlpPolicy", env, **SMALL).learn(50).policy, name).item()
        return (1 / value if name == "beta" else value) / unit

    assert temperature(1e-3) == pytest.approx(temperature(1e3), rel=1e-2)


def test_soft_qs_default_temperature_gives_way_to_one_that_the_user_sets():
    model = SoftQ("MlpPolicy", Bandit([100, 100]), **SMALL).learn(25)
    model.ent_coef = chosen = model.ent_coef / 2
    assert model.learn(5, reset_num_timesteps=False).policy.temperature.item() == pytest.approx(chosen)


def test_a_target_entropy_that_no_temperature_meets_leaves_it_bounded():
    env = Bandit([0, 1])
    model = DiscreteSAC("MlpPolicy", env, target_entropy=0.99999 * math.log(2), ent_coef_learning_rate=1e3, **SMALL)
    assert 5 < model.learn(300).policy.temperature.item() <= 10


@given(st.floats(1e-9, 1e3), st.floats(1e-9, 1e3), st.floats(1e-3, 1e3))
def test_the_temperatures_bounds_follow_the_rewards_unit(proposed, present, unit):
    following = within_bounds(proposed, present, reward_size=1)
    assert min(proposed, present) <= following <= max(proposed, present)
    assert within_bounds(unit * proposed, unit * present, unit) == pytest.approx(unit * following)


def test_before_any_reward_the_temperature_can_rise_but_not_fall():
    assert within_bounds(0.02, 0.01, reward_size=0) == 0.02 and within_bounds(0.005, 0.01, reward_size=0) == 0.01


def test_auto_with_a_number_starts_there_and_a_number_alone_stays():
    for ent_coef, moves in [("auto_0.25", True), (0.25, False)]:
        model = DiscreteSAC("MlpPolicy", ToyEnv(), ent_coef=ent_coef, **SMALL)
        assert model.policy.temperature == 0.25
        assert bool(model.learn(30).policy.temperature != 0.25) == moves


def test_a_temperature_given_to_load_is_the_one_that_predict_uses(tmp_path):
    SoftQ("MlpPolicy", Bandit([0, 1]), **SMALL).learn(60).save(tmp_path / "model")
    probs = SoftQ.load(tmp_path / "model", ent_coef=1000.0).policy.action_probabilities(0)
    np.testing.assert_allclose(probs, 0.5, atol=0.01)


def test_predict_samples_from_the_policy():
    model = SoftQ("MlpPolicy", Bandit([0, 0.5, 1]), ent_coef=0.5, **SMALL).learn(200)
    actions, _ = model.predict(np.zeros(4000, int))
    np.testing.assert_allclose(np.bincount(actions) / 4000, softmax([0, 1, 2]), atol=0.03)
    assert model.predict(0, deterministic=True)[0] == 2


@pytest.mark.parametrize("use_actor", [False, True])
def test_a_policy_saves_and_loads_by_itself(use_actor, tmp_path):
    kwargs = {"net_arch": {"pi": [8], "qf": [4, 4]}, "n_critics": 3}
    policy = DiscreteSAC("MlpPolicy", ToyEnv(), use_actor=use_actor, policy_kwargs=kwargs, **SMALL).learn(40).policy
    policy.save(tmp_path / "policy")
    loaded, obs = type(policy).load(tmp_path / "policy"), np.float32([0.1, 0.2, 0.3])
    np.testing.assert_array_equal(loaded.action_probabilities(obs), policy.action_probabilities(obs))


def test_training_in_two_calls_equals_training_in_one():
    """The aids to exploration fade with each call's progress, so they are off here."""
    settings = SMALL | {"device": "cpu", "optimism": 0, "target_entropy": 0.4, "n_steps": 2}
    once = state_of(DiscreteSAC("MlpPolicy", ToyEnv(), **settings).learn(60))
    twice = DiscreteSAC("MlpPolicy", ToyEnv(), **settings).learn(30).learn(30, reset_num_timesteps=False)
    assert not differences(once, state_of(twice))


def test_hindsight_replay_solves_bit_flipping():
    env = make_vec_env(lambda: BitFlippingEnv(8), n_envs=4)
    settings = SMALL | {"batch_size": 128, "buffer_size": 10_000}
    model = DiscreteSAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, gamma=0.9, **settings).learn(6000)
    successes = []
    evaluate_policy(
        model, env, 40, callback=lambda step, _: step["done"] and successes.append(step["info"]["is_success"])
    )
    assert np.mean(successes) >= 0.9


def test_a_cnn_learns_to_find_the_bright_corner():
    policy_kwargs = {"features_extractor_kwargs": {"features_dim": 32}}
    model = DiscreteSAC("CnnPolicy", BrightCorner(), policy_kwargs=policy_kwargs, **SMALL | {"train_freq": 4}).learn(
        500
    )
    env = Monitor(BrightCorner())
    env.reset(seed=1)
    assert evaluate_policy(model, env, 40)[0] >= 0.95


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        *[(DiscreteSAC, "ent_coef", value) for value in (0, -1, "automatic", "auto_0", "auto_x", math.nan, None)],
        *[(DiscreteSAC, "target_entropy", value) for value in (-1, math.log(2), "low")],
        (DiscreteSAC, "tau", 0),
        (DiscreteSAC, "n_steps", 0),
        (DiscreteSAC, "train_freq", (0, "step")),
        (DiscreteSAC, "max_grad_norm", 0),
        (SoftQ, "ent_coef", "auto"),
    ],
)
def test_an_impossible_setting_is_refused_by_name(algorithm, name, value):
    with pytest.raises(ValueError, match=name):
        algorithm("MlpPolicy", gym.make("CartPole-v1"), **{name: value})


@pytest.mark.parametrize(("optimism", "action"), [(0, 0), (0.1, 1)])
def test_optimism_recovers_an_action_whose_value_starts_too_low(optimism, action):
    settings = SMALL | {
        "learning_starts": 0,
        "learning_rate": 0.02,
        "policy_kwargs": {"net_arch": [], "dueling": False},
    }
    model = SoftQ("MlpPolicy", Bandit([0, 1]), optimism=optimism, **settings)
    with th.no_grad():
        model.policy.critic.biases[-1][..., 1] = -4
    assert model.learn(500).predict(0, deterministic=True)[0] == action
