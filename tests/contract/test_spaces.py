"""Every algorithm works with no further argument, and with SB3's spaces, policies and VecEnvs."""

import inspect

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from tests.contract.case import STEPS, for_cases, for_grid
from tests.contract.toys import ACTIONS, OBSERVATIONS, EachStep, acting_heads, is_finite, policy_for, state_of


def assert_updates(model, steps=STEPS):
    """The weights that choose the actions move, beyond the start that `auto_scale` gives to a first layer."""
    heads = [head.detach().clone() for head in acting_heads(model)]
    assert model.learn(steps) is model
    assert is_finite(state_of(model))
    assert any(not before.equal(after) for before, after in zip(heads, acting_heads(model), strict=True))


def assert_predicts(model, env):
    for deterministic in (True, False):
        action, _ = model.predict(env.reset(seed=0)[0], deterministic=deterministic)
        assert env.action_space.contains(action.astype(env.action_space.dtype))


@pytest.mark.short
@for_cases()
def test_it_needs_no_argument_but_the_policy_and_the_env(case):
    assert inspect.signature(case.algorithm.learn).parameters["total_timesteps"].default == 100_000
    model = case.algorithm("MlpPolicy", case.env(), **case.data())
    heads = [head.detach().clone() for head in acting_heads(model)]

    def until_it_has_learnt(step):
        return step.n_calls % 64 != 0 or all(map(th.equal, heads, acting_heads(model)))

    assert model.learn(callback=EachStep(until_it_has_learnt)) is model
    assert 0 < model.num_timesteps < 20_000
    assert not all(map(th.equal, heads, acting_heads(model))) and is_finite(state_of(model))


@for_grid("observation", OBSERVATIONS, short=["dict_with_image"])
def test_it_learns_from_each_observation_space(case, observation):
    env = case.env(observation)
    small_cnn = {"image": {"features_dim": 8}, "dict_with_image": {"cnn_output_dim": 8}}.get(observation, {})
    model = case.model(env, policy_for(observation), like=env, policy_kwargs={"features_extractor_kwargs": small_cnn})
    assert_updates(model)
    assert_predicts(model, env)


@pytest.mark.short
@pytest.mark.parametrize("action", ACTIONS)
@for_cases()
def test_an_action_space_is_served_or_refused_at_construction(case, action):
    env = case.env(action=action)
    if action not in case.actions:
        with pytest.raises(AssertionError, match="only supports"):
            case.model(env, like=env)
        return
    model = case.model(env, like=env)
    assert_updates(model)
    assert_predicts(model, env)


@for_cases()
def test_discrete_spaces_that_do_not_start_at_zero_are_refused(case):
    shifted = spaces.Discrete(3, start=-1)
    envs = [case.env(shifted), case.env(spaces.Dict(room=shifted))]
    for env in envs + ([case.env(action=shifted)] if "discrete" in case.actions else []):
        policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
        with pytest.raises(ValueError, match="start"):
            case.model(env, policy, like=env)


VEC_ENVS = {
    "several": lambda make: make_vec_env(make, 3),
    "subprocesses": lambda make: make_vec_env(
        make, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    ),
    "normalized": lambda make: VecNormalize(make_vec_env(make, 2)),
    "stacked": lambda make: VecFrameStack(make_vec_env(make, 2), 2),
    "stacked_then_normalized": lambda make: VecNormalize(VecFrameStack(make_vec_env(make, 2), 2)),
}


@for_grid("kind", VEC_ENVS)
def test_it_learns_from_each_kind_of_vec_env(case, kind):
    env = VEC_ENVS[kind](case.env)
    try:
        model = case.model(env)
        assert_updates(model, 2 * STEPS)
        actions, _ = model.predict(env.reset())
        assert actions.shape == (env.num_envs, *env.action_space.shape)
    finally:
        env.close()


@for_cases()
def test_policy_kwargs_shape_the_network(case):
    kwargs = {"net_arch": [11], "activation_fn": th.nn.ELU, "optimizer_class": th.optim.SGD, "optimizer_kwargs": {}}
    model = case.model(policy_kwargs=kwargs)
    assert any(11 in parameter.shape for parameter in model.policy.parameters())
    assert not any(64 in parameter.shape for parameter in model.policy.parameters())
    assert_updates(model)


@for_cases()
def test_it_learns_on_the_plain_path(case):
    device = "cuda" if th.cuda.is_available() else "cpu"
    assert_updates(model := case.model(device=device, fast_path=False))
    assert {tensor.device.type for tensor in model._trained_tensors()} == {device}


@for_cases(lambda case: case.replays)
def test_optimize_memory_usage_stores_less_and_learns(case):
    def size(model):
        return sum(part.nbytes for part in vars(model.replay_buffer).values() if isinstance(part, np.ndarray))

    model = case.model(optimize_memory_usage=True)
    assert_updates(model)
    assert size(model) == size(case.model()) - model.replay_buffer.observations.nbytes
    assert getattr(model.replay_buffer, "next_observations", None) is None
