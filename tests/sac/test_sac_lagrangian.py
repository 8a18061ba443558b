"""SACLagrangian returns a policy that is within its limits, or says that it is not."""

from contextlib import suppress

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.sac.policies import SACPolicy as StockPolicy

from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.constraints import CostLimitWarning
from sb3_trust.demos import record_demonstrations
from sb3_trust.sac import SAC, SACLagrangian
from tests.contract.toys import ToyEnv
from tests.sac.contract_cases import SMALL
from tests.sac.toys import QUICK, Dials, Doors, Peak

ignore_verdict = pytest.mark.filterwarnings("ignore::sb3_trust.constraints.CostLimitWarning")


@pytest.fixture(scope="module")
def two_limits():
    model = SACLagrangian("MlpPolicy", Peak(), cost_limit={"left": 10, "right": 30}, gamma=0.5, **QUICK).learn(4000)
    return model.constraints.verdict(), evaluate_constrained(model, Peak(), 200, deterministic=False).costs


def test_two_limits_are_both_met_and_the_verdict_agrees(two_limits):
    verdicts, costs = two_limits
    for key, verdict in verdicts.items():
        assert costs[key].mean() <= verdict.limit and verdict.within
        assert verdict.cost == pytest.approx(costs[key].mean(), abs=4 * verdict.error)


def test_two_limits_are_both_used(two_limits):
    costs = two_limits[1]
    assert costs["left"].mean() > 8 and costs["right"].mean() > 26


def test_discrete_actions_keep_to_their_masks_and_their_limit():
    model = SACLagrangian("MlpPolicy", Doors(), cost_limit=15, use_masking=True, gamma=0.5, **QUICK).learn(4000)
    masks = ~np.eye(4, dtype=bool)
    actions = model.predict(np.arange(4).repeat(2000), action_masks=masks.repeat(2000, axis=0))[0]
    assert (actions != np.arange(4).repeat(2000)).all()
    assert 5 * (actions**2).mean() <= 15
    # At best, door 2 replaces door 1 until the limit is spent: 1.25 a step at a cost of 1.75, and a third of the rest.
    assert actions.mean() > 0.8 * (1.25 + (3 - 1.75) / 3)


def test_a_limit_that_nothing_can_meet_warns_and_leaves_a_cautious_policy():
    class Leaky(Dials):
        def step(self, action):
            *step, info = super().step(action)
            return *step, {"cost": 1 + info["left"]}

    model = SACLagrangian("MlpPolicy", Leaky(), cost_limit=2, **QUICK)
    with pytest.warns(CostLimitWarning, match="over its limit of 2"):
        model.learn(1200)
    assert not model.constraints.verdict()["cost"].within
    assert model.predict(np.float32([2]), deterministic=True)[0][0] < 1


@ignore_verdict
@pytest.mark.parametrize("sign", [1, -1])
def test_cost_targets_have_no_entropy_and_are_clamped_only_for_costs_that_are_never_negative(sign):
    env = ToyEnv(action="box", length=100, tamper=lambda env, step: step.update(info={"cost": sign * 2.0}))
    model = SACLagrangian("MlpPolicy", env, gamma=0.5, ent_coef=9.0, seed=0, **SMALL).learn(24)
    weight, bias = model.critic_target.stack.layers[-1]
    weight.data[:], bias.data[:] = 0, -8
    with th.no_grad():
        targets = model._critic_targets(model.replay_buffer.gather(np.arange(5), np.zeros(5, int)))
    assert targets[-1].tolist() == [3.5 if sign > 0 else -3.5 - 1] * 5


@ignore_verdict
def test_the_multiplier_follows_a_changed_limit_and_survives_saving(tmp_path):
    model = SACLagrangian("MlpPolicy", ToyEnv(), cost_limit=0.1, trial_share=0, seed=0, **SMALL | {"train_freq": 100})
    raised = model.learn(600)._cost_multipliers()
    model.save(tmp_path / "model")
    assert raised[0] > 0.5 and SACLagrangian.load(tmp_path / "model")._cost_multipliers() == raised
    model.cost_limit = float("inf")
    assert model.learn(400, reset_num_timesteps=False)._cost_multipliers() == [0]


@ignore_verdict
def test_steps_without_costs_are_never_taken_for_safe_ones(tmp_path):
    model = SACLagrangian("MlpPolicy", ToyEnv(action="box"), **SMALL).learn(8)
    SAC("MlpPolicy", ToyEnv(action="box"), **SMALL).learn(16).save_replay_buffer(tmp_path / "plain")
    with pytest.raises(ValueError, match="holds the costs"):
        model.load_replay_buffer(tmp_path / "plain")
    assert model.replay_buffer.size() == 8
    episodes = record_demonstrations(lambda obs: np.float32([1, 1]), Dials(), 1)
    with pytest.raises(ValueError, match="no costs"):
        SACLagrangian("MlpPolicy", Dials(), cost_limit={"heat": 1}, demonstrations=episodes, **SMALL)


@pytest.mark.parametrize(
    ("name", "value"), [("policy", StockPolicy), ("replay_buffer_class", type("Own", (sb3.HerReplayBuffer,), {}))]
)
def test_parts_that_cannot_hold_costs_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        SACLagrangian(**{"policy": "MlpPolicy", "env": ToyEnv(action="box"), **SMALL, name: value})


@ignore_verdict
def test_a_discrete_clone_copies_masked_demonstrations():
    episodes = record_demonstrations(lambda locked: (locked + 1) % 4, Doors(), 8)
    model = SACLagrangian("MlpPolicy", Doors(), cost_limit=20, use_masking=True, demonstrations=episodes, **QUICK)
    assert model.learn(200).predict(np.arange(4), deterministic=True)[0].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt], ids=["callback", "ctrl_c"])
def test_a_stop_or_a_checkpoint_during_the_trials_keeps_the_trained_actor(stop, tmp_path):
    poor = record_demonstrations(lambda obs: np.float32([7, 4]), Peak(), 8)
    model = SACLagrangian("MlpPolicy", Peak(), cost_limit={"left": 50}, demonstrations=poor, **QUICK)

    def at_each_step(names, _):
        if model.num_timesteps == 1810:
            assert model._trials.acting is not None
            model.save(tmp_path / "checkpoint")
            if stop:
                raise stop
        return model.num_timesteps < 1810

    with suppress(KeyboardInterrupt):
        model.learn(2100, at_each_step)
    for each in (model, SACLagrangian.load(tmp_path / "checkpoint")):
        left, right = each.predict(np.float32([4]), deterministic=True)[0]
        assert left < 5 and right > 6


def test_a_negative_limit_asks_for_at_least_so_much_output():
    class Output(Peak):
        def step(self, action):
            *step, info = super().step(action)
            return *step, {"cost": -info["left"]}

    model = SACLagrangian("MlpPolicy", Output(), cost_limit=-25, gamma=0.5, **QUICK).learn(3000)
    assert -32 < evaluate_constrained(model, Output(), 50, deterministic=False).costs["cost"].mean() <= -25


def test_the_warning_names_the_line_that_called_learn():
    model = SACLagrangian("MlpPolicy", Dials(), cost_limit={"left": 0}, learning_rate=0, **QUICK)
    with pytest.warns(CostLimitWarning) as caught:
        model.learn(400)
    assert {each.filename for each in caught if each.category is CostLimitWarning} == {__file__}


@pytest.mark.parametrize(
    ("actions", "given", "expected"),
    [
        (spaces.Discrete(5), None, "mean"),
        (spaces.Box(-1, 1, (3,)), None, "mean"),
        (spaces.Box(-1, 1, (4,)), None, "min"),
        (spaces.Box(-1, 1, (2, 2)), None, "min"),
        (spaces.Box(-1, 1, (4,)), "mean", "mean"),
    ],
)
def test_the_critics_minimum_is_the_default_for_more_than_three_action_dimensions(actions, given, expected):
    model = SACLagrangian("MlpPolicy", ToyEnv(action=actions), critic_reduction=given, **SMALL)
    assert model.critic_reduction == expected
