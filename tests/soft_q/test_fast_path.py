"""The fast path is the same algorithm as the plain one, and both follow a loss that a subclass changes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ, SoftQPolicy
from tests.contract.toys import ToyEnv, policy_for, state_of
from tests.soft_q.toys import Bandit


def make(algorithm, observation="box", policy=None, **kwargs):
    env = DummyVecEnv([partial(ToyEnv, observation)] * 3)
    settings = {
        "learning_starts": 12,
        "batch_size": 16,
        "buffer_size": 300,
        "train_freq": 1,
        "device": "cpu",
        "seed": 0,
    }
    return algorithm(policy or policy_for(observation), env, **settings | kwargs)


@pytest.mark.parametrize("algorithm", [DiscreteSAC, partial(DiscreteSAC, use_actor=True), SoftQ, DistralSoftQ])
@pytest.mark.parametrize(
    ("observation", "kwargs"),
    [
        ("box", {}),
        ("discrete", {}),
        ("dict", {"max_grad_norm": 0.05, "policy_kwargs": {"dueling": False, "activation_fn": nn.Tanh}}),
        ("multi_discrete", {"policy_kwargs": {"net_arch": [], "optimizer_class": th.optim.SGD}, "max_grad_norm": 0.8}),
    ],
)
def test_both_routes_take_the_same_actions_and_steps(algorithm, observation, kwargs):
    fast, plain = (make(algorithm, observation, fast_path=fast, **kwargs).learn(45) for fast in (True, False))
    assert fast._acting().in_numpy is not None and plain._acting().in_numpy is None
    np.testing.assert_array_equal(fast.replay_buffer.actions, plain.replay_buffer.actions)
    th.testing.assert_close(state_of(fast), state_of(plain), rtol=1e-3, atol=2e-5)
    np.testing.assert_allclose(*(m._acting()(fast._last_obs) for m in (fast, plain)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [
        (DiscreteSAC, {}),
        (DiscreteSAC, {"ent_coef": 0.2, "n_steps": 2, "max_grad_norm": 0.05}),
        (DiscreteSAC, {"auto_scale": False, "policy_kwargs": {"n_critics": 3}}),
        (DiscreteSAC, {"cloning_weight": 2.0, "policy_kwargs": {"layer_norm": True}}),
        (DiscreteSAC, {"use_masking": True}),
        (SoftQ, {"use_masking": True, "optimism": 0.3}),
        (DistralSoftQ, {}),
        (DistralSoftQ, {"beta": 3, "alpha": 0.5, "max_grad_norm": 0.05}),
        (DistralSoftQ, {"freeze_prior": True, "auto_scale": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:use_masking")
def test_the_accelerator_takes_the_step_of_the_torch_losses(algorithm, kwargs):
    fast = make(algorithm, **kwargs).learn(30)
    fast._current_progress_remaining = 0.9
    plain, batch = copy.deepcopy(fast), fast.replay_buffer.sample(18)._replace(n_demonstrated=5)
    if fast.use_masking:
        masks = th.rand(2, 18, 3, generator=th.Generator().manual_seed(0)) < 0.6  # an empty next mask is a lost one
        batch = batch._replace(action_masks=masks[0].scatter(1, batch.actions, True), next_action_masks=masks[1])
    plain.fast_path, fast.policy.critic.weights[0].grad = False, None
    logs = []
    for model in (fast, plain):
        model._sample_batches = lambda n_batches, batch_size: [batch]
        np.random.seed(0)
        model.train(1, 18)
        logs.append(dict(model.logger.name_to_value))
    assert fast.policy.critic.weights[0].grad is None, "autograd did the work"
    assert logs[0] == pytest.approx(logs[1], rel=1e-4)
    th.testing.assert_close(state_of(fast), state_of(plain), rtol=1e-4, atol=1e-6)


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class Contrary(SoftQPolicy):
    def logits(self, obs):
        return -super().logits(obs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"policy_kwargs": {"features_extractor_class": Doubling}},
        {"policy_kwargs": {"activation_fn": nn.PReLU}},
        {"policy": Contrary},
    ],
)
def test_training_acts_as_a_custom_policy_does(kwargs):
    model = make(SoftQ, **kwargs).learn(30)
    expected = model.policy.logits(th.as_tensor(model._last_obs)).detach()
    np.testing.assert_allclose(model._acting()(model._last_obs), expected, rtol=1e-5)


def test_training_follows_weights_that_a_callback_replaces():
    model = make(SoftQ)

    def zero_weights(local_variables, _):
        if model.num_timesteps == 3:
            model.policy.load_from_vector(0 * model.policy.parameters_to_vector() + 0.01)
        return True

    model.learn(30, callback=zero_weights)
    expected = model.policy.logits(th.as_tensor(model._last_obs)).detach()
    np.testing.assert_allclose(model._acting()(model._last_obs), expected, rtol=1e-4)


class Pessimist(SoftQ):
    def _critic_loss(self, q, targets, batch):
        return super()._critic_loss(q, -targets, batch)


class Rebel(DiscreteSAC):
    def _actor_loss(self, log_probs, q, temperature, batch):
        return -log_probs[:, 0].mean()


class Dissenter(DistralSoftQ):
    def _distillation_loss(self, log_prior, teacher, weights, masks):
        return -(weights * log_prior[:, 0]).sum()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("subclass", "kwargs"), [(Pessimist, {}), (Rebel, {"use_actor": True}), (Dissenter, {})])
def test_the_weights_follow_a_loss_that_a_subclass_changes(subclass, kwargs, fast_path):
    def choice(algorithm):
        settings = {"learning_starts": 20, "buffer_size": 99, "batch_size": 16, "train_freq": 1, "learning_rate": 0.01}
        model = algorithm("MlpPolicy", Bandit([0, 1]), fast_path=fast_path, seed=0, **settings, **kwargs).learn(45)
        return getattr(model, "distilled_policy", model).predict(0, deterministic=True)[0]

    assert (choice(subclass.__base__), choice(subclass)) == (1, 0)
