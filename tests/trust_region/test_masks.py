import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_trust import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.core.masks import choice_sizes
from sb3_trust.trust_region.local_model import LocalModel
from tests.contract.toys import ToyEnv, is_finite, state_of
from tests.trust_region.tools import collect, roughen

ALGORITHMS = [TRPO, CPO, PCPO, PPOLagrangian]


class InInfo(gym.Wrapper):
    """Forbids one choice of each part of the action, which changes with every step, and fails if it is taken."""

    def draw(self, info):
        self.forbidden = [self.np_random.integers(size) for size in choice_sizes(self.action_space)]
        pairs = zip(choice_sizes(self.action_space), self.forbidden, strict=True)
        self.mask = tuple(np.int8(np.arange(size) != choice) for size, choice in pairs)
        return self.report(info)

    def report(self, info):
        return info | {"action_mask": self.mask if len(self.mask) > 1 else self.mask[0]}

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs, self.draw(info)

    def step(self, action):
        assert not getattr(self, "strict", True) or (np.ravel(action) != self.forbidden).all()
        *step, info = self.env.step(action)
        return *step, self.draw(info)


class ByMethod(InInfo):
    def report(self, info):
        return info

    def action_masks(self):
        return np.concatenate(self.mask)


@pytest.mark.parametrize(("wrapper", "fast_path"), [(InInfo, True), (ByMethod, True), (InInfo, False)])
@pytest.mark.parametrize("action", ["discrete", "multi_discrete"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_forbidden_action_is_never_taken(algorithm, action, wrapper, fast_path):
    env = make_vec_env(lambda: wrapper(ToyEnv(action=action)), 2)
    model = algorithm("MlpPolicy", env, n_steps=16, batch_size=32, use_masking=True, fast_path=fast_path, seed=0)
    before = model.policy.action_net.weight.clone()
    model.learn(32).learn(32, reset_num_timesteps=False)
    assert is_finite(state_of(model)) and not model.policy.action_net.weight.equal(before)


@pytest.mark.parametrize("wrapper", [InInfo, ByMethod])
def test_masks_are_found_in_other_processes(wrapper):
    env = SubprocVecEnv([lambda: wrapper(ToyEnv())] * 2, start_method="fork")
    masks = TRPO("MlpPolicy", env, n_steps=64, use_masking=True, seed=0).learn(128).rollout_buffer.action_masks
    env.close()
    assert (masks.sum(axis=-1) == 2).all()


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_kl_and_the_fisher_matrix_count_only_allowed_actions(fast_path):
    model = TRPO("MlpPolicy", InInfo(ToyEnv()), n_steps=40, use_masking=True, policy_kwargs={"net_arch": []}, seed=0)
    roughen(model.policy)
    batch = collect(model)._batch()
    local = LocalModel(model.policy, batch, model._surrogates, [], fast_path)
    features = np.column_stack([batch.observations, np.ones(40)])

    def probabilities():
        logits = model.policy.action_net(th.as_tensor(batch.observations, device=model.device)).numpy(force=True)
        weights = np.exp(logits) * batch.masks
        return weights / weights.sum(axis=1, keepdims=True)

    p, change = probabilities(), np.random.default_rng(0).normal(size=(3, 4))
    vector, logit_changes = np.concatenate([change[:, :3].ravel(), change[:, 3]]), features @ change.T
    variance = (p * logit_changes**2).sum(axis=1) - (p * logit_changes).sum(axis=1) ** 2
    product = local.fisher_product(th.tensor(vector[None], dtype=th.float32, device=model.device))
    assert product.numpy(force=True) @ vector == pytest.approx(variance.mean(), rel=1e-4)
    local.move(vector)
    allowed = batch.masks
    assert local.measure().joint_kl == pytest.approx(
        p[allowed] @ np.log(p[allowed] / probabilities()[allowed]) / 40, 1e-4
    )


@pytest.mark.parametrize("wrapper", [InInfo, ByMethod])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_mask_that_is_not_used_gets_one_warning(algorithm, wrapper, recwarn):
    env = wrapper(ToyEnv())
    env.strict = False
    algorithm("MlpPolicy", env, n_steps=16, batch_size=16, seed=0).learn(32).learn(16)
    assert len([each for each in recwarn if "use_masking=True" in str(each.message)]) == 1


def test_asking_for_masks_that_cannot_come_is_not_silent():
    with pytest.raises(ValueError, match="Discrete"):
        TRPO("MlpPolicy", ToyEnv(action="box"), use_masking=True)
    with pytest.warns(UserWarning, match="no action_masks"):
        TRPO("MlpPolicy", ToyEnv(), n_steps=8, use_masking=True).learn(8)


@pytest.mark.parametrize("deterministic", [True, False])
def test_predict_keeps_to_its_masks(deterministic):
    model, obs = TRPO("MlpPolicy", ToyEnv(action="multi_discrete"), seed=0), np.zeros((2, 3))
    masks = np.array([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]])
    assert model.predict(obs, deterministic=deterministic, action_masks=masks)[0].tolist() == [[1, 0], [0, 2]]
    assert model.predict(obs[0], deterministic=deterministic, action_masks=masks[0])[0].tolist() == [1, 0]
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(obs[0], action_masks=[0, 0, 1, 1, 1])
