"""ASAF's and ASQF's update is the one in the paper."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_trust.demos import load_demonstrations
from sb3_trust.imitation import ASAF, ASQF
from tests.demos.samples import DATA


class Clock(gym.Env):
    """Shows its name and its step count since it was built. Episodes last `length` steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, name=0, length=3, action_space=None):
        self.name, self.length, self.time = name, length, 0
        self.action_space = action_space or gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.float32([self.name, self.time]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.name, self.time]), 0.0, self.time % self.length == 0, False, {}


def clock_episodes(lengths, actions):
    starts = np.cumsum([0, *lengths])
    return [
        {"obs": [[-1.0, t] for t in range(start, start + n + 1)], "acts": actions[start : start + n]}
        for start, n in zip(starts, lengths, strict=False)
    ]


@pytest.mark.parametrize(
    ("form", "own", "shown"),
    [
        ({"window_size": None}, ["012", "345", "6"], ["0123", "45"]),
        ({"window_size": 2}, ["01", "2", "34", "5", "6"], ["01", "23", "45"]),
        ({"window_size": 2, "window_stride": 1}, ["01", "12", "34", "45", "6"], ["01", "12", "23", "45"]),
        ({"window_size": 5, "windows_cross_episodes": True}, ["01234", "56"], ["01234", "5"]),
        ({"window_size": 1}, list("0123456"), list("012345")),
    ],
)
def test_minibatches_are_balanced_and_hold_the_right_windows(form, own, shown):
    env = DummyVecEnv([lambda: Clock(0), lambda: Clock(1)])
    demonstrations = clock_episodes([4, 2], [0] * 6)
    model = ASAF("MlpPolicy", env, demonstrations, **form, n_steps=7, batch_size=8, n_epochs=2, seed=0).learn(14)
    samples, minibatches = model._plan_round()

    found = {-1: [], 0: [], 1: []}
    for windows in minibatches:
        assert len(windows) >= 2
        for index in range(len(windows)):
            names, times = samples.observations.numpy(force=True)[windows[index : index + 1].steps()].astype(int).T
            assert len(set(names)) == 1 and (names[0] == -1) == (index < len(windows) / 2)
            found[names[0]].append("".join(map(str, times)))
    assert sorted(found[0]) == sorted(found[1]) == sorted(own * 2)
    assert set(found[-1]) == set(shown) and len(found[-1]) == len(own) * 4


def test_a_round_scores_only_the_expert_steps_that_it_draws():
    demonstrations = clock_episodes([500], [0] * 500)
    model = ASAF("MlpPolicy", Clock(), demonstrations, window_size=3, n_steps=6, n_epochs=1, seed=0).learn(6)
    samples, (windows,) = model._plan_round()
    assert len(samples.actions) == 12
    times = samples.observations.numpy(force=True)[windows[:2].steps(), 1].reshape(2, 3)
    assert (times[:, 0] % 3 == 0).all() and (np.diff(times) == 1).all()


class KeepActions(BaseCallback):
    def _on_training_start(self):
        self.actions = []

    def _on_step(self):
        self.actions.append(self.locals["clipped_actions"][0])
        return True


def categorical_log_prob(policy, obs, actions):
    return policy.get_distribution(obs).log_prob(actions)


def raw_logit(policy, obs, actions):
    return policy.action_net(policy.mlp_extractor.policy_net(obs))[range(len(obs)), actions]


def clipped_log_prob(policy, obs, actions):
    normal = policy.get_distribution(obs).distribution
    below = normal.cdf(actions)
    return th.where(actions == 0.5, 1 - below, th.where(actions == -0.5, below, normal.log_prob(actions).exp())).log()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("max_value", "max_norm"), [(None, None), (0.05, 0.1)])
@pytest.mark.parametrize("form", ["windows", "ASQF", "clipped"])
def test_a_round_is_gradient_descent_on_the_papers_loss(form, max_value, max_norm, fast_path):
    box = form == "clipped"
    expert_actions = np.float32([[0.5], [0.1], [-0.5], [0.5], [-0.2], [0]]) if box else np.array([0, 2, 2, 1, 0, 0])
    env = Clock(action_space=gym.spaces.Box(-0.5, 0.5, (1,)) if box else None)
    model = (ASQF if form == "ASQF" else ASAF)(
        "MlpPolicy",
        env,
        clock_episodes([3, 3], expert_actions),
        **({} if form == "ASQF" else {"window_size": 3}),
        **{"n_steps": 6, "batch_size": 12, "n_epochs": 3, "learning_rate": 0.05, "seed": 0, "device": "cpu"},
        **{"max_grad_value": max_value, "max_grad_norm": max_norm, "fast_path": fast_path, "auto_scale": False},
        policy_kwargs={"optimizer_class": th.optim.SGD, "ortho_init": False, "net_arch": [8]},
    )
    expected, callback = copy.deepcopy(model.policy), KeepActions()
    model.learn(6, callback)

    obs = th.tensor([[name, time] for name in (-1.0, 0.0) for time in range(6)])
    actions = th.tensor(np.concatenate([expert_actions, callback.actions]))
    assert not box or (actions[6:].abs() == 0.5).any()
    log_prob = clipped_log_prob if box else categorical_log_prob
    score, size = (raw_logit, 1) if form == "ASQF" else (log_prob, 3)
    old = log_prob(expected, obs, actions).detach()
    for _ in range(3):
        expert, own = (score(expected, obs, actions) - old).reshape(2, -1, size).sum(2).sigmoid()
        expected.optimizer.zero_grad()
        (-(expert.log().mean() + (1 - own).log().mean()) / 2).backward()
        if max_value:
            th.nn.utils.clip_grad_value_(expected.parameters(), max_value)
            assert th.nn.utils.clip_grad_norm_(expected.parameters(), max_norm) > max_norm
        expected.optimizer.step()
    th.testing.assert_close(model.policy.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_discriminator_does_not_learn_the_clipping():
    """A third of the expert's actions lie on a bound. The Gaussian from before the clipping is recovered."""
    actions = np.random.default_rng(0).normal(0.8, 0.5, (3000, 1)).clip(-1, 1)
    env = gym.wrappers.TimeLimit(Blank(), 10)
    episodes = [{"obs": np.zeros((11, 1)), "acts": part} for part in np.split(actions, 300)]
    settings = {"window_size": 1, "learning_rate": 1e-2, "policy_kwargs": {"net_arch": []}}
    model = ASAF("MlpPolicy", env, episodes, **settings, seed=0).learn(6000)
    normal = model.policy.get_distribution(th.zeros(1, 1, device=model.device)).distribution
    # A plain fit to the clipped actions would give 0.68 and 0.36.
    assert (normal.mean.item(), normal.stddev.item()) == pytest.approx((0.8, 0.5), abs=0.06)


class Blank(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


def test_whole_long_episodes_saturate_the_sigmoid_and_stay_finite():
    arguments = "MlpPolicy", "Pendulum-v1", DATA / "pendulum_expert", None
    models = [ASAF(*arguments, n_steps=400, learning_rate=0.3, seed=seed).learn(800) for seed in range(4)]
    assert max(model.logger.name_to_value["train/loss"] for model in models) > 20
    assert all(weight.isfinite().all() for model in models for weight in model.policy.parameters())


def test_unordered_steps_allow_only_windows_of_one():
    episode = load_demonstrations(DATA / "cartpole_expert")[0]
    batch = {"obs": episode.obs[:-1], "acts": episode.acts}
    with pytest.raises(ValueError, match="window_size=1"):
        ASAF("MlpPolicy", "CartPole-v1", batch)
    assert ASAF("MlpPolicy", "CartPole-v1", batch, window_size=1, n_steps=16).learn(16).num_timesteps == 16


@pytest.mark.parametrize(
    "kwargs",
    [
        {"window_size": 0},
        {"window_size": 2.5},
        {"window_stride": 0},
        {"window_stride": 2, "window_size": None},
        {"windows_cross_episodes": True, "window_size": None},
        {"max_grad_value": 0},
    ],
)
def test_impossible_windows_are_named(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        ASAF("MlpPolicy", "CartPole-v1", **kwargs)


def steady_expert(**kwargs):
    """ASAF whose rounds cannot move the policy, with an expert that always takes 0.5."""
    episodes = [{"obs": np.zeros((11, 1)), "acts": np.full((10, 1), 0.5)}]
    model = ASAF("MlpPolicy", Blank(), episodes, n_steps=3200, n_epochs=1, seed=0, **kwargs)
    model.train = lambda: None
    return model


def mean_and_std(model):
    normal = model.policy.get_distribution(th.zeros(1, 1, device=model.device)).distribution
    return normal.mean.item(), normal.stddev.item()


@pytest.mark.parametrize("kwargs", [{}, {"pretrain": True, "learning_rate": 1e-3}])
def test_a_new_gaussian_starts_as_a_clone_and_does_so_once(kwargs):
    model = steady_expert(**kwargs).learn(0)
    assert mean_and_std(model) == (0, 1)
    mean, std = mean_and_std(model.learn(3200))
    assert mean == pytest.approx(0.5, abs=0.05) and std < 0.95
    assert mean_and_std(model.learn(3200)) == (mean, std)


@pytest.mark.parametrize("kwargs", [{"pretrain": False}, {"learning_rate": 1e-3}])
def test_nothing_is_cloned_without_pretrain_or_at_a_rate_that_the_user_chose(kwargs):
    assert mean_and_std(steady_expert(**kwargs).learn(3200))[1] == 1


def test_loaded_weights_are_not_cloned_over():
    model = steady_expert()
    model.policy.log_std.data -= 1
    assert mean_and_std(model.learn(3200))[1] == pytest.approx(np.exp(-1))
