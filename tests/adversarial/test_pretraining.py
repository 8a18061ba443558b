"""GAIL starts an untouched on-policy learner as a noisy clone."""

import io

import pytest
import torch as th

from sb3_trust import BC, CPO, GAIL
from sb3_trust.demos import record_demonstrations
from tests.adversarial.toys import Signal, answers
from tests.contract.toys import differences, state_of


def gail(env, **kwargs):
    return GAIL("MlpPolicy", env, record_demonstrations(env.expert, env, 40, seed=0), seed=0, device="cpu", **kwargs)


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_gaussian_policy_starts_at_the_experts_actions_and_keeps_some_noise(scale):
    model = gail(Signal(continuous=True, scale=scale)).learn(0)
    assert answers(model, scale) == pytest.approx([-1, 2], abs=0.1)
    assert model.policy.log_std.exp().item() == pytest.approx(0.3 * 3)


def test_a_constrained_learner_keeps_as_much_noise_as_the_others():
    model = gail(Signal(continuous=True), learner=CPO, learner_kwargs={"cost_limit": 1}).learn(0)
    assert model.policy.log_std.exp().item() == pytest.approx(0.3 * 3)


def test_a_categorical_policy_prefers_the_experts_action_and_still_tries_the_other():
    probabilities = gail(Signal()).learn(0).policy.get_distribution(th.ones(1, 1)).distribution.probs[0]
    assert 1e-4 < probabilities[0] < 0.1


def test_it_happens_once_even_across_a_save():
    env = Signal(continuous=True)
    gail(env).save(stream := io.BytesIO())
    model = GAIL.load(stream, env, demonstrations=env.demonstrations())
    new, cloned = state_of(model), state_of(model.learn(0))
    assert differences(new, cloned) and not differences(cloned, state_of(model.learn(0)))


def test_loaded_weights_are_left_alone_and_so_are_all_without_pretrain():
    env = Signal(continuous=True)
    handed = gail(env)
    handed.policy.load_state_dict(BC("MlpPolicy", env, demonstrations=env.demonstrations()).policy.state_dict())
    for model in (handed, gail(env, pretrain=False)):
        assert not differences(state_of(model), state_of(model.learn(0)))
