from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_trust import CPO, TRPO, PPOLagrangian
from tests.contract.toys import IMAGE, ToyEnv, state_of

WIDE = spaces.Box(4000, 6000, (3,), np.float32)


def first_layer(model):
    return model.policy.mlp_extractor.policy_net[0]


def observed(*batches):
    """The first layer's output at the middle and at one edge of the first batch, after each batch."""
    model, outputs = TRPO("MlpPolicy", ToyEnv(WIDE), seed=0, device="cpu"), []
    for batch in batches:
        model._observe(np.float32(batch))
        outputs.append(first_layer(model)(th.tensor([[5000.0] * 3, [5001.0] * 3])).detach())
    return outputs


def test_new_statistics_leave_the_function_unchanged():
    rng = np.random.default_rng(0)
    before, after = observed(5000 + rng.normal(size=(100, 3)), 5000.5 + rng.normal(size=(100, 3)))
    assert before.equal(after)


def test_weights_shrink_with_a_feature_that_spreads_far_beyond_its_first_scale():
    before, after = observed(
        5000 + np.repeat([[-1], [1]], 3, axis=1), 5000 + 100 * np.random.default_rng(0).normal(size=(9999, 3))
    )
    assert th.allclose(before[0], after[0], atol=2e-3)
    assert after.diff(dim=0).norm().item() == pytest.approx(before.diff(dim=0).norm().item() * 1.25 / 100, rel=0.1)


def test_only_the_box_parts_of_a_dict_are_scaled():
    space = spaces.Dict(camera=IMAGE, kind=spaces.Discrete(2), volts=WIDE)
    kwargs = {"policy_kwargs": {"features_extractor_kwargs": {"cnn_output_dim": 4}}, "n_critic_updates": 0}
    model = TRPO("MultiInputPolicy", ToyEnv(space), n_steps=256, target_kl=1e-14, seed=0, **kwargs)
    before = first_layer(model).weight.detach().clone()
    ratios = (first_layer(model.learn(256)).weight / before).median(dim=0).values
    assert ratios.tolist() == pytest.approx([1] * 6 + [np.sqrt(3) / 1000] * 3, rel=0.1)


def test_an_image_that_an_mlp_flattens_is_scaled_like_any_vector():
    model = TRPO("MlpPolicy", ToyEnv(spaces.Box(0, 255, (1, 2, 2), np.uint8)), seed=0, device="cpu")
    before = first_layer(model).weight.detach().clone()
    model._observe(np.uint8([0, 10]).repeat(4).reshape(2, 1, 2, 2))
    assert th.allclose(first_layer(model).weight, before * 255 / 5)


def test_what_vec_normalize_scales_is_left_alone():
    env = VecNormalize(DummyVecEnv([lambda: ToyEnv(WIDE)]))
    model = TRPO("MlpPolicy", env, n_steps=64, target_kl=1e-14, seed=0)
    before = first_layer(model).weight.detach().clone()
    assert th.allclose(first_layer(model.learn(64)).weight, before, atol=1e-5)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "noise"), [(TRPO, 30), (partial(CPO, cost_limit=1), 15), (partial(PPOLagrangian, cost_limit=1), 15)]
)
def test_actions_start_at_the_centre_of_the_box_and_an_explicit_noise_keeps_its_meaning(algorithm, noise, use_sde):
    def model(**kwargs):
        return algorithm("MlpPolicy", ToyEnv(action=spaces.Box(0, 60, (2,))), use_sde=use_sde, seed=0, **kwargs)

    assert model().predict(np.zeros(3), deterministic=True)[0] == pytest.approx([30, 30])
    assert model().policy.log_std.exp().unique().item() == pytest.approx(noise)
    assert model(policy_kwargs={"log_std_init": -1}).policy.log_std.unique().item() == -1


def test_an_unbounded_action_is_left_alone():
    policy = TRPO("MlpPolicy", ToyEnv(action=spaces.Box(-1e30, 1e30, (1,))), seed=0).policy
    assert policy.log_std.item() == policy.action_net.bias.item() == 0


def test_sb3_alone_takes_over_a_scaled_policy():
    model = TRPO("MlpPolicy", ToyEnv(WIDE, "box"), n_steps=64, seed=0).learn(128)
    ppo, obs = PPO("MlpPolicy", ToyEnv(WIDE, "box")), np.float32(np.random.default_rng(0).uniform(4000, 6000, (9, 3)))
    ppo.policy.load_state_dict(model.policy.state_dict())
    assert np.array_equal(ppo.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])


def test_a_frozen_bias_stays_put_while_its_weight_learns():
    model = TRPO("MlpPolicy", ToyEnv(WIDE, "box"), n_steps=64, seed=0).learn(64)
    first_layer(model).bias.requires_grad_(False)
    before, name = state_of(model), "/policy/mlp_extractor.policy_net.0."
    after = state_of(model.learn(128))
    assert after[name + "bias"].equal(before[name + "bias"]) and not after[name + "weight"].equal(
        before[name + "weight"]
    )


def test_the_first_rollout_is_not_upset_by_observations_far_from_one():
    model = TRPO("MlpPolicy", ToyEnv(WIDE, "box"), n_steps=256, policy_kwargs={"activation_fn": nn.ReLU}, seed=0)
    assert model.learn(256).rollout_buffer.actions.mean(axis=(0, 1)) == pytest.approx([0, 0.25], abs=0.3)
