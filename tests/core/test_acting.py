import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3 import A2C

from sb3_trust.core.acting import Actor, NumpyActor, TorchActor
from sb3_trust.fast import NumpyMlp, feature_encoder
from sb3_trust.fast.stock import actor_layers
from sb3_trust.ops.observations import map_obs, obs_to_torch
from tests.contract.toys import ACTIONS, OBSERVATIONS, ToyEnv, toy_demonstrations
from tests.trust_region.tools import roughen


def policy_and_obs(observation="box", action="box", **kwargs):
    env = ToyEnv(observation, action)
    name = "MultiInputPolicy" if observation == "dict" else "MlpPolicy"
    policy = A2C(name, env, seed=0, device="cpu", **kwargs).policy
    roughen(policy)
    obs = toy_demonstrations(env)[0]["obs"]
    return policy, obs.transpose(0, 3, 1, 2) if observation == "image" else obs


@pytest.mark.parametrize("observation", [name for name in OBSERVATIONS if name != "dict_with_image"])
def test_numpy_gives_torchs_outputs_and_follows_the_live_weights(observation):
    policy, obs = policy_and_obs(observation)
    network, encode = NumpyMlp(actor_layers(policy)), feature_encoder(policy.observation_space)
    for seed in (1, 2):
        roughen(policy, seed)
        expected = policy.get_distribution(obs_to_torch(obs, "cpu")).distribution.mean
        assert np.allclose(network(encode(obs)), expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("action", "kwargs"),
    [
        *((action, {}) for action in ACTIONS),
        ("box", {"use_sde": True}),
        ("box", {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2, "full_std": False}}),
    ],
)
def test_numpy_samples_from_the_policys_distribution(action, kwargs):
    policy, obs = policy_and_obs(action=action, **kwargs)
    obs = map_obs(lambda part: np.repeat(part[:1], 8000, axis=0), obs)
    fast, plain = Actor(policy), Actor(policy, fast_path=False)
    assert (type(fast.route), type(plain.route)) == (NumpyActor, TorchActor)
    ours, theirs = fast(obs), plain(obs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    columns = [np.column_stack([x.reshape(8000, -1), x.reshape(8000, -1).sum(axis=1)]).T for x in (ours, theirs)]
    for first, second in zip(*columns, strict=True):
        assert stats.ks_2samp(first, second, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("fast_path", [True, False])
def test_gsde_keeps_its_noise_between_draws(fast_path):
    policy, obs = policy_and_obs(use_sde=True)
    actor = Actor(policy, fast_path, sde_sample_freq=2)
    actions = [actor(obs) for _ in range(3)]
    assert np.array_equal(actions[0], actions[1]) and not np.array_equal(actions[1], actions[2])


def test_a_discrete_observation_outside_its_space_is_refused():
    with pytest.raises(ValueError, match="outside its space"):
        feature_encoder(OBSERVATIONS["discrete"])(np.array([5]))


def test_float64_weights_act_through_torch():
    assert actor_layers(policy_and_obs()[0].to(th.float64)) is None
