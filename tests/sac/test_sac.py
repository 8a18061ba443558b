"""SAC computes what SB3's does, takes its arguments, and lets a subclass change its losses."""

import inspect
import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.sac.policies import SACPolicy as StockPolicy

from sb3_trust.demos import record_demonstrations
from sb3_trust.ops.squashed_gaussian import squashed_sample
from sb3_trust.sac import SAC, SACLagrangian, SACPolicy
from sb3_trust.sac.acting import Sampler
from tests.contract.toys import ToyEnv, differences, state_of
from tests.sac.contract_cases import SMALL
from tests.sac.toys import QUICK, Peak

pytestmark = pytest.mark.filterwarnings("ignore::sb3_trust.constraints.CostLimitWarning")
NUMBERS = st.lists(st.floats(-1, 1), min_size=3, max_size=3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(NUMBERS, NUMBERS, NUMBERS)
def test_a_sample_has_the_density_of_sb3s_distribution(mean, log_std, noise):
    mean, log_std, noise = th.tensor([[mean], [log_std], [noise]], dtype=th.float64)
    actions, log_prob = squashed_sample(mean, log_std, noise)
    expected = SquashedDiagGaussianDistribution(3).proba_distribution(mean, log_std).log_prob(actions)
    assert th.allclose(log_prob, expected)


@pytest.mark.parametrize("algorithm", [SAC, SACLagrangian])
def test_it_takes_every_argument_of_sb3s_class(algorithm):
    assert issubclass(algorithm, sb3.SAC)
    assert set(inspect.signature(sb3.SAC).parameters) <= set(inspect.signature(algorithm).parameters)


@pytest.mark.parametrize("reduction", ["mean", "min"])
def test_the_losses_are_the_papers(reduction):
    """With SB3's own networks, and worked out through SB3's own methods."""
    options = {"ent_coef": 0.3, "gamma": 0.9, "n_steps": 1, "critic_reduction": reduction, "auto_scale": False}
    model = SAC(StockPolicy, ToyEnv(action="box", terminates=True), seed=0, **SMALL, **options).learn(40)
    batch, reduce = model.replay_buffer.sample(30), {"mean": th.mean, "min": th.amin}[reduction]

    def soft_value(critic, obs):
        th.manual_seed(0)
        actions, log_prob = model.actor.action_log_prob(obs)
        th.manual_seed(0)
        return reduce(th.cat(critic(obs, actions), dim=1), dim=1) - 0.3 * log_prob

    targets = batch.rewards[:, 0] + 0.9 * (1 - batch.dones[:, 0]) * soft_value(model.critic_target, batch[2])
    assert th.allclose(model._critic_targets(batch), targets, atol=1e-5)
    errors = sum((q[:, 0] - targets).square().mean() for q in model.critic(batch.observations, batch.actions))
    assert th.allclose(model._critic_loss(batch, targets.expand(2, -1)), errors / 2)
    loss = -soft_value(model.critic, batch.observations).mean()
    assert th.allclose(model._actor_loss(batch, model._choose(batch.observations)), loss, atol=1e-5)


def test_a_numeric_temperature_gives_the_boltzmann_policy_in_the_rewards_units():
    class OneStep(Peak):
        def step(self, action):
            return np.zeros(1, np.float32), self.reward(action[0] - 2, action[1] + 3) - 100, True, False, {}

    # exp(−(a − 5)² / α) is a Gaussian with the variance α / 2.
    model = SAC("MlpPolicy", OneStep(), ent_coef=2.0, **QUICK).learn(1500)
    actions = model.predict(np.zeros((4000, 1), np.float32))[0]
    assert actions.mean(axis=0) == pytest.approx([5, 5], abs=0.3)
    assert actions.std(axis=0) == pytest.approx([1, 1], abs=0.2)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("algorithm", [SAC, SACLagrangian])
def test_the_weights_follow_a_subclasss_losses(algorithm, fast_path):
    class Changed(algorithm):
        def _critic_loss(self, batch, targets):
            return super()._critic_loss(batch, th.full_like(targets, -3.0))

        def _actor_loss(self, batch, choice):
            return (choice.actions - 0.5).square().mean()

    options = SMALL | {"gradient_steps": 20, "learning_rate": 1e-2, "fast_path": fast_path}
    model = Changed("MlpPolicy", ToyEnv(action="box"), seed=0, **options).learn(64)
    batch = model.replay_buffer.sample(20)
    assert th.cat(model.critic(batch.observations, batch.actions)).detach().numpy() == pytest.approx(-3, abs=0.4)
    assert model.actor(batch.observations, deterministic=True).detach().numpy() == pytest.approx(0.5, abs=0.1)


def test_collection_samples_the_actors_distribution_on_both_paths():
    actor = SAC("MlpPolicy", ToyEnv(action="box"), seed=0, **SMALL).actor
    obs = np.full((5000, 3), 0.5, np.float32)
    expected = actor(th.from_numpy(obs)).detach().numpy()
    for fast_path in (True, False):
        actions = Sampler(actor, fast_path)(obs)
        for statistic in (np.mean, np.std):
            assert statistic(actions, axis=0) == pytest.approx(statistic(expected, axis=0), abs=0.04)


@pytest.mark.parametrize(
    ("n_envs", "arguments", "expected"),
    [
        (1, {}, (50, 25)),
        (8, {}, (7, 28)),
        (1, {"train_freq": 1}, (1, 1)),
        (1, {"gradient_steps": 1}, (2, 1)),
        (1, {"train_freq": (1, "episode")}, (1, -1)),
        (2, {"train_freq": 3, "gradient_steps": 9}, (3, 9)),
    ],
)
def test_an_update_rate_that_is_half_given_is_completed(n_envs, arguments, expected):
    model = SAC("MlpPolicy", make_vec_env(lambda: ToyEnv(action="box"), n_envs), buffer_size=100, **arguments)
    assert (model.train_freq.frequency, model.gradient_steps) == expected


def test_the_target_critics_move_by_tau_for_each_gradient_step():
    options = SMALL | {"learning_rate": 0.0, "tau": 0.03, "target_update_interval": 2, "auto_scale": False}
    model = SAC("MlpPolicy", ToyEnv(action="box"), **options).learn(24)
    leader, follower = model.critic.stack.biases[0], model.critic_target.stack.biases[0]
    follower.data = leader.data + 1
    model.train(26, 8)
    assert (follower - leader).detach().numpy() == pytest.approx(0.97**13, abs=1e-5)


def test_the_logged_temperature_is_in_the_rewards_units():
    def temperature(scale, ent_coef):
        env = ToyEnv(action="box", tamper=lambda env, step: step.update(reward=scale * step["reward"]))
        return math.exp(SAC("MlpPolicy", env, seed=0, ent_coef=ent_coef, **SMALL).learn(24).log_ent_coef.item())

    assert temperature(100, "auto") == pytest.approx(100 * temperature(1, "auto"), rel=1e-3)
    assert temperature(100, "auto_0.5") == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    "arguments",
    [
        {"use_sde": True, "sde_sample_freq": 3, "use_sde_at_warmup": True},
        {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))},
        {"policy_kwargs": {"share_features_extractor": True, "n_critics": 3, "net_arch": {"pi": [], "qf": []}}},
        {"policy": StockPolicy, "policy_kwargs": {"net_arch": [8]}},
    ],
    ids=["sde", "noise", "linear", "sb3_policy"],
)
def test_it_learns_with_sb3s_options(arguments):
    model = SAC(**{"policy": "MlpPolicy", "env": ToyEnv(action="box"), "seed": 0, **SMALL, **arguments}).learn(24)
    before = state_of(model)
    assert any("actor.mu" in name for name in differences(before, state_of(model.learn(32, reset_num_timesteps=False))))


@pytest.mark.parametrize("algorithm", [SAC, SACLagrangian])
def test_hindsight_replay_takes_one_step_returns(algorithm):
    class Costly(BitFlippingEnv):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info | {"cost": 2.0}

    options = SMALL | {"replay_buffer_class": sb3.HerReplayBuffer} | ({} if algorithm is SAC else {"cost_limit": 9})
    model = algorithm("MultiInputPolicy", Costly(3, continuous=True), seed=0, **options).learn(48)
    assert model.n_steps == 1 and model._n_updates == 8
    if algorithm is SACLagrangian:
        assert model.replay_buffer.sample(10).costs.tolist() == [[2.0]] * 10


def test_the_actor_loads_into_sb3s_class_and_the_policy_saves_by_itself(tmp_path):
    model = SAC("MlpPolicy", ToyEnv(action="box"), seed=0, **SMALL).learn(40)
    stock = sb3.SAC("MlpPolicy", ToyEnv(action="box"), buffer_size=1, policy_kwargs={"net_arch": [64, 64]})
    stock.actor.load_state_dict(model.actor.state_dict())
    model.policy.save(tmp_path / "policy")
    obs = np.float32([0.1, -0.5, 0.9])
    for other in (stock, SACPolicy.load(tmp_path / "policy")):
        assert np.array_equal(other.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])


def test_training_mode_reaches_every_trained_module_and_no_target():
    policy = SAC("MlpPolicy", ToyEnv(action="box"), **SMALL).policy
    for mode in (False, True):
        policy.set_training_mode(mode)
        assert {part.training for part in (*policy.actor.modules(), *policy.critic.modules())} == {mode}
        assert not any(part.training for part in policy.critic_target.modules())


def shown(dials):
    return record_demonstrations(lambda obs: np.float32(dials), Peak(), 8)


def test_it_improves_on_a_poor_controller():
    model = SAC("MlpPolicy", Peak(), demonstrations=shown([5, 6]), **QUICK).learn(3000)
    assert model.predict(np.float32([4]), deterministic=True)[0] == pytest.approx([3, 8], abs=1)


@pytest.mark.parametrize("steps", [50, 1700], ids=["before_any_update", "after_trials"])
def test_the_clone_is_returned_when_nothing_better_was_learnt(steps):
    class Misled(SAC):
        def _actor_loss(self, batch, choice):
            return choice.actions.mean()

    model = Misled("MlpPolicy", Peak(), demonstrations=shown([3, 8]), **QUICK).learn(steps)
    assert model.predict(np.arange(5, dtype=np.float32)[:, None])[0] == pytest.approx(np.tile([3, 8], (5, 1)), abs=0.2)


def test_action_bounds_that_stand_for_infinity_are_refused():
    most = np.finfo(np.float32).max
    with pytest.raises(ValueError, match="needs their real bounds"):
        SAC("MlpPolicy", ToyEnv(action=spaces.Box(-most, most, (1,), np.float32)))


def test_demonstrations_without_rewards_are_refused_at_once():
    with pytest.raises(ValueError, match="no rewards"):
        SAC("MlpPolicy", Peak(), demonstrations=[{"obs": np.zeros((3, 1)), "acts": np.ones((2, 2))}], buffer_size=9)


@pytest.mark.parametrize(
    ("n_episodes", "given", "expected"), [(5, None, 1), (25, None, 0.8), (40, None, 2 / 3), (5, 0.5, 0.5)]
)
def test_by_default_replay_leaves_out_no_steps_that_twenty_episodes_need(n_episodes, given, expected):
    model = SAC("MlpPolicy", ToyEnv(action="box", length=8), recent_share=given, **SMALL).learn(8 * n_episodes)
    assert model.replay_buffer.recent_share == pytest.approx(expected)
