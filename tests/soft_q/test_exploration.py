"""The defaults find rewards that are rare, and do not prefer staying alive to collecting them."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_trust import DiscreteSAC, DistralSoftQ, SoftQ
from sb3_trust.demos import record_demonstrations
from tests.contract.toys import ToyEnv
from tests.soft_q.toys import Bandit

SMALL = {"learning_starts": 20, "batch_size": 32, "buffer_size": 5000, "train_freq": 1, "device": "cpu", "seed": 0}


class Lock(gym.Env):
    """Pays 1 for the right sequence of eight actions. Any wrong one ends the episode."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(4)

    @staticmethod
    def key(position):
        return 3 * int(position) % 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.key(self.position)
        self.position += int(is_right)
        return self.position, float(self.position == 8), not is_right or self.position == 8, False, {}


class Door(Bandit):
    """Action 1 ends the episode and pays 1. Action 0 waits, for nothing."""

    def step(self, action):
        return 0, float(action), action == 1, False, {}


@pytest.mark.parametrize("algorithm", [DiscreteSAC, SoftQ, DistralSoftQ])
def test_before_the_first_reward_the_policy_is_exactly_uniform(algorithm):
    env = ToyEnv(terminates=algorithm is not DiscreteSAC, tamper=lambda env, step: step.update(reward=0.0))
    policy = algorithm("MlpPolicy", env, **SMALL).learn(60).policy
    th.testing.assert_close(policy.logits(th.randn(50, 3)).softmax(1), th.full((50, 3), 1 / 3))


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "waits"),
    [
        (DiscreteSAC, {"target_entropy": 0.6}, False),
        (DiscreteSAC, {"ent_coef": 0.5}, True),
        (DistralSoftQ, {"alpha": 0}, False),
        (DistralSoftQ, {"alpha": 0, "beta": 2}, True),
    ],
)
def test_by_default_entropy_does_not_pay_the_agent_to_put_off_the_goal(algorithm, kwargs, waits):
    model = algorithm("MlpPolicy", Door([0, 1]), learning_rate=0.01, tau=0.5, **SMALL, **kwargs).learn(150)
    wait, go = model.policy.critic(th.ones(1, 1))[0, 0]
    assert go.item() == pytest.approx(1, abs=0.1)
    assert (wait > go) == waits


@pytest.mark.parametrize(
    ("rewards", "length", "start"), [([-3, -3], 1000, -60), ([-3, -3], 4, 0), ([-3, -5], 1000, 0), ([3, 3], 1000, 0)]
)
def test_values_start_at_twice_a_constant_endless_cost_and_otherwise_at_zero(rewards, length, start):
    env = gym.wrappers.TransformObservation(Bandit(rewards, length), lambda _: np.ones(1), gym.spaces.Box(0, 1, (1,)))
    policy = DiscreteSAC("MlpPolicy", env, gamma=0.9, learning_rate=0, **SMALL).learn(22).policy
    for critic in (policy.critic, policy.critic_target, policy.average):
        np.testing.assert_allclose(critic(th.ones(1, 1)).detach(), start, rtol=1e-5)


def test_values_of_discrete_states_start_at_zero_under_a_constant_endless_cost():
    policy = DiscreteSAC("MlpPolicy", Bandit([-3, -3], 1000), gamma=0.9, learning_rate=0, **SMALL).learn(22).policy
    assert not policy.critic(th.ones(1, 1)).any()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("env", "highest"), [(Door([0, 1]), 1), (Bandit([0, 1], 1000), 10)])
def test_targets_never_count_on_more_than_the_rewards_seen_could_add_up_to(env, highest, fast_path):
    settings = {"gamma": 0.9, "n_steps": 1, "optimism": 0, "tau": 1e-9, "learning_rate": 0.03, "fast_path": fast_path}
    model = DiscreteSAC("MlpPolicy", env, **SMALL, **settings).learn(40)
    model.policy.critic_target.biases[-1][..., 0] += 1000
    model.train(300, 32)
    assert model.policy.q_values(th.tensor([0]))[0, 0].item() == pytest.approx(0.9 * highest, rel=0.05)


@pytest.mark.parametrize("fast_path", [True, False])
def test_avoiding_dead_ends_opens_a_lock_that_random_actions_would_not(fast_path):
    model = DiscreteSAC("MlpPolicy", Lock(), fast_path=fast_path, **SMALL)  # one random episode in 65,536 opens it
    model.learn(2000, lambda *_: model._is_searching or not model._n_updates)
    assert model.replay_buffer.rewards.any()
    # What the dead ends cost is forgotten with the first reward.
    assert model.policy.q_values(th.arange(8)).abs().max() < 0.1


def test_loaded_weights_are_not_forgotten_with_the_first_reward():
    model = DiscreteSAC("MlpPolicy", Door([0, 1]), learning_rate=0, **SMALL | {"learning_starts": 1})
    model.policy.critic.biases[-1].data[:] = th.tensor([7.0, 2, 0])
    model.learn(100)
    assert 0 == model.replay_buffer.rewards[:2].sum() < model.replay_buffer.rewards.sum()
    assert model.policy.q_values(th.tensor([0])).tolist() == [[8, 6]]


def test_hundreds_of_discrete_states_each_get_their_own_value():
    class Lottery(Bandit):
        def step(self, action):
            reward, self.state = float(action == self.state % 2), int(self.np_random.integers(300))
            return self.state, reward, False, False, {}

    env = Lottery([0, 0])
    env.observation_space, env.state = spaces.Discrete(300), 0
    model = DiscreteSAC("MlpPolicy", env, gamma=0, **SMALL | {"learning_starts": 2000, "batch_size": 64}).learn(2080)
    values = model.policy.q_values(th.arange(300)).detach().numpy()
    assert np.abs(values - np.eye(2)[np.arange(300) % 2]).mean() < 0.2


def test_the_defaults_find_the_shortest_way_across_a_lake_with_many_holes():
    lake = gym.make("FrozenLake-v1", desc=["SFFFH", "FFFHF", "HFFFF", "FHFFH", "FFHFG"], is_slippery=False)
    model = DiscreteSAC("MlpPolicy", lake, seed=0, buffer_size=10_000).learn(10_000)
    assert evaluate_policy(model, model.get_env(), 1, return_episode_rewards=True) == ([1], [8])


def test_the_defaults_reach_frozen_lakes_goal():
    model = DiscreteSAC("MlpPolicy", gym.make("FrozenLake-v1"), seed=0, buffer_size=20_000).learn(20_000)
    assert evaluate_policy(model, make_vec_env("FrozenLake-v1", 20, seed=0), 100)[0] >= 0.4


@pytest.mark.parametrize("use_actor", [False, True])
def test_demonstrations_lead_to_a_reward_that_random_actions_miss(use_actor):
    shown = record_demonstrations(Lock.key, Lock(), 1, seed=0)
    model = DiscreteSAC("MlpPolicy", Lock(), demonstrations=shown, use_actor=use_actor, **SMALL).learn(200)
    assert model.predict(np.arange(8), deterministic=True)[0].tolist() == [Lock.key(place) for place in range(8)]
    assert model.replay_buffer.rewards.sum() > 0


def test_the_agent_improves_on_its_demonstrations_and_saves_without_them(tmp_path):
    shown = record_demonstrations(lambda obs: 1, Bandit([0, 1, 2]), 5, seed=0)
    model = DiscreteSAC("MlpPolicy", Bandit([0, 1, 2]), demonstrations=shown, learning_rate=0.01, **SMALL).learn(300)
    model.save(tmp_path / "model")
    loaded = DiscreteSAC.load(tmp_path / "model", Bandit([0, 1, 2]))
    assert loaded.predict(0, deterministic=True)[0] == 2
    assert loaded.demonstrations is None


def test_demonstrations_without_rewards_are_refused():
    with pytest.raises(ValueError, match="reward"):
        DiscreteSAC("MlpPolicy", Lock(), demonstrations=[{"obs": np.array([0, 1]), "acts": np.array([0])}])


@pytest.mark.parametrize(("n_steps", "expected"), [(None, [2, 1]), (2, [2, 2])])
def test_only_the_default_returns_shorten_during_training(n_steps, expected):
    lengths = []
    model = DiscreteSAC("MlpPolicy", Bandit([0, 1]), n_steps=n_steps, **SMALL)
    model.learn(100, lambda *_: lengths.append(model.replay_buffer.n_steps) or True)
    assert [lengths[35], lengths[70]] == expected
