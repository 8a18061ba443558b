"""A time limit is no terminal state, episodes are never joined, and a seed fixes the result."""

import logging
import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from tests.contract.case import STEPS, for_cases
from tests.contract.toys import EachStep, differences, state_of, stop_after


def trained(case, seed=0, **env_kwargs):
    return state_of(case.model(case.env(**env_kwargs), seed=seed, device="cpu").learn(STEPS))


def flip_final_observation(env, step):
    if step["terminated"] or step["truncated"]:
        step["obs"] = -step["obs"]


@pytest.mark.short
@for_cases(lambda case: case.bootstraps)
def test_a_time_limit_bootstraps_from_the_true_final_observation(case):
    assert differences(trained(case), trained(case, tamper=flip_final_observation))


@for_cases(lambda case: case.steps_env)
def test_a_terminal_observation_has_no_value(case):
    assert not differences(
        trained(case, terminates=True), trained(case, terminates=True, tamper=flip_final_observation)
    )


@for_cases(lambda case: case.steps_env)
def test_after_a_stop_training_goes_on_from_where_the_env_is(case):
    env, seen = case.env(), []
    model = case.model(env).learn(STEPS, callback=stop_after(3))
    stopped_at = env.obs
    look = EachStep(lambda step: seen.append((step.model._last_obs[0].copy(), env.age)) or False)
    model.learn(STEPS, callback=look, reset_num_timesteps=False)
    ((acted_on, age),) = seen
    assert np.array_equal(acted_on, stopped_at) and age == 4


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
@for_cases(lambda case: issubclass(case.algorithm, OffPolicyAlgorithm) and not case.imitates)
def test_every_stored_transition_happened(case, optimize_memory_usage):
    happened = set()

    def record(env, step):
        happened.add((env.obs.tobytes(), step["obs"].tobytes()))

    model = case.model(case.env(tamper=record), optimize_memory_usage=optimize_memory_usage)
    model.learn(STEPS, callback=stop_after(3))
    model.learn(9, reset_num_timesteps=False)
    model.learn(9)
    model.set_env(case.env(tamper=record))
    model.learn(9, reset_num_timesteps=False)
    model.replay_buffer.n_steps = 1
    batch = model.replay_buffer.sample(1000)
    pairs = zip(batch.observations.cpu().numpy(), batch.next_observations.cpu().numpy(), strict=True)
    assert {(obs.tobytes(), following.tobytes()) for obs, following in pairs} <= happened


@pytest.mark.short
@for_cases()
def test_the_same_seed_gives_the_same_weights(case):
    first = trained(case)
    assert not differences(first, trained(case))
    assert differences(first, trained(case, seed=1))


@for_cases(lambda case: case.imitates)
def test_imitation_never_learns_from_the_reward(case):
    assert not differences(trained(case), trained(case, tamper=lambda env, step: step.update(reward=0.0)))


@for_cases()
def test_no_global_setting_changes(case):
    def settings():
        root = logging.getLogger()
        torch = (
            th.get_num_threads(),
            th.get_default_dtype(),
            th.is_grad_enabled(),
            th.distributions.Distribution._validate_args,
        )
        return torch, np.geterr(), list(warnings.filters), root.level, list(root.handlers)

    case.model().learn(STEPS)  # what is imported on first use may add warning filters of its own
    before = settings()
    case.model().learn(STEPS)
    assert settings() == before
