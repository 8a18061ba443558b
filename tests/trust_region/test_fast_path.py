"""The fast path computes what the plain one does."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_trust import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.fast import fisher
from sb3_trust.fast.fisher import GaussNewtonFisher
from sb3_trust.fast.least_squares import StackedFit
from sb3_trust.ops import observations
from sb3_trust.trust_region import local_model
from sb3_trust.trust_region.local_model import LocalModel
from tests.contract.toys import ACTIONS, EachStep, ToyEnv, policy_for, state_of
from tests.trust_region.tools import collect, roughen

NETWORKS = [{}, {"activation_fn": th.nn.ReLU, "net_arch": [16, 8, 8]}, {"net_arch": []}]


def model_with_rollout(algorithm=CPO, observation="box", action="box", policy=None, **kwargs):
    env = make_vec_env(lambda: ToyEnv(observation, action), 2)
    model = algorithm(policy or policy_for(observation), env, n_steps=50, batch_size=20, seed=0, device="cpu", **kwargs)
    roughen(model.policy)
    return collect(model)


def local(model, fast_path):
    frames = model._scaling.frames(model._scaled_layers())
    return LocalModel(model.policy, model._batch(), model._surrogates, frames, fast_path)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("action", ACTIONS)
def test_gauss_newton_products_equal_the_double_backward(action, network, monkeypatch):
    monkeypatch.setattr(fisher, "_CHUNK", 64)
    model = model_with_rollout(action=action, policy_kwargs=network)
    fast, plain = local(model, True), local(model, False)
    assert fast._gauss_newton is not None and plain._gauss_newton is None
    assert th.allclose(fast.gradients, plain.gradients, atol=1e-5)
    vectors = th.randn(3, plain.gradients.shape[1])
    assert th.allclose(fast.fisher_product(vectors), plain.fisher_product(vectors), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("action", ACTIONS)
def test_the_products_predict_the_measured_kl_and_the_gradients_the_gains(action):
    model = local(model_with_rollout(action=action), True)
    step = 0.01 * model.gradients[:1] / model.gradients[0].norm()
    trials = []
    for sign in (1, -1):
        model.move(sign * step[0].numpy())
        trials.append(model.measure())
    model.restore()
    predicted = (step * model.fisher_product(step)).sum().item() / 2
    assert (trials[0].joint_kl + trials[1].joint_kl) / 2 == pytest.approx(predicted, rel=0.02)
    assert (trials[0].gains - trials[1].gains) / 2 == pytest.approx((model.gradients @ step[0]).numpy(), rel=0.02)


def test_a_batch_too_large_for_memory_gives_the_same_in_chunks(monkeypatch):
    model = model_with_rollout()
    whole = local(model, False)
    monkeypatch.setattr(local_model, "row_chunks", lambda obs: observations.row_chunks(obs, 3 * 30))
    chunked = local(model, False)
    assert len(chunked._chunks) == 4
    vectors = th.randn_like(whole.gradients)
    assert th.allclose(chunked.gradients, whole.gradients, atol=1e-5)
    assert th.allclose(chunked.fisher_product(vectors), whole.fisher_product(vectors), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "observation", "action", "kwargs"),
    [
        (TRPO, "box", "discrete", {}),
        (CPO, "box", "box", {}),
        (CPO, "dict", "multi_discrete", {"policy_kwargs": NETWORKS[1], "cost_limit": 4}),
        (CPO, "discrete", "multi_binary", {"policy_kwargs": NETWORKS[2]}),
        (CPO, "box", "box", {"use_sde": True}),
        (PCPO, "multi_discrete", "box_2d", {"projection": "l2"}),
        (PPOLagrangian, "box", "box", {}),
    ],
)
def test_updates_leave_the_same_weights_and_optimizer_states(algorithm, observation, action, kwargs):
    states = []
    for fast_path in (True, False):
        few = {"n_epochs": 2} if algorithm is PPOLagrangian else {"n_critic_updates": 2, "cg_max_steps": 5}
        model = model_with_rollout(algorithm, observation, action, **few, **kwargs)
        model.fast_path, model.batch_size = fast_path, 33  # the last minibatch has one sample
        model.normalize_advantage = algorithm is not PPOLagrangian
        for _ in range(2):
            model.train()
        states.append(state_of(model))
    assert states[0].keys() == states[1].keys()
    for name, tensor in states[0].items():
        assert th.allclose(tensor, states[1][name], rtol=2e-3, atol=2e-4), name


class Doubled(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(2 * latent_pi)


class Scaled(FlattenExtractor):
    def forward(self, observations):
        return 3 * super().forward(observations)


@pytest.mark.parametrize(
    ("policy", "policy_kwargs", "hooked", "stock"),
    [
        ("MlpPolicy", {}, False, True),
        (Doubled, {}, False, False),
        ("MlpPolicy", {"features_extractor_class": Scaled}, False, False),
        ("MlpPolicy", {"activation_fn": th.nn.GELU}, False, False),
        ("MlpPolicy", {}, True, False),
    ],
)
def test_only_a_stock_policy_takes_the_fast_path(policy, policy_kwargs, hooked, stock, monkeypatch):
    used = set()
    for owner, name in ((GaussNewtonFisher, "__call__"), (StackedFit, "fit")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original, n=name: used.add(n) or f(*args))
    model = CPO(policy, ToyEnv(), n_steps=16, policy_kwargs=policy_kwargs, device="cpu", seed=0)
    if hooked:
        model.policy.action_net.register_forward_hook(lambda module, inputs, output: 2 * output)
    model.learn(16, callback=EachStep(lambda step: None if "values" in step.locals else used.add("numpy")))
    assert used == ({"__call__", "fit", "numpy"} if stock else set())


def test_the_plain_path_shows_callbacks_all_of_sb3s_locals():
    names = {"obs_tensor", "values", "log_probs", "clipped_actions", "rollout_buffer", "n_steps", "env", "self"}
    callback = EachStep(lambda step: None)
    TRPO("MlpPolicy", ToyEnv(), n_steps=4, fast_path=False).learn(4, callback=callback)
    assert names <= callback.locals.keys()
    assert np.isfinite(callback.locals["values"].item())
