import copy
import inspect
from dataclasses import replace

import numpy as np
import pytest
import sb3_contrib
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_trust import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.trust_region.critics import reward_critic
from sb3_trust.trust_region.local_model import LocalModel
from tests.contract.toys import ToyEnv, differences, is_finite, state_of
from tests.trust_region.tools import History, collect, roughen, weights

OBS = th.as_tensor(np.random.default_rng(0).uniform(-1, 1, (50, 3)), dtype=th.float32)


def means(model):
    return model.policy.get_distribution(OBS.to(model.device)).distribution.mean.detach().clone()


def kl_of_update(model):
    obs = th.as_tensor(collect(model).rollout_buffer.observations[:, 0], device=model.device)
    with th.no_grad():
        before = copy.copy(model.policy.get_distribution(obs))
    model.train()
    kl = kl_divergence(before, model.policy.get_distribution(obs))
    return kl.reshape(len(obs), -1).sum(dim=1).mean().item()


@pytest.mark.parametrize("algorithm", [TRPO, CPO, PCPO])
def test_it_takes_sb3_contribs_arguments_in_order_with_their_defaults(algorithm):
    def defaults(cls):
        return [(name, p.default) for name, p in inspect.signature(cls.__init__).parameters.items()]

    changed = (
        {} if algorithm is TRPO else {"batch_size": 256, "cg_damping": None, "gae_lambda": None, "target_kl": None}
    )
    expected = list((dict(defaults(sb3_contrib.TRPO)) | changed).items())
    assert defaults(algorithm)[: len(expected)] == expected


@pytest.mark.parametrize("action", ["box", "discrete", "multi_discrete", "multi_binary"])
def test_the_step_points_where_sb3_contribs_does(action):
    kwargs = {"n_steps": 128, "n_critic_updates": 0, "seed": 0, "device": "cpu", "target_kl": 1e-4}
    ours = TRPO("MlpPolicy", ToyEnv(action=action), auto_scale=False, **kwargs)
    theirs = sb3_contrib.TRPO("MlpPolicy", ToyEnv(action=action), **kwargs)
    start = weights(ours.policy)
    assert th.equal(start, weights(theirs.policy))
    collect(theirs).rollout_buffer = copy.deepcopy(collect(ours).rollout_buffer)
    theirs.n_critic_updates = 1  # it cannot average the losses of none
    theirs.policy.optimizer.step = lambda: None
    ours.train()
    theirs.train()
    steps = [weights(model.policy) - start for model in (ours, theirs)]
    assert th.cosine_similarity(*steps, dim=0) > 0.999
    assert 0.79 < steps[0].norm() / steps[1].norm() < 1.26  # either line search may shrink once more


@pytest.mark.parametrize(
    ("action", "joint_kl", "bound"),
    [("box_2d", False, 4), ("box_2d", True, 1), ("multi_binary", False, 3), ("multi_discrete", False, 1)],
)
def test_the_kl_bound_is_per_dimension_unless_it_is_joint(action, joint_kl, bound):
    model = TRPO("MlpPolicy", ToyEnv(action=action), n_steps=256, joint_kl=joint_kl, cg_damping=1e-3, seed=0)
    history = History(model)
    kl = kl_of_update(model)
    assert 0.006 * bound < kl <= 0.01 * bound
    assert history["train/joint_kl"] == pytest.approx([kl], rel=1e-3)
    assert history["train/kl_divergence_loss"] == pytest.approx([kl / bound], rel=1e-3)


class LearntFeatures(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.value_of_input = th.nn.Sequential(th.nn.Linear(3, 8), th.nn.BatchNorm1d(8), th.nn.Dropout())

    def forward(self, obs):
        return self.value_of_input(obs)


@pytest.mark.parametrize("algorithm", [TRPO, CPO])
def test_the_critics_never_move_an_extractor_that_the_actor_uses_whatever_its_name(algorithm):
    kwargs = {"features_extractor_class": LearntFeatures}
    model = algorithm("MlpPolicy", ToyEnv(), n_steps=128, learning_rate=0.1, policy_kwargs=kwargs, seed=0)
    extractor, head = weights(model.policy.features_extractor), weights(model.policy.value_net)
    assert 0 < kl_of_update(model) <= model.target_kl
    assert not th.equal(extractor, weights(model.policy.features_extractor))
    assert not th.equal(head, weights(model.policy.value_net))


def test_running_a_shared_extractor_only_once_leaves_the_critics_fit_as_it_is(monkeypatch):
    def fitted():
        options = {"features_extractor_class": LearntFeatures}
        model = TRPO("MlpPolicy", ToyEnv(), n_steps=64, batch_size=16, policy_kwargs=options, seed=0)
        calls = []
        model.policy.features_extractor.register_forward_hook(lambda *_: calls.append(None))
        return weights(model.learn(64).policy), len(calls)

    def every_time(policy, shared):
        return replace(reward_critic(policy, shared), predict=policy.predict_values, encode=None)

    once, n_calls = fitted()
    monkeypatch.setattr("sb3_trust.trust_region.trpo.reward_critic", every_time)
    expected, n_plain_calls = fitted()
    assert th.allclose(once, expected, atol=1e-4) and n_plain_calls - n_calls == 39


def test_a_frozen_layer_stays_frozen():
    model = TRPO("MlpPolicy", ToyEnv(), n_steps=64, seed=0)
    frozen = th.nn.ModuleList([model.policy.mlp_extractor.policy_net[0], model.policy.mlp_extractor.value_net[0]])
    before = weights(frozen.requires_grad_(False))
    assert kl_of_update(model) > 0
    assert th.equal(before, weights(frozen))


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("normalize_advantage", [True, False])
def test_all_zero_advantages_give_no_step(normalize_advantage, fast_path):
    kwargs = {"normalize_advantage": normalize_advantage, "fast_path": fast_path}
    model = collect(TRPO("MlpPolicy", ToyEnv(action="box"), n_steps=16, seed=0, **kwargs))
    model.rollout_buffer.advantages[:] = 0
    before = means(model)
    model.train()
    assert th.equal(before, means(model)) and is_finite(state_of(model))


@pytest.mark.parametrize("algorithm", [TRPO, CPO])
def test_a_rollout_of_one_sample_gives_no_step_and_no_nan(algorithm):
    model = algorithm("MlpPolicy", ToyEnv(action="box"), n_steps=1, seed=0, auto_scale=False)
    before = means(model)
    assert th.equal(before, means(model.learn(3))) and is_finite(state_of(model))


def test_a_failed_line_search_restores_the_weights_exactly():
    model = TRPO("MlpPolicy", ToyEnv(action="box"), n_steps=32, target_kl=1e4, line_search_max_iter=2, seed=0)
    history, before = History(model), means(collect(model))
    model.train()
    assert history["train/is_line_search_success"] == [0]
    assert th.equal(before, means(model))


@pytest.mark.parametrize("algorithm", [TRPO, CPO])
def test_ctrl_c_within_the_line_search_leaves_the_last_accepted_weights(algorithm, monkeypatch):
    model = algorithm("MlpPolicy", ToyEnv(), n_steps=32, seed=0).learn(32)
    before = state_of(model)

    def interrupt(self):
        assert differences(before, state_of(model))
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalModel, "measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(32)
    assert not differences(before, state_of(model))


def test_sub_sampling_takes_the_step_from_fewer_samples():
    model = collect(CPO("MlpPolicy", ToyEnv(), n_steps=64, sub_sampling_factor=4, seed=0))
    assert model._local_model(model._batch())._n_samples == 16


class OwnBuffer(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values, dones)
        self.computed = True


class ReadsBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        state = np.random.get_state()
        next(self.locals["rollout_buffer"].get())
        np.random.set_state(state)


@pytest.mark.parametrize("algorithm", [CPO, PPOLagrangian])
def test_a_custom_buffer_and_a_callback_that_reads_the_buffer_leave_the_update_as_it_is(algorithm):
    def trained(callback=None, **kwargs):
        model = algorithm("MlpPolicy", make_vec_env(ToyEnv, 2), n_steps=32, seed=0, device="cpu", **kwargs)
        roughen(model.policy)
        return model.learn(64, callback=callback)

    usual, custom = trained(), trained(rollout_buffer_class=OwnBuffer)
    assert custom.rollout_buffer.computed
    assert th.allclose(weights(usual.policy), weights(custom.policy), atol=2e-3)
    assert th.equal(weights(usual.policy), weights(trained(ReadsBuffer()).policy))


def test_the_trained_policy_is_sb3s_own_and_deploys_alone(tmp_path):
    model = CPO("MlpPolicy", ToyEnv(), n_steps=32, seed=0).learn(32)
    assert type(model.policy) is ActorCriticPolicy
    model.policy.save(tmp_path / "policy.pt")
    assert b"sb3_trust" not in (tmp_path / "policy.pt").read_bytes()


def test_min_std_stops_the_noise_from_falling_further_and_follows_its_schedule():
    def final_std(**kwargs):
        env = ToyEnv(action="box")
        env.step = lambda action: (env.reset()[0], -float(np.square(action).sum()), True, False, {})
        kwargs["policy_kwargs"] = {"log_std_init": 0}
        model = TRPO("MlpPolicy", env, n_steps=128, n_critic_updates=1, target_kl=0.05, seed=0, **kwargs)
        history = History(model)
        model.learn(128 * 12)
        assert max(history["train/kl_divergence_loss"]) <= 0.05
        return model.policy.log_std.exp().min().item()

    assert final_std(min_std=0.8) == pytest.approx(0.8, rel=1e-4)
    assert final_std(min_std=2.0) >= 1
    assert final_std() < final_std(min_std=lambda remaining: 0.6 + 0.4 * remaining) < 0.7


@pytest.mark.parametrize("kwargs", [{"env": "CartPole-v1"}, {"env": "Pendulum-v1", "use_sde": True}])
def test_min_std_is_refused_where_there_is_no_such_deviation(kwargs):
    with pytest.raises(ValueError, match="min_std"):
        TRPO("MlpPolicy", min_std=0.5, **kwargs)
