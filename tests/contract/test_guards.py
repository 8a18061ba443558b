"""Bad numbers, bad hyperparameters and interruptions never spoil the weights."""

import contextlib
import inspect
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_trust
from tests.contract.case import STEPS, VARIANTS, for_cases
from tests.contract.toys import differences, is_finite, state_of

POISONS = {
    "observation": lambda step, value: step.update(obs=np.full(3, value, np.float32)),
    "reward": lambda step, value: step.update(reward=value),
    "cost": lambda step, value: step.update(info={"cost": value}),
}


def assert_poison_is_caught(case, source, value, at_step, wrap=lambda env: env):
    before = {}

    def poison(env, step):
        if env.total_steps == at_step:
            before.update(state_of(model))
            POISONS[source](step, value)

    model = case.model(wrap(case.env(tamper=poison)))
    with pytest.raises(ValueError, match=source):
        model.learn(2 * STEPS)
    assert not differences(before, state_of(model))
    assert is_finite(state_of(model.learn(STEPS, reset_num_timesteps=False)))


@pytest.mark.parametrize(
    ("source", "value", "at_step"),
    [("observation", np.nan, 65), ("observation", np.inf, 70), ("reward", -np.inf, 65)],
    ids=["observation", "final_observation", "reward"],
)
@for_cases(lambda case: case.steps_env)
def test_a_non_finite_step_raises_before_any_weight_changes(case, source, value, at_step):
    assert_poison_is_caught(case, source, value, at_step)


@pytest.mark.parametrize("source", ["observation", "reward"])
@for_cases(lambda case: case.steps_env)
def test_frozen_normalisation_does_not_hide_an_infinity(case, source):
    assert_poison_is_caught(case, source, np.inf, 65, lambda env: VecNormalize(DummyVecEnv([lambda: env]), False))


@for_cases(lambda case: case.takes("cost_limit"))
def test_a_non_finite_cost_raises_before_any_weight_changes(case):
    assert_poison_is_caught(case, "cost", np.nan, 65)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@for_cases(lambda case: not case.imitates)
def test_a_loss_that_overflows_raises_before_any_weight_changes(case):
    model = case.model(case.env(tamper=lambda env, step: step.update(reward=step["reward"] * 1e37)))
    before = state_of(model)
    with pytest.raises(ValueError, match="loss"):
        model.learn(STEPS)
    after = state_of(model)
    assert is_finite(after)
    assert not [name for name in differences(before, after) if name.startswith("/policy/")]


@contextlib.contextmanager
def interrupted_at(call):
    """Raise KeyboardInterrupt as the package's `call`-th function starts. Yields a list that holds the count so far."""
    package, count = str(Path(sb3_trust.__file__).parent), [0]

    def trace(frame, event, arg):
        if frame.f_code.co_filename.startswith(package) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            count[0] += 1
            if count[0] == call:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(earlier)


@for_cases()
def test_after_ctrl_c_anywhere_the_model_saves_and_trains_on(case):
    model = case.model()
    with interrupted_at(None) as count:
        model.learn(STEPS)
    for share in (0.8,) if case.name in VARIANTS else (0.55, 0.8, 0.97):
        model = case.model()
        with pytest.raises(KeyboardInterrupt), interrupted_at(int(share * count[0])):
            model.learn(STEPS)
        stream = io.BytesIO()
        model.save(stream)
        assert not differences(state_of(model), state_of(case.load(stream)))
        assert is_finite(state_of(model.learn(STEPS, reset_num_timesteps=False)))


@for_cases(lambda case: case.steps_env)
def test_after_the_env_raises_training_resumes_with_a_new_episode(case):
    ages = []

    def fail_once(env, step):
        ages.append(env.age)
        if env.total_steps == 45:
            raise ConnectionError("the simulator died")

    model = case.model(case.env(tamper=fail_once))
    with pytest.raises(ConnectionError):
        model.learn(STEPS)
    model.learn(STEPS, reset_num_timesteps=False)
    assert ages[44:46] == [3, 1]
    assert is_finite(state_of(model))


@pytest.mark.short
@for_cases()
def test_an_impossible_hyperparameter_raises_an_error_that_names_it(case):
    parameters = inspect.signature(case.algorithm.__init__).parameters
    numeric = [name for name, p in parameters.items() if type(p.default) in (int, float) and name != "verbose"]
    known = {"gamma": 1.5, "learning_rate": -1e-3, "batch_size": 0, "n_steps": 0, "buffer_size": 0, "cost_limit": "1"}
    for name, value in [(name, float("nan")) for name in numeric] + list(known.items()):
        if name in parameters:
            with pytest.raises(ValueError, match=name):
                case.model(**{name: value})
